"""Notices values that a user's code keeps for itself: on `self`, in its class or in its module."""

from __future__ import annotations

import inspect
import itertools
import random
import zlib
from collections import deque
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Dict, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from layers.user_code.installed import OURS, is_users

Snapshot = Dict[str, Any]
"""Each value that can be reached, or a checksum of it, under a path that says where it is."""

_SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, itertools.count)
_NO_STATE = ("logging", "threading", "tqdm", "typing", "_io", "pathlib", "re")
_MOST_VALUES, _MOST_ITEMS, _SAMPLED_NUMBERS = 100_000, 500, 2**16


def snapshot(roots: Mapping[str, Any]) -> Snapshot:
    """All that the named objects hold, with the globals that their code names."""
    found: Snapshot = {}
    seen: dict[int, Any] = {}
    waiting = deque(roots.items())
    while waiting and len(found) < _MOST_VALUES:
        path, value = waiting.popleft()
        found[path] = _summary(value)
        if id(value) not in seen and not isinstance(value, _SCALARS):
            seen[id(value)] = value
            waiting.extend(_parts(path, value))
    return found


def changed(before: Snapshot, now: Snapshot) -> list[str]:
    return [path for path in {**before, **now} if before.get(path) != now.get(path)]


class Findings(NamedTuple):
    """Paths of values."""

    reached: Snapshot
    changed: list[str]
    overwritten: list[str]
    """The changes that are more than a cache being filled."""
    filled: list[str]
    """Those that were None, and now have a value."""


class Watch:
    """Follows what some of the user's objects hold, from one call of `findings` to the next."""

    def __init__(self) -> None:
        self._roots: dict[str, Any] = {}
        self._last: Snapshot = {}

    def add(self, name: str, root: Any) -> None:
        if name not in self._roots:
            self._roots[name] = root
            self._last = {**snapshot(self._roots), **self._last}

    def findings(self) -> Findings:
        before, self._last = self._last, snapshot(self._roots)
        paths = changed(before, self._last)
        overwritten = [path for path in paths if before.get(path) and self._last.get(path)]
        filled = [path for path in paths if path in before and before[path] is None]
        return Findings(self._last, paths, overwritten, filled)


def unshared(driver: Findings, workers: Sequence[Findings]) -> Iterator[str]:
    """The values on which processes that run the same code have come to disagree."""
    for worker in workers:
        yield from worker.overwritten
        yield from (path for path in driver.overwritten if path in worker.reached)
        # A cache is filled alike wherever it is used, and anything else is not.
        for path in (path for path in driver.filled if path in worker.reached):
            if worker.reached[path] != driver.reached.get(path):
                yield path
        for path in worker.filled:
            if len({other.reached.get(path) for other in workers} - {None}) > 1:
                yield path


def _summary(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, (list, tuple, set, deque)):
        return f"{len(value)} items"
    if isinstance(value, np.ndarray) or _is_tensor(value):
        return _sampled(value)
    return type(value).__name__


def _is_tensor(value: Any) -> bool:
    return any(base.__name__ == "TensorBase" for base in type(value).__mro__)


def _sampled(values: Any) -> str:
    with suppress(RuntimeError, TypeError):  # Such as a sparse or a lazy tensor.
        flat = values.reshape(-1)
        sample = flat[:: max(len(flat) // _SAMPLED_NUMBERS, 1)]
        if _is_tensor(values):
            sample = sample.detach().cpu().double().numpy()
        return f"{tuple(values.shape)} {zlib.crc32(sample.tobytes())}"
    return type(values).__name__


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        items = itertools.islice(list(value.items()), _MOST_ITEMS)
        yield from ((f"{path}[{key!r}]", item) for key, item in items)
    elif isinstance(value, (list, tuple, deque)):
        items = itertools.islice(enumerate(value), _MOST_ITEMS)
        yield from ((f"{path}[{index}]", item) for index, item in items)
    elif (state := _generator_state(value)) is not None:
        yield f"{path}.state", state
    elif isinstance(value, (MethodType, staticmethod, classmethod)):
        yield path, value.__func__
    elif isinstance(value, FunctionType):
        yield from _of_function(value) if is_users(value.__module__) else ()
    elif isinstance(value, type):
        yield from _of_class(value) if is_users(value.__module__) else ()
    elif not isinstance(value, (ModuleType, np.ndarray)) and not _is_tensor(value):
        yield from _of_instance(path, value)


def _generator_state(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return hash(value.getstate()[1])
    if type(value).__name__ == "Generator" and hasattr(value, "get_state"):
        return value.get_state()
    return inspect.getgeneratorlocals(value) if inspect.isgenerator(value) else None


def _of_instance(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if str(kind.__module__).partition(".")[0] in (*OURS, *_NO_STATE):
        return
    yield f"{kind.__module__}.{kind.__qualname__}", kind
    private = vars(kind).get("__private_attributes__") is not None and value.__pydantic_private__
    for name, item in {**getattr(value, "__dict__", {}), **(private or {})}.items():
        yield f"{path}.{name}", item


def _of_class(kind: type) -> Iterator[tuple[str, Any]]:
    yield from ((f"{base.__module__}.{base.__qualname__}", base) for base in kind.__bases__)
    for name, item in list(vars(kind).items()):
        if isinstance(item, FunctionType) or not name.startswith(("__", "_abc_")):
            yield f"{kind.__module__}.{kind.__qualname__}.{name}", item


def _of_function(function: FunctionType) -> Iterator[tuple[str, Any]]:
    path = f"{function.__module__}.{function.__qualname__}"
    yield f"{path}.defaults", function.__defaults__
    yield from ((f"{path}.{name}", item) for name, item in vars(function).items())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # The cell is still empty.
            yield f"{path}.{name}", cell.cell_contents
    names = sorted(set(_names_in(function.__code__)))
    spaces = [function.__globals__]
    for item in (function.__globals__.get(name) for name in names):
        if isinstance(item, ModuleType) and is_users(item.__name__):
            spaces.append(vars(item))
    for space in spaces:
        module = space.get("__name__")
        yield from ((f"{module}.{name}", space[name]) for name in names if name in space)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
