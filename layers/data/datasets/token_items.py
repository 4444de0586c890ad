"""Texts and token ids as a user's function gives them: in columns, or as items."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from layers.data.datasets.arrays import Passages, are_token_ids
from layers.data.datasets.items import LABELS, OWNERS
from layers.loading.settings import InputError
from layers.text.rows import PAD

_IDS, _MASK = "input_ids", "attention_mask"
_INPUTS = (_IDS, "tokens", "text", "texts", "sentence", "input", "inputs", "x")


def passages_of(given: Any) -> Passages | None:
    """What a function gave for a split, or None if its inputs are neither texts nor token ids."""
    if isinstance(given, Mapping):
        columns = _named(given)
    elif isinstance(given, (tuple, list)) and len(given) in (2, 3):
        columns = [*given]
    else:
        return _of_items(given)
    if not (columns and _begins_with_tokens(columns[0])):
        return None
    inputs, labels, *owners = (None if each is None else _listed(each) for each in columns)
    assert inputs is not None
    if isinstance(given, Mapping) and _MASK in given:
        inputs = list(map(_masked, inputs, _listed(given[_MASK])))
    return Passages(inputs, labels, *(each for each in owners if each))


def _of_items(items: Any) -> Passages | None:
    if isinstance(items, (np.ndarray, str)) or not hasattr(items, "__len__") or not len(items):
        return None
    first = _fields(items[0])
    if not (first and _is_text_or_ids(first[0])):
        return None
    inputs, labels = [], []
    owners: list[Any] = []
    for item in (items[row] for row in range(len(items))):
        fields = _fields(item)
        if len(fields) != len(first):
            raise InputError(f"its items differ in their fields: {item!r:.60}")
        has_mask = isinstance(item, Mapping) and _MASK in item
        inputs.append(_masked(fields[0], item[_MASK]) if has_mask else _plain(fields[0]))
        labels.append(_plain(fields[1]))
        owners += map(_plain, fields[2:])
    return Passages(inputs, None if first[1] is None else labels, owners)


def _fields(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return _named(item)
    if isinstance(item, str):
        return [item, None]
    return list(item) if isinstance(item, (tuple, list)) and len(item) in (2, 3) else []


def _named(fields: Mapping[Any, Any]) -> list[Any]:
    """Its input, its label or None, and any owner. It is empty if no key names an input."""
    inputs, labels, owners = (
        [key for name in names for key in fields if str(key).lower() == name]
        for names in (_INPUTS, LABELS, OWNERS)
    )
    if not inputs or len(labels) > 1:
        return []
    others = set(fields) - {*inputs, *owners, _MASK, "token_type_ids"}
    if others and not labels:  # One of them may be meant as the label.
        return []
    label = fields[labels[0]] if labels else None
    return [fields[inputs[0]], label, *(fields[key] for key in owners[:1])]


def _begins_with_tokens(column: Any) -> bool:
    is_listed = np.iterable(column) and not isinstance(column, str)
    return is_listed and _is_text_or_ids(next(iter(column), None))


def _is_text_or_ids(value: Any) -> bool:
    if isinstance(value, str):
        return True
    if not (isinstance(value, (list, tuple)) or hasattr(value, "shape")):
        return False
    return are_token_ids(np.asarray(value), axes=1)


def _listed(column: Any) -> list[Any]:
    return [_plain(value) for value in column]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _masked(ids: Sequence[int], mask: Sequence[int]) -> np.ndarray:
    return np.where(np.asarray(mask, bool), ids, PAD)
