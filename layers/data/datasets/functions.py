"""A user's function that gives each split, as arrays or as a PyTorch `Dataset`."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from typing import Any, Iterator, Mapping

import numpy as np
from PIL import Image

from layers.data.datasets.arrays import (
    Dataset,
    Size,
    SplitArrays,
    as_inputs,
    as_labels,
    checked,
    claimed_bytes,
    fingerprints,
)
from layers.data.datasets.cache import checksum_of, keep
from layers.data.datasets.images import eight_bit
from layers.data.datasets.items import in_order, items_of
from layers.draws import seeded
from layers.loading.plugins import load_callable, raised
from layers.loading.settings import InputError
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


def load(name: str, root: str | None, resize: Size) -> Dataset:
    known = _remembered[0] if _remembered else {}
    if (name, root, resize) not in known:
        arrays = _arrays(name, {"root": root} if root else {}, resize)
        known[name, root, resize] = keep(checksum_of(arrays), lambda: arrays)
    return known[name, root, resize]


def _arrays(name: str, arguments: Mapping[str, str], resize: Size) -> SplitArrays:
    place = f"dataset {name}"
    *train, owners = _split(name, "train", arguments, resize)
    *test, _ = _split(name, "test", arguments, resize)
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
    arrays = SplitArrays._make([*train, *test, *SplitArrays._field_defaults.values()])
    if resize and arrays.train_images.shape[2:] != tuple(resize):
        raise InputError(f"{place}: resize is for PIL images only")
    return checked(arrays.owned_by(owners[0].reshape(-1).tolist()) if owners else arrays, place)


def _split(name: str, split: str, arguments: Mapping[str, str], resize: Size) -> list[Any]:
    """Its inputs, its labels, and a list that holds any owners."""
    place = f"dataset {name}"
    try:
        function = load_callable(name)
        # Both calls then make the same random split. The data has a checksum of its own.
        with seeded(0), listening(None):
            inputs, labels, *owners = _columns(function(split=split, **arguments), resize)
    except InputError as error:
        raise InputError(f"{place}, split '{split}': {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{place}, split '{split}': it {raised(error)}") from error
    return [as_inputs(place, inputs), as_labels(place, labels), owners]


def _columns(given: Any, resize: Size) -> list[np.ndarray]:
    given = in_order(given) if isinstance(given, Mapping) else items_of(given)
    if isinstance(given, (tuple, list)) and len(given) in (2, 3):
        return [np.asarray(column) for column in given]
    is_indexed = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if isinstance(given, (np.ndarray, str)) or not (is_indexed or np.iterable(given)):
        raise InputError(f"it must give {_FORMS}, not a {type(given).__name__}")
    items = given if is_indexed else list(given)
    if not len(items):
        raise InputError("it has no items")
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
