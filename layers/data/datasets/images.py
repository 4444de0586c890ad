"""Image files, as uint8 arrays."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

import numpy as np
from PIL import Image, ImageOps

from layers.data.datasets.arrays import Size
from layers.loading.settings import InputError

# Some of these Pillow cannot read. They are listed so as to be refused, and never skipped.
_SUFFIXES = frozenset(
    ".apng .arw .avif .bmp .cr2 .dcm .dib .dng .exr .gif .heic .heif .j2k .jfi .jfif .jif .jp2 "
    ".jpe .jpeg .jpg .jxl .nef .pbm .pcx .pfm .pgm .pjp .pjpeg .png .pnm .ppm .qoi .tga "
    ".tif .tiff .webp".split()
)
_COPIES = ("~", ".bak", ".crdownload", ".old", ".orig", ".part", ".tmp")
_SNIFFED = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
_DAMAGE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def is_image(path: Path) -> bool:
    """By its suffix or, as scraped files often have none, by its first bytes."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    if path.name.lower().endswith(_COPIES):
        return False
    try:
        Image.open(path, formats=_SNIFFED).close()
    except _DAMAGE:
        return False
    return True


@contextmanager
def _opened(path: Path | str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as stored:
            yield stored
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path}: not a readable image ({error})") from error


def eight_bit(stored: Image.Image, path: Path | str) -> Image.Image:
    # Pillow gives the 16 bits of a PNG or PGM the mode of 32.
    if stored.mode == "F" or (stored.mode == "I" and stored.format not in ("PNG", "PPM")):
        raise InputError(
            f"{path}: its pixels are floats or signed or 32-bit numbers, which have no fixed "
            "white; save it with 8 or 16 bits"
        )
    if stored.mode.startswith("I") and 0 < np.asarray(stored).max() < 256:
        raise InputError(
            f"{path}: has 16 bits and no value over 255, so it is black; save it with 8"
        )
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def _as_array(image: Image.Image, resize: Size) -> np.ndarray:
    if resize:
        image = image.resize((resize[1], resize[0]), Image.Resampling.BILINEAR)
    return np.asarray(image).transpose(2, 0, 1)


def read_image(path: Path | str, resize: Size = None) -> np.ndarray:
    """An image file's colours as (3, H, W), upright."""
    with _opened(path) as stored:
        image = eight_bit(stored, path)
        if image.mode.endswith("A") or "transparency" in image.info:
            *colours, opacity = np.ptp(np.asarray(image.convert("RGBA")), axis=(0, 1))
            if opacity and not any(colours):
                raise InputError(f"{path}: is drawn in transparency alone; give it a background")
        return _as_array(image.convert("RGB"), resize)


def read_with_opacity(path: Path | str, resize: Size) -> np.ndarray:
    """(4, H, W): the colours, then how opaque each pixel is."""
    with _opened(path) as stored:
        return _as_array(eight_bit(stored, path).convert("RGBA"), resize)
