"""A .npz file with x_train, y_train, x_test and y_test."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from layers.datasets.arrays import Arrays, Found, claimed_bytes
from layers.datasets.other_files import WHAT_IS_READ, kind_of
from layers.settings import InputError

_KEYS = ("x_train", "y_train", "x_test", "y_test")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, TokenError)


def find_file(path: Path) -> Found:
    return Found(path, [path], lambda resize: _decode(path))


def _decode(path: Path) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            x_train, y_train, x_test, y_test = (_read(path, archive, key) for key in _KEYS)
    except _DAMAGE as error:
        if path.suffix.lower() != ".npz":
            kind = kind_of(path) or "no .npz file of the four arrays"
            raise InputError(f"{path}: is {kind}. {WHAT_IS_READ}") from error
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path}: truncated, or not a .npz file of arrays ({error})") from error
    return Arrays(
        _images(path, x_train), _labels(path, y_train), _images(path, x_test), _labels(path, y_test)
    )


def _read(path: Path, archive: zipfile.ZipFile, key: str) -> np.ndarray:
    if f"{key}.npy" not in archive.namelist():
        raise InputError(f"{path}: has no '{key}'; it needs {', '.join(_KEYS)}")
    member = archive.getinfo(f"{key}.npy")
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in "uif":
            raise InputError(f"{path}: '{key}' holds {dtype}, not numbers")
        if claimed_bytes(path, shape, dtype.itemsize) > member.file_size:
            raise InputError(f"{path}: truncated: '{key}' does not fill shape {shape}")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _images(path: Path, images: np.ndarray) -> np.ndarray:
    if images.dtype != np.uint8 or images.ndim not in (3, 4):
        raise InputError(
            f"{path}: images must be uint8 of shape (N, H, W), (N, C, H, W) or (N, H, W, C), "
            f"not {images.dtype} of shape {images.shape}"
        )
    if images.ndim == 3:
        return images[:, None]
    return images.transpose(0, 3, 1, 2) if images.shape[3] < min(images.shape[1], 5) else images


def _labels(path: Path, labels: np.ndarray) -> np.ndarray:
    if not labels.ndim or labels.size != len(labels):
        raise InputError(f"{path}: labels must be one number an image, not shape {labels.shape}")
    return labels.reshape(-1)
