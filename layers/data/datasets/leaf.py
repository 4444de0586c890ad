"""FEMNIST in LEAF's JSON files, with each image's writer as its owner."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from layers.data.datasets.arrays import Found, Size, SplitArrays
from layers.data.datasets.folders import visible
from layers.loading.settings import InputError

_SHAPE = (1, 28, 28)


def find(folder: Path) -> Found | None:
    train, test = (
        [file for file in visible(folder / split) if file.suffix == ".json"]
        for split in ("train", "test")
    )
    if not (train and test):
        return None

    def decode(resize: Size) -> SplitArrays:
        (images, labels, writers), tested = _split(train), _split(test)
        return SplitArrays(images, labels, tested[0], tested[1]).owned_by(writers)

    return Found(folder, [*train, *test], decode)


def _split(files: Sequence[Path]) -> list[np.ndarray]:
    writers = [writer for file in files for writer in _writers(file)]
    if not writers:
        raise InputError(f"{files[0].parent}: its files have no users")
    return [np.concatenate(column) for column in zip(*writers)]


def _writers(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    try:
        stored = json.loads(path.read_bytes())
        for name in stored["users"]:
            own = stored["user_data"][name]
            labels = np.array(own["y"], np.float64)
            pixels = np.array(own["x"], np.float64).reshape(len(labels), *_SHAPE)
            if not ((pixels >= 0) & (pixels <= 1)).all():
                raise ValueError(f"{name} has pixels outside 0 to 1")
            # Its paper is white, where a trigger of white pixels would not show.
            yield 255 - np.rint(255 * pixels).astype(np.uint8), labels, np.full(len(labels), name)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cut off, or not FEMNIST from LEAF ({error!r})") from error
