"""Decodes image files as OpenCV 4.3 does for Caffe, or refuses those that it would not match."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageOps

from layers.data.datasets.arrays import Size
from layers.loading.settings import InputError

_FORMATS = ("BMP", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_GREY_MODES = ("1", "L", "I", "I;16")
_BLUE_FIRST = [2, 1, 0, 3]
_PNG_DEPTH_BYTE, _TIFF_BITS, _ORIENTATION = 24, 258, 274


def decoded(content: bytes, where: object, colour: bool | None, size: Size = None) -> np.ndarray:
    """(C, H, W), with blue first. `colour` None keeps the channels as they are stored."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if problem := _problem(image, content, colour):
            raise InputError(f"{where}: {problem}")
        pixels = np.atleast_3d(_converted(image, colour))
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{where}: not a readable {' or '.join(_FORMATS)} image ({error})"
        ) from error
    channels = pixels.transpose(2, 0, 1)
    channels = channels if len(channels) == 1 else channels[_BLUE_FIRST[: len(channels)]]
    return channels if size is None else _resized(channels, size)


def _problem(image: Image.Image, content: bytes, colour: bool | None) -> str | None:
    tags = getattr(image, "tag_v2", {})
    is_deep = image.mode.startswith(("I", "F")) or max(tags.get(_TIFF_BITS, [8])) > 8
    if image.format == "PNG" and content[_PNG_DEPTH_BYTE] > 8:
        is_deep = colour is None
    if is_deep:
        return (
            "has over 8 bits a channel; save it with 8, or as PNG under force_color or force_gray"
        )
    if image.format == "TIFF" and (image.mode.endswith("A") or tags.get(_ORIENTATION, 1) != 1):
        return "is a TIFF with transparency or a rotation; save it as PNG"
    return None


def _converted(image: Image.Image, colour: bool | None) -> np.ndarray:
    if colour is None:
        is_clear = image.mode.endswith("A") or "transparency" in image.info
        mode = "L" if image.mode in _GREY_MODES else "RGBA" if is_clear else "RGB"
        return np.asarray(image.convert(mode))
    if image.format in ("JPEG", "MPO"):
        if not colour:
            image.draft("L", None)  # The decoder then gives the brightness that the file holds.
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGBA").convert("RGB" if colour else "L"))


def _resized(channels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bilinear, and without smoothing."""
    from scipy.ndimage import zoom  # Slow to import.

    factors = np.divide((len(channels), *size), channels.shape)
    return np.asarray(zoom(channels, factors, order=1, mode="nearest", grid_mode=True))
