"""Puts a user's Python layer back as its `setup` left it."""

from __future__ import annotations

import copy
import random
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, str, bytes, np.generic)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class LayerState:
    """So that nothing which one participant leaves on the layer reaches the next."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._attributes = layer, dict(vars(layer))
        data = {name: value for name, value in self._attributes.items() if _is_data(value)}
        self._data = copy.deepcopy(data)

    def restore(self) -> None:
        vars(self._layer).clear()
        vars(self._layer).update(self._attributes, **copy.deepcopy(self._data))


def _is_data(value: Any) -> bool:
    """Whether a copy will do. It would not for a file, or for a view of one of the net's blobs."""
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if type(value) in (list, tuple, set):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray):
        return bool(value.flags.owndata)
    return isinstance(value, _PLAIN + _GENERATORS)
