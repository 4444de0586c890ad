"""Finds a data set where users keep it, decodes it once, and maps it into each process."""

from __future__ import annotations

import os
from pathlib import Path

from layers.cache_folder import cache_folder
from layers.data.datasets import caffe_sources, folders, functions, loan, npz, tables
from layers.data.datasets.arrays import Dataset, Found
from layers.data.datasets.cache import decode_once, is_decoded, open_decoded
from layers.data.datasets.download import fetch, repair
from layers.data.datasets.functions import remembering
from layers.data.datasets.known import KNOWN, Known, refuse_another_set
from layers.data.datasets.other_files import WHAT_IS_READ, kind_of
from layers.data.datasets.table_settings import TableSettings
from layers.loading.settings import InputError
from layers.text.settings import TextSettings

__all__ = ["NAMES", "Dataset", "is_function", "is_text", "load", "remembering"]

NAMES = ("auto", "mnist_sample", *KNOWN)
_SAMPLE = Path(__file__).with_name("mnist_sample.npz")


def is_function(name: str) -> bool:
    return ":" in name


def load(
    name: str,
    root: str | None = None,
    resize: tuple[int, int] | None = None,
    table: TableSettings | None = None,
    caffe: caffe_sources.Splits | None = None,
    top_folders_are_classes: bool = False,
    text: TextSettings | None = None,
) -> Dataset:
    """The data set that the data layer's settings of these names describe."""
    path = None if root is None else Path(os.path.expanduser(root))
    if path is not None and is_decoded(path):
        return open_decoded(path.absolute())
    if top_folders_are_classes:
        if name != "auto" or path is None or table or caffe:
            raise InputError(
                "top_folders_are_classes needs a root, with dataset: auto and no table"
            )
        return decode_once(folders.find_top_classes(path), resize, text)
    if caffe:
        if path or table or name != "auto":
            raise InputError("caffe: takes the place of dataset, root and table; give one of them")
        return decode_once(caffe_sources.find(caffe), resize, text)
    if is_function(name):
        if table:
            raise InputError(f"table: is for files, and the dataset {name} is a function")
        return functions.load(name, None if path is None else str(path), resize, text)
    if table:
        return decode_once(tables.find(path, table), resize, text)
    found = _find(name, path)
    try:
        dataset = decode_once(found, resize, text)
    except InputError:
        if path is not None or name not in KNOWN or not repair(KNOWN[name], _in_cache(name)):
            raise
        dataset = decode_once(_find(name, path), resize, text)
    refuse_another_set(name, dataset, found.place)
    return dataset


def is_text(name: str, table: TableSettings | None) -> bool:
    """Whether these settings show, before anything is read, that the data is text."""
    return bool(table.text) if table else name in KNOWN and KNOWN[name].is_text


def is_prepared_by_itself(name: str, root: str | None) -> bool:
    """Whether its values depend on all of the file's rows, so that no other file's compare."""
    if name != "loan" or root is None or is_decoded(Path(root).expanduser()):
        return False
    return loan.is_raw(_find(name, Path(root).expanduser()))


def _in_cache(name: str) -> Path:
    return cache_folder() / (KNOWN[name].cache_name or name)


def _find(name: str, path: Path | None) -> Found:
    if name == "mnist_sample":
        return npz.find_file(_SAMPLE) if path is None else _find("mnist", path)
    is_one_file = name in ("loan", "shakespeare") and path is not None and tables.is_table(path)
    if path is not None and path.is_file() and not is_one_file:
        return npz.find_file(path)
    if name == "auto":
        if path is None:
            raise InputError("the data layer needs a dataset or a root")
        return _find_unnamed(path)
    known = KNOWN[name]
    folder = path or _in_cache(name)
    found = _find_known(known, folder)
    has_archive = all((folder / file).is_file() for file in known.downloads)
    is_empty = folder.is_dir() and not folders.visible(folder)
    if found is None and known.by_hand:
        raise InputError(
            f"{folder}: {name} is not there{_what_is_there(folder)}, and cannot be downloaded. "
            f"{known.instructions(folder)}, or give --data the folder that has it"
        )
    if found is None and (path is None or has_archive or is_empty):
        fetch(known, folder, is_cache=path is None)
        found = _find_known(known, folder)
    if found is None:
        raise InputError(
            f"{folder}: {name} is not there{_what_is_there(folder)}. {known.instructions(folder)}, "
            "or name no folder to have it downloaded. For data of your own, set the data "
            "layer's dataset to auto"
        )
    return found


def _what_is_there(folder: Path) -> str:
    other = next(filter(kind_of, folders.visible(folder)), None)
    return f" ({other.name} is {kind_of(other)})" if other else ""


def _find_known(known: Known, folder: Path) -> Found | None:
    places = [folder, *_usual_places(folder, known.folders)]
    return next(filter(None, map(known.find, places)), None)


def _usual_places(folder: Path, names: tuple[str, ...]) -> list[Path]:
    matches = [child for child in folders.visible(folder) if child.name.lower() in names]
    # Unpacking often nests a folder in one of the same name; torchvision adds `raw`.
    deeper = [place for match in matches for place in _usual_places(match, names)]
    return [*matches, *deeper]


def _find_unnamed(folder: Path) -> Found:
    archives = [file for file in folders.visible(folder) if file.suffix.lower() == ".npz"]
    if len(archives) == 1:
        return npz.find_file(archives[0])
    found = folders.find(folder)
    if found is None and archives:
        raise InputError(f"{folder}: has {len(archives)} .npz files; give the one to read")
    if found is None:
        raise InputError(
            f"{folder}: no .npz file and no folders of images there{_what_is_there(folder)}. "
            + WHAT_IS_READ
        )
    return found
