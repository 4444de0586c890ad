"""SVHN's cropped digits, in its MATLAB files."""

from __future__ import annotations

import zlib
from pathlib import Path

import numpy as np

from layers.data.datasets.arrays import Found, SplitArrays
from layers.loading.settings import InputError

FILES = ("train_32x32.mat", "test_32x32.mat")


def find(folder: Path) -> Found | None:
    files = [folder / name for name in FILES]
    if not all(file.is_file() for file in files):
        return None
    return Found(folder, files, lambda resize: SplitArrays(*_read(files[0]), *_read(files[1])))


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    from scipy.io.matlab import MatReadError, loadmat  # Slow to import.

    try:
        stored = loadmat(path, variable_names=["X", "y"])
        images = stored["X"].astype(np.uint8, casting="safe").transpose(3, 2, 0, 1)
        return images, stored["y"].reshape(-1) % 10  # The digit 0 is stored as 10.
    except (MatReadError, zlib.error, OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cut off, or not SVHN's X and y ({error!r})") from error
