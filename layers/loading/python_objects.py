"""Names for what a Python program hands over as a setting, such as a module or a lambda."""

from __future__ import annotations

import io
import os
import re
import sys
from contextlib import suppress
from types import FunctionType
from typing import Any, Callable

import cloudpickle

from layers.loading.settings import InputError
from layers.user_code.installed import is_users

_PREFIX = "from-python"

_GONE = "it was handed over in Python, so only Python can give it again"
_kept: dict[str, Callable[..., Any]] = {}
_pickles: dict[str, bytes | Exception] = {}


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
    try:  # Now, while the modules that it refers to are still the caller's.
        _pickles[name] = b"" if role else dumps(given)
    except Exception as error:
        _pickles[name] = error
    return name


def find(name: str) -> Callable[..., Any]:
    if name not in _kept:
        raise InputError(_GONE)
    return _kept[name]


def packed(name: str) -> bytes:
    """What a name stands for, for another process or as a copy. Empty if it can be imported."""
    if not is_handed(name):
        return b""
    if name not in _pickles:
        raise InputError(_GONE)
    content = _pickles[name]
    if isinstance(content, Exception):
        raise InputError(f"it cannot be copied ({content!r})") from content
    return content


def unpack(name: str, content: bytes) -> None:
    _pickles[name] = content


def files_of(given: Any) -> dict[str, str]:
    """By name, the files of the user's modules whose classes and functions it refers to."""
    pickler = Pickler(io.BytesIO())
    with suppress(Exception):  # `packed` says so, if it must be copied.
        pickler.dump(given)
    names = (name for name in pickler.modules if is_users(name) and name != "__main__")
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    return {name: file for name, file in files.items() if file and os.path.isfile(file)}


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


class Pickler(cloudpickle.Pickler):
    """Its copies have classes of their own. Loading cloudpickle's rewrites the caller's classes."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and isinstance(value, (type, FunctionType)):
            self.modules.add(value.__module__)
        elif isinstance(value, type):
            maker, arguments, *rest = reduced
            return (maker, tuple(None if _is_class_id(each) else each for each in arguments), *rest)
        return reduced


def _is_class_id(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{32}", value))
