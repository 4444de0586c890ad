"""CIFAR-10 and CIFAR-100, in their official binary and Python versions."""

from __future__ import annotations

import codecs
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from layers.data.datasets.arrays import Found, Size, SplitArrays, claimed_bytes
from layers.loading.settings import InputError

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
_BATCHES = {
    10: [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"],
    100: ["train", "test"],
}


def find(classes: int, folder: Path) -> Found | None:
    for suffix in (".bin", ""):
        files = [folder / f"{name}{suffix}" for name in _BATCHES[classes]]
        if all(file.is_file() for file in files):
            break
    else:
        return None

    def decode(resize: Size) -> SplitArrays:
        *train, test = batches = [_read_batch(file, classes) for file in files]
        sizes = [len(labels) for _, labels in batches]
        if classes == 10 and min(sizes) < max(sizes):
            short = files[sizes.index(min(sizes))]
            raise InputError(f"{short}: truncated: {min(sizes)} images, not {max(sizes)}")
        if classes == 100 and sizes[0] < sizes[1]:
            raise InputError(f"{folder}: fewer training than test images; are the files swapped?")
        images, labels = map(np.concatenate, zip(*train))
        return SplitArrays(images, labels, *test)

    return Found(folder, files, decode)


def _read_batch(path: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    claimed_bytes(path, [path.stat().st_size])
    images, labels = (_read_binary if path.suffix == ".bin" else _read_pickle)(path, classes)
    if labels.size and labels.max() >= classes:
        raise InputError(f"{path}: has label {labels.max()}, so it is not CIFAR-{classes}")
    return images, labels


def _read_binary(path: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    # CIFAR-100 has a coarse label before the fine one.
    record = _PIXELS + (1 if classes == 10 else 2)
    content = np.fromfile(path, np.uint8)
    if not len(content) or len(content) % record:
        raise InputError(f"{path}: truncated, or not made of {record}-byte CIFAR-{classes} records")
    records = content.reshape(-1, record)
    return records[:, -_PIXELS:].reshape(-1, *_SHAPE), records[:, -_PIXELS - 1]


class _Pickled:
    """Stands in for NumPy's classes: it only records the state that a pickle gives it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Pickled
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: codecs.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are loaded")


def _read_pickle(path: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        with path.open("rb") as stream:
            batch = _ArrayUnpickler(stream, encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
        _, shape, _, column_major, content = batch["data"].state
        images = np.frombuffer(content, np.uint8).reshape(shape, order="F" if column_major else "C")
        labels = np.array(batch["labels" if classes == 10 else "fine_labels"], np.int64)
        return images.reshape(len(labels), *_SHAPE), labels
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{path}: truncated, or not a CIFAR-{classes} batch ({error})") from error
