"""What a method carries from round to round: named arrays, which a checkpoint can hold."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Dict, TypeVar

import numpy as np

from layers.plugins import Call

MethodState = Dict[str, np.ndarray]
C = TypeVar("C", bound=Any)


def storable(state: Any, call: Call) -> MethodState:
    call.require(isinstance(state, dict), "must return its state as a dict")
    stored = {}
    for key, value in state.items():
        call.require(
            isinstance(key, str),
            f"must use strings as its state's keys, which a checkpoint can hold, not {key!r:.40}",
        )
        try:
            stored[key] = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):  # Ragged rows, or a tensor in use.
            stored[key] = np.asarray(None)
        rule = f"must keep plain arrays in its state, which a checkpoint can hold; '{key}' is not"
        call.require(not stored[key].dtype.hasobject, rule)
    return stored


def with_state(result: Any, what: str, call: Call) -> tuple[Any, MethodState]:
    is_pair = isinstance(result, tuple) and len(result) == 2
    call.require(is_pair, f"must return ({what}, state dict)")
    return result[0], storable(result[1], call)


def copied(state: MethodState) -> MethodState:
    """For a method that only reads its state: it may be called any number of times."""
    return {key: values.copy() for key, values in state.items()}


def own_copy(context: C) -> C:
    """A user's method may edit the arrays that it is given, and the run must not follow."""
    arrays = {key: value for key, value in vars(context).items() if isinstance(value, np.ndarray)}
    return replace(context, **{key: values.copy() for key, values in arrays.items()})
