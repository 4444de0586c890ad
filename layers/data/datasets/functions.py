"""A user's function that gives each split, as arrays or as a PyTorch `Dataset`."""

from __future__ import annotations

import logging
from collections import UserList
from contextlib import contextmanager
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from layers.data.datasets.arrays import (
    Corpus,
    Dataset,
    Passages,
    Size,
    SplitArrays,
    as_inputs,
    as_labels,
    claimed_bytes,
    fingerprints,
)
from layers.data.datasets.cache import checksum_of, finished, keep
from layers.data.datasets.images import eight_bit
from layers.data.datasets.items import in_order, items_of
from layers.data.datasets.token_items import passages_of
from layers.draws import seeded
from layers.loading.plugins import load_callable, raised
from layers.loading.settings import InputError
from layers.text.settings import TextSettings
from layers.user_code.reads import listening

_FORMS = "(inputs, labels), (inputs, labels, owners), or a Dataset or DataLoader of such items"
_READ_TWICE = 20
_SUSPECT_SHARE = 0.1
log = logging.getLogger("fedcaffe")

_remembered: list[dict[Any, Dataset]] = []


@contextmanager
def remembering() -> Iterator[None]:
    """A function is called once in this block. After it, the function may give other data."""
    _remembered.append(_remembered[0] if _remembered else {})
    try:
        yield
    finally:
        _remembered.pop()


def load(name: str, root: str | None, resize: Size, text: TextSettings | None = None) -> Dataset:
    known, key = _remembered[0] if _remembered else {}, (name, root, resize, repr(text))
    if key not in known:
        read = _read(name, {"root": root} if root else {}, resize)
        arrays = finished(read, text, f"dataset {name}")
        known[key] = keep(checksum_of(arrays), lambda: arrays)
    return known[key]


def _read(name: str, arguments: Mapping[str, str], resize: Size) -> SplitArrays | Corpus:
    place = f"dataset {name}"
    first, second = (_split(name, split, arguments, resize) for split in ("train", "test"))
    if isinstance(first, Passages) and isinstance(second, Passages):
        if resize:
            raise InputError(f"{place}: resize is for PIL images only")
        _check_overlap(name, arguments, resize, first, second)
        return Corpus(first, second)
    if isinstance(first, Passages) or isinstance(second, Passages):
        raise InputError(f"{place}: only one of its splits has texts or token ids")
    _check_overlap(name, arguments, resize, first, second)
    (*train, owners), (*test, _) = first, second
    arrays = SplitArrays._make([*train, *test, *SplitArrays._field_defaults.values()])
    if resize and arrays.train_images.shape[2:] != tuple(resize):
        raise InputError(f"{place}: resize is for PIL images only")
    return arrays.owned_by(owners[0].reshape(-1).tolist()) if owners else arrays


def _check_overlap(
    name: str, arguments: Mapping[str, str], resize: Size, train: Sequence[Any], test: Sequence[Any]
) -> None:
    """Each split begins with its inputs."""
    place = f"dataset {name}"
    tested = fingerprints(test[0])
    if shared := sum(row in tested for row in fingerprints(train[0])):
        # Rows can repeat by nature, but then a second call gives the same ones.
        again = _split(name, "test", arguments, resize)[0]
        if fingerprints(again) != tested:
            raise InputError(
                f"{place}: its splits overlap in {shared:,} inputs, and differ from call to call. "
                "Give its generator a fixed seed, and make that generator inside the function"
            )
        if shared > _SUSPECT_SHARE * len(tested) and len(tested) == len(test[0]):
            log.warning("%s: %d of its test inputs are training inputs too", place, shared)


def _split(name: str, split: str, arguments: Mapping[str, str], resize: Size) -> Sequence[Any]:
    """Its `Passages`, or else its inputs, its labels, and a list that holds any owners."""
    place = f"dataset {name}"
    try:
        function = load_callable(name)
        # Both calls then make the same random split. The data has a checksum of its own.
        with seeded(0), listening(None):
            given = _indexed(function(split=split, **arguments))
            if passages := passages_of(given):
                return passages
            inputs, labels, *owners = _columns(given, resize)
    except InputError as error:
        raise InputError(f"{place}, split '{split}': {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{place}, split '{split}': it {raised(error)}") from error
    return [as_inputs(place, inputs), as_labels(place, labels), owners]


def _indexed(given: Any) -> Any:
    """What a function gave, in a form that can be read twice."""
    given = items_of(given)
    if np.iterable(given) and not _is_indexed(given):
        return UserList(given)  # No plain list, which two or three columns would be.
    return given


def _is_indexed(given: Any) -> bool:
    return hasattr(given, "__len__") and hasattr(given, "__getitem__")


def _columns(given: Any, resize: Size) -> list[np.ndarray]:
    given = in_order(given) if isinstance(given, Mapping) else given
    if isinstance(given, (tuple, list)) and len(given) in (2, 3):
        return [np.asarray(column) for column in given]
    if isinstance(given, (np.ndarray, str)) or not _is_indexed(given):
        raise InputError(f"it must give {_FORMS}, not a {type(given).__name__}")
    if not len(given):
        raise InputError("it has no items")
    return _of_items(given, resize)


def _of_items(items: Any, resize: Size) -> list[np.ndarray]:
    columns = _stacked(items, resize)
    for row in range(min(len(items), _READ_TWICE)):
        if _fields(items[row], resize)[0].tobytes() != columns[0][row].tobytes():
            raise InputError(
                f"item {row} differs each time, and is read once for the whole run; leave random "
                "transforms out, and set the data layer's flip or crop_padding"
            )
    return columns


def _stacked(items: Any, resize: Size) -> list[np.ndarray]:
    first = _fields(items[0], resize)[0]
    claimed_bytes("it", (len(items), *first.shape), first.itemsize)
    inputs, others = np.empty((len(items), *first.shape), first.dtype), []
    for row in range(len(items)):
        values, *rest = _fields(items[row], resize)
        if (values.shape, values.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"item {row} is {values.dtype} of shape {values.shape}, and the first "
                f"{first.dtype} of shape {first.shape}; for PIL images, set the data layer's resize"
            )
        inputs[row] = values
        others.append([field.tolist() for field in rest])
    return [inputs, *map(np.array, zip(*others))]


def _fields(item: Any, resize: Size) -> list[np.ndarray]:
    item = in_order(item) if isinstance(item, Mapping) else item
    if not (isinstance(item, (tuple, list)) and len(item) in (2, 3)):
        raise InputError(f"it must give {_FORMS}, and an item is {item!r:.60}")
    values, *rest = item
    if isinstance(values, Image.Image):
        values = eight_bit(values, "an image")
        values = values if values.mode == "L" else values.convert("RGB")
        values = values.resize(resize[::-1], Image.Resampling.BILINEAR) if resize else values
    return [np.asarray(field) for field in (values, *rest)]
