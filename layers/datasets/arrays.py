"""What every reader returns, and the checks that they share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from layers.settings import InputError

MAX_DATA_BYTES = 16 * 2**30
MAX_LABEL = 2**24
"""Caffe holds labels as float32, which counts exactly up to here."""

Size = Optional[Tuple[int, int]]


class Arrays(NamedTuple):
    """Images as uint8 (N, C, H, W), and labels as integers (N,)."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


class Found(NamedTuple):
    """A data set on disk: the files that make it up, and how to decode them."""

    place: Path
    files: Sequence[Path]
    decode: Callable[[Size], Arrays]
    reading: str = ""
    """Whatever else decides the result, so that the cache tells two readings apart."""


@dataclass(frozen=True)
class Dataset:
    arrays: Arrays
    checksum: str
    folder: Path

    def split(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.arrays[:2] if name == "train" else self.arrays[2:]


def claimed_bytes(where: object, shape: Sequence[int], item_size: int = 1) -> int:
    size = math.prod(shape) * item_size
    if size > MAX_DATA_BYTES:
        raise InputError(
            f"{where}: claims shape {tuple(shape)}, over the limit of {MAX_DATA_BYTES // 2**30} GiB"
        )
    return size


def checked(arrays: Arrays, place: Path) -> Arrays:
    for split, images, labels in (("training", *arrays[:2]), ("test", *arrays[2:])):
        if len(images) != len(labels):
            raise InputError(
                f"{place}: {len(images)} {split} images but {len(labels)} labels; "
                "are two files swapped?"
            )
        if not images.size:
            raise InputError(f"{place}: no {split} images")
        if not ((labels >= 0) & (labels < MAX_LABEL) & (labels == np.floor(labels))).all():
            raise InputError(f"{place}: {split} labels must be whole numbers from 0")
    shapes = arrays.train_images.shape[1:], arrays.test_images.shape[1:]
    if shapes[0] != shapes[1]:
        raise InputError(f"{place}: training images are {shapes[0]}, test images {shapes[1]}")
    return arrays._replace(
        train_labels=arrays.train_labels.astype(np.int64),
        test_labels=arrays.test_labels.astype(np.int64),
    )
