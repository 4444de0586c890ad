"""A data set that is lists of image files with their classes."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from layers.data.datasets.arrays import Found, Size, SplitArrays, claimed_bytes
from layers.loading.settings import InputError
from layers.loading.yaml_text import read_text

ANNOTATIONS = "val_annotations.txt"
_MAX_ANNOTATION_BYTES = 64 * 2**20
_TEST_EVERY = 5

Labelled = List[Tuple[Path, str]]
Classes = Mapping[str, Sequence[Path]]


class Lists(NamedTuple):
    train: Labelled
    test: Labelled
    other_files: Sequence[Path] = ()


def labelled(classes: Classes) -> Labelled:
    return [(file, name) for name, files in classes.items() for file in files]


def each_fifth_for_testing(classes: Classes) -> Lists:
    lists = Lists([], [])
    for name, files in classes.items():
        for number, file in enumerate(files, 1):
            (lists.train if number % _TEST_EVERY else lists.test).append((file, name))
    return lists


def annotated(files: Sequence[Path], annotations: Path) -> Labelled:
    """As Tiny-ImageNet labels its `val/`."""
    rows = [line.split() for line in read_text(annotations, _MAX_ANNOTATION_BYTES).splitlines()]
    classes = {row[0]: row[1] for row in rows if len(row) > 1}
    for file in files:
        if file.name not in classes:
            raise InputError(f"{annotations}: no line for {file.name}")
    return [(file, classes[file.name]) for file in files]


def as_found(
    folder: Path, lists: Lists, labels: Mapping[str, int], read: Callable[[Path, Size], np.ndarray]
) -> Found:
    listed = lists.train + sorted(lists.test, key=lambda item: (item[1], item[0].name))
    files = [file for file, _ in listed]
    for file, name in listed:
        if name not in labels:
            raise InputError(f"{file}: its class '{name}' has no training images")

    def decode(resize: Size) -> SplitArrays:
        claimed_bytes(folder, (len(files), 3, *(resize or ())))
        shape = read(files[0], resize).shape
        claimed_bytes(folder, (len(files), *shape))
        images = np.empty((len(files), *shape), np.uint8)
        for row, file in enumerate(files):
            image = read(file, resize)
            if image.shape != shape:
                raise InputError(
                    f"{file}: is {image.shape[1:]}, and {files[0].name} is {shape[1:]}; "
                    "give the data layer a resize: [height, width]"
                )
            images[row] = image
        numbers = np.array([labels[name] for _, name in listed])
        count = len(lists.train)
        return SplitArrays(images[:count], numbers[:count], images[count:], numbers[count:])

    return Found(folder, [*files, *lists.other_files], decode, f"{read.__name__} {labels}")
