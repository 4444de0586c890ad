"""A .npz file with x_train, y_train, x_test and y_test, or one of MedMNIST's."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from layers.data.datasets.arrays import (
    Corpus,
    Found,
    Passages,
    SplitArrays,
    are_token_ids,
    as_inputs,
    as_labels,
    claimed_bytes,
)
from layers.data.datasets.other_files import WHAT_IS_READ, kind_of
from layers.loading.settings import InputError

_KEYS = ("x_train", "y_train", "x_test", "y_test")
_MEDMNIST_KEYS = ("train_images", "train_labels", "test_images", "test_labels")
_OWNERS = "owner_train"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, TokenError)


def find_file(path: Path) -> Found:
    return Found(path, [path], lambda resize: _decode(path))


def _decode(path: Path) -> SplitArrays | Corpus:
    try:
        with zipfile.ZipFile(path) as archive:
            present = [name[: -len(".npy")] for name in archive.namelist()]
            keys = _MEDMNIST_KEYS if _MEDMNIST_KEYS[0] in present else _KEYS
            x_train, y_train, x_test, y_test = (_read(path, archive, key) for key in keys)
            owners = _read(path, archive, _OWNERS, "iuU") if _OWNERS in present else None
    except _DAMAGE as error:
        if path.suffix.lower() != ".npz":
            kind = kind_of(path) or "no .npz file of the four arrays"
            raise InputError(f"{path}: is {kind}. {WHAT_IS_READ}") from error
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path}: truncated, or not a .npz file of arrays ({error})") from error
    if are_token_ids(x_train, axes=2) and are_token_ids(x_test, axes=2):
        named = [] if owners is None else owners.reshape(-1).tolist()
        return Corpus(_passages(x_train, y_train)._replace(owners=named), _passages(x_test, y_test))
    train = as_inputs(path, x_train), as_labels(path, y_train)
    arrays = SplitArrays(*train, as_inputs(path, x_test), as_labels(path, y_test))
    return arrays if owners is None else arrays.owned_by(owners.reshape(-1).tolist())


def _passages(ids: np.ndarray, labels: np.ndarray) -> Passages:
    return Passages(list(ids), list(labels if labels.shape == ids.shape else labels.reshape(-1)))


def _read(path: Path, archive: zipfile.ZipFile, key: str, kinds: str = "uif") -> np.ndarray:
    if f"{key}.npy" not in archive.namelist():
        raise InputError(f"{path}: has no '{key}'; it needs {', '.join(_KEYS)}")
    member = archive.getinfo(f"{key}.npy")
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in kinds:
            raise InputError(f"{path}: '{key}' holds {dtype}, not numbers")
        if claimed_bytes(path, shape, dtype.itemsize) > member.file_size:
            raise InputError(f"{path}: truncated: '{key}' does not fill shape {shape}")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
