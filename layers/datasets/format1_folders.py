"""Folders of images as run folders of format 1 read them, faults included, so that those resume."""

from __future__ import annotations

from pathlib import Path

from layers.datasets import image_lists
from layers.datasets.arrays import Found
from layers.datasets.folders import visible
from layers.datasets.image_lists import Classes, Lists, labelled
from layers.datasets.images import read_unchecked

_TEST_NAMES = ("val", "valid", "validation", "test", "testing")
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def _images_under(folder: Path) -> list[Path]:
    found = []
    for entry in visible(folder):
        found += [entry] if entry.suffix.lower() in _SUFFIXES else _images_under(entry)
    return found


def _classes(folder: Path) -> Classes:
    return {child.name: _images_under(child) for child in visible(folder)}


def find(folder: Path) -> Found | None:
    return find_split(folder) or _find_unsplit(folder)


def find_split(folder: Path) -> Found | None:
    children = {child.name.lower(): child for child in visible(folder) if child.is_dir()}
    train_folder = children.get("train") or children.get("training")
    if train_folder is None:
        return None
    test_folder = next((children[name] for name in _TEST_NAMES if name in children), None)
    if test_folder is None:
        return _find_unsplit(train_folder)
    train, annotations = labelled(_classes(train_folder)), test_folder / image_lists.ANNOTATIONS
    if annotations.is_file():
        test = image_lists.annotated(_images_under(test_folder), annotations)
        return _found(folder, Lists(train, test, [annotations]))
    return _found(folder, Lists(train, labelled(_classes(test_folder))))


def _find_unsplit(folder: Path) -> Found | None:
    classes = _classes(folder)
    if sum(map(bool, classes.values())) < 2:
        return None
    return _found(folder, image_lists.each_fifth_for_testing(classes))


def _found(folder: Path, lists: Lists) -> Found | None:
    names = sorted({name for _, name in lists.train})
    labels = {name: label for label, name in enumerate(names)}
    return image_lists.as_found(folder, lists, labels, read_unchecked) if labels else None
