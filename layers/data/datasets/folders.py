"""Works out which folders are splits and which are classes, and refuses where that is unclear."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Iterable, Sequence

from layers.data.datasets import image_lists
from layers.data.datasets.arrays import Found, with_numbers
from layers.data.datasets.image_lists import Classes, Lists, labelled
from layers.data.datasets.images import is_image, read_image
from layers.loading.settings import InputError

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("val", "valid", "validation", "test", "testing", "eval", "dev")
"""In order of choice: where there are both, `test/` often has no labels."""

_LEFT_BY_WINDOWS = ("thumbs.db", "desktop.ini")
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Za-z][a-z]*")


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without what file managers and archivers leave behind."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]


def _entries(folder: Path) -> list[Path]:
    entries = [entry for entry in visible(folder) if entry.name.lower() not in _LEFT_BY_WINDOWS]
    for link in (entry for entry in entries if entry.is_symlink()):
        if not link.exists() and (not link.suffix or is_image(link)):
            raise InputError(f"{link}: is a link that is broken, or loops; mend or remove it")
        if link.is_dir() and _leads_back(link):
            raise InputError(f"{link}: is a link that loops back to {link.resolve()}; remove it")
    return entries


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    passed = [folder.resolve() for folder in link.absolute().parents]
    return any(target == folder or target in folder.parents for folder in passed)


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _images_under(folder: Path) -> list[Path]:
    found = []
    for entry in _entries(folder):
        if entry.is_dir():
            found += _images_under(entry)
        elif is_image(entry):
            found.append(entry)
    return found


def _unwrapped(folder: Path) -> Path:
    """Past folders that only hold another, as in `seg_train/seg_train/` or `Training/Images/`."""
    children = _subfolders(folder)
    return _unwrapped(children[0]) if len(children) == 1 and _subfolders(children[0]) else folder


def _classes(folder: Path) -> Classes:
    """An empty folder is a class without images. One of other files, such as notes, is none."""
    found = {child: _images_under(child) for child in _subfolders(folder)}
    return {child.name: files for child, files in found.items() if files or not _entries(child)}


def _split_folder(folders: Sequence[Path], names: Sequence[str]) -> Path | None:
    """The folder of such a name, or else the one with such a word in its name."""
    for name in names:
        for folder in folders:
            if folder.name.lower() == name:
                return folder
    for name in names:
        spellings = {name, f"{name}set", f"{name}data"}
        named = [f for f in folders if spellings & set(map(str.lower, _WORD.findall(f.name)))]
        if len(named) > 1 and all(map(_subfolders, named)):
            raise InputError(f"{named[0]} and {named[1].name} both look like {name}/; keep one")
        if named:
            return named[0]
    return None


def find(folder: Path) -> Found | None:
    found = find_split(folder)
    if found is not None:
        return found
    children = _subfolders(folder)
    return find(children[0]) if len(children) == 1 else _find_unsplit(folder)


def find_split(folder: Path) -> Found | None:
    """A folder of training classes, with one of test classes beside it or not."""
    children = _subfolders(folder)
    train_folder = _split_folder(children, _TRAIN_NAMES)
    if train_folder is None:
        return None
    test_folder = _split_folder([each for each in children if each != train_folder], _TEST_NAMES)
    classes = _classes(_unwrapped(train_folder))
    if not any(classes.values()):
        if len(children) > 1 and all(map(_is_named_like_a_split, children)):
            raise InputError(
                f"{train_folder}: has no class folders; put each class's images in one"
            )
        return None  # It is a class, as among vehicles.
    lists = test_folder and _with_test_images(classes, test_folder)
    if lists:
        return _found(folder, lists, classes)
    is_surely_a_split = train_folder.name.lower() in _TRAIN_NAMES
    if test_folder and (test_folder.name.lower() in _TEST_NAMES or not is_surely_a_split):
        raise InputError(
            f"{test_folder}: has none of the class folders of {train_folder}. Sort its images "
            f"into them, or give {train_folder} as the data, to test on each fifth image"
        )
    others = (child for child in children if child != train_folder)
    if is_surely_a_split or not any(map(_images_under, others)):
        return _find_unsplit(_unwrapped(train_folder))
    return None


def _is_named_like_a_split(folder: Path) -> bool:
    return bool(_split_folder([folder], _TRAIN_NAMES + _TEST_NAMES))


def _with_test_images(classes: Classes, folder: Path) -> Lists | None:
    annotations = folder / image_lists.ANNOTATIONS
    if annotations.is_file():
        test = image_lists.annotated(_images_under(folder), annotations)
        return Lists(labelled(classes), test, [annotations])
    holds_a_class = any(child.name in classes for child in _subfolders(folder))
    test = labelled(_classes(folder if holds_a_class else _unwrapped(folder)))
    return Lists(labelled(classes), test) if any(name in classes for _, name in test) else None


def find_top_classes(folder: Path) -> Found:
    """Each folder in this one is a class, with every image below it."""
    classes = _classes(folder)
    if sum(map(bool, classes.values())) < 2:
        raise InputError(f"{folder}: top_folders_are_classes needs two folders of images in it")
    if all(name.lower() in _TRAIN_NAMES + _TEST_NAMES for name in classes):
        raise InputError(
            f"{folder}: its folders {', '.join(classes)} are splits, and no classes; leave out "
            "top_folders_are_classes"
        )
    return _found(folder, image_lists.each_fifth_for_testing(classes), classes)


def _find_unsplit(folder: Path) -> Found | None:
    classes = _classes(folder)
    if sum(map(bool, classes.values())) < 2:
        return None
    _refuse_splits_as_classes(folder, [folder / name for name in classes])
    return _found(folder, image_lists.each_fifth_for_testing(classes), classes)


def _refuse_splits_as_classes(folder: Path, children: Sequence[Path]) -> None:
    inner = [each for child in children for each in _subfolders(_unwrapped(child))]
    counts = Counter(each.name for each in inner if _images_under(each))
    repeated = [name for name, count in counts.items() if count > 1]
    splits = [name for name in counts if name.lower() in _TRAIN_NAMES + _TEST_NAMES]
    for names in (repeated, splits):
        if len(names) > 1:
            raise InputError(
                f"{folder}: has {names[0]}/ and {names[1]}/ inside its folders, so it is unclear "
                "which are the classes. Give the folder that has train/<class>/ and test/<class>/, "
                "or put the images straight into <class>/. To take the top folders as the "
                "classes, set the data layer's top_folders_are_classes: true"
            )


def _found(folder: Path, lists: Lists, names: Iterable[str]) -> Found:
    return image_lists.as_found(folder, lists, _labels(list(names)), read_image)


def _labels(names: list[str]) -> dict[str, int]:
    """Folders numbered from 0 keep their numbers. Others are counted in order, 9 before 10."""
    if all(name.isdecimal() for name in names):
        numbers = set(map(int, names))
        if 0 in numbers and len(numbers) == len(names) > max(numbers) / 2:
            return {name: int(name) for name in names}
    return {name: label for label, name in enumerate(sorted(names, key=with_numbers))}
