"""Names for what a Python program hands over as a setting, such as a module or a lambda."""

from __future__ import annotations

import pickle
import sys
from typing import Any, Callable, Iterable

import cloudpickle

from layers.settings import InputError

_PREFIX = "from-python"

_kept: dict[str, Callable[..., Any]] = {}


def is_handed(name: str) -> bool:
    return name.partition(":")[0] == _PREFIX


def name_of(given: Callable[..., Any], others: dict[str, Any], role: str = "") -> str:
    """Its importable name. What has none is kept in this process, under one that `others` lack."""
    module_name, member = getattr(given, "__module__", ""), getattr(given, "__name__", "")
    if module_name != "__main__" and getattr(sys.modules.get(module_name), member, None) is given:
        return f"{module_name}:{member}"
    name = stem = f"{_PREFIX}:{role}{member or type(given).__name__}"
    while others.setdefault(name, given) is not given:
        name = f"{stem}-{len(others) + 1}"
    _kept[name] = given
    return name


def find(name: str) -> Callable[..., Any]:
    if name not in _kept:
        raise InputError("it was handed over in Python, so only Python can give it again")
    return _kept[name]


def packed(names: Iterable[str]) -> bytes:
    """Those of them that are kept here, for `unpack` in another process."""
    return bytes(cloudpickle.dumps({name: _kept[name] for name in names if name in _kept}))


def unpack(content: bytes) -> None:
    _kept.update(pickle.loads(content))
