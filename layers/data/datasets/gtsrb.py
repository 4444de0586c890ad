"""GTSRB's traffic signs, as its authors, torchvision and Kaggle lay them out."""

from __future__ import annotations

import csv
from pathlib import Path

from layers.data.datasets import image_lists
from layers.data.datasets.arrays import Found
from layers.data.datasets.folders import visible
from layers.data.datasets.images import is_image, read_image
from layers.loading.settings import InputError
from layers.loading.yaml_text import read_text

_SIZE = (32, 32)
_CLASSES = {str(label): label for label in range(43)}
_MAX_LIST_BYTES = 2**24


def find(folder: Path) -> Found | None:
    train = _first(folder, "Final_Training/Images", "Training", "Train")
    test = _first(folder, "Final_Test/Images", "Test")
    listing = _first(folder, "GT-final_test.csv", "Final_Test/Images/GT-final_test.csv", "Test.csv")
    if not (train and test and listing):
        return None
    classes = {
        str(int(each.name)): list(filter(is_image, visible(each)))
        for each in visible(train)
        if each.name.isdecimal()
    }
    lists = image_lists.Lists(image_lists.labelled(classes), _listed(listing, test), [listing])
    found = image_lists.as_found(folder, lists, _CLASSES, read_image)
    return found._replace(decode=lambda resize: found.decode(resize or _SIZE))


def _first(folder: Path, *names: str) -> Path | None:
    """Each archive may have been unpacked into a folder of its own."""
    patterns = [above + name for name in names for above in ("", "GTSRB*/", "GTSRB*/GTSRB/")]
    return next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def _listed(listing: Path, images: Path) -> image_lists.Labelled:
    lines = read_text(listing, _MAX_LIST_BYTES).replace(";", ",").splitlines()
    listed = []
    for number, row in enumerate(csv.DictReader(lines), 2):
        file = images / Path(row.get("Filename") or row.get("Path") or "").name
        if not (file.is_file() and row.get("ClassId")):
            raise InputError(f"{listing}: line {number} lacks a ClassId, or an image in {images}")
        listed.append((file, row["ClassId"]))
    return listed
