"""Keeps decoded data as .npy files, which all processes map and so share."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Callable

import numpy as np
from filelock import FileLock

from layers.cache_folder import cache_folder
from layers.data.datasets.arrays import Corpus, Dataset, Found, Names, Size, SplitArrays, checked
from layers.data.datasets.corpus import tokenized
from layers.loading.settings import InputError
from layers.text.hub import named_vocabulary
from layers.text.settings import TextSettings

_CHECKSUM = "decoded.sha256"
_NAMES = "names.json"
_READERS_VERSION = 2
"""Raise it when a reader gives something else for the same file."""
_ARRAYS = SplitArrays._fields[:5]
_OF_TOKENS = {"tokens": "tokens.json", "vocabulary": "vocabulary.json"}
"""Fields that only a data set of tokens has files for."""


class _Damaged(InputError):
    pass


def is_decoded(folder: Path) -> bool:
    return (folder / _CHECKSUM).is_file()


def open_decoded(folder: Path) -> Dataset:
    try:
        return _mapped(folder, _file_states(folder))
    except (FileNotFoundError, ValueError, EOFError) as error:
        raise _Damaged(f"{folder}: this decoded copy is damaged; delete it ({error})") from error


def _file_states(folder: Path) -> tuple[tuple[int, ...], ...]:
    files = [folder / f"{name}.npy" for name in _ARRAYS] + [folder / _NAMES, folder / _CHECKSUM]
    files += [folder / name for name in _OF_TOKENS.values() if (folder / name).is_file()]
    return tuple(map(_state, files))


def _state(file: Path) -> tuple[int, ...]:
    """What changes with a file's content. A program can set the first time back, but not both."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=16)  # Each mapped array holds a file open, and a sweep asks for thousands.
def _mapped(folder: Path, file_states: object) -> Dataset:
    # Copy-on-write, since PyTorch wants writable arrays. Nothing writes, so pages stay shared.
    arrays = [np.asarray(np.load(folder / f"{name}.npy", mmap_mode="c")) for name in _ARRAYS]
    names = Names(*json.loads((folder / _NAMES).read_bytes()))
    checksum = (folder / _CHECKSUM).read_text()
    if len(checksum) != 2 * hashlib.sha256().digest_size:
        raise ValueError("its checksum is cut off")
    files = [folder / name for name in _OF_TOKENS.values()]
    texts = [file.read_text() if file.is_file() else "" for file in files]
    return Dataset(SplitArrays._make([*arrays, names, *texts]), checksum, folder)


def _is_whole(folder: Path) -> bool:
    try:
        open_decoded(folder)
    except _Damaged:
        return False
    return _has_its_checksum(folder, _file_states(folder))


@lru_cache(maxsize=256)  # It reads all of the data, so once in a process will do.
def _has_its_checksum(folder: Path, file_states: object) -> bool:
    dataset = open_decoded(folder)
    return checksum_of(dataset.arrays) == dataset.checksum


def decode_once(found: Found, resize: Size, text: TextSettings | None = None) -> Dataset:
    key = hashlib.sha256(f"{_READERS_VERSION}{resize!r}{found.reading!a}".encode())
    for file in found.files:
        key.update(repr((os.path.abspath(file), _state(file))).encode())
    if text:
        key.update(text.model_dump_json().encode())
    if text and text.tokenizer:
        key.update(json.dumps(named_vocabulary(text.tokenizer).stored).encode())
    dataset = keep(key.hexdigest(), lambda: finished(found.decode(resize), text, found.place))
    if resize and dataset.arrays.train_images.shape[2:] != tuple(resize):
        raise InputError(f"{found.place}: resize is for folders of image files only")
    return dataset


def finished(read: SplitArrays | Corpus, text: TextSettings | None, place: object) -> SplitArrays:
    """What a reader gave, as checked arrays."""
    if isinstance(read, Corpus):
        return checked(tokenized(read, text or TextSettings(), place), place)
    if text:
        raise InputError(
            f"{place}: holds neither texts nor token ids, which a model for text and the data "
            "layer's text settings are for. In a table, name the column of texts as table.text"
        )
    return checked(read, place)


def keep(key: str, make: Callable[[], SplitArrays]) -> Dataset:
    """The data set stored under `key`, made first if it is not there, or not whole."""
    folder = cache_folder() / "decoded" / key[:32]
    if not _is_whole(folder):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not _is_whole(folder):
                    _store(make(), folder)
        except OSError as error:
            raise InputError(
                f"cannot decode the data into {folder.parent} (FEDCAFFE_CACHE moves it): {error}"
            ) from error
    return open_decoded(folder)


def checksum_of(arrays: SplitArrays) -> str:
    checksum = hashlib.sha256()
    for values in (getattr(arrays, name) for name in _ARRAYS):
        checksum.update(repr(values.shape).encode() if values.size else b"")
        # In pieces, as pixels with their channels last would otherwise be copied whole.
        for piece in np.array_split(values, values.nbytes // 2**24 + 1):
            checksum.update(piece.tobytes())
    checksum.update(json.dumps(arrays.names).encode() if any(arrays.names) else b"")
    checksum.update((arrays.tokens + arrays.vocabulary).encode())
    return checksum.hexdigest()


def _store(arrays: SplitArrays, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "partial")
        partial.mkdir()
        for name in _ARRAYS:
            np.save(partial / f"{name}.npy", np.ascontiguousarray(getattr(arrays, name)))
        (partial / _NAMES).write_text(json.dumps(arrays.names))
        for field, name in _OF_TOKENS.items() if arrays.tokens else ():
            (partial / name).write_text(getattr(arrays, field))
        (partial / _CHECKSUM).write_text(checksum_of(arrays))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
