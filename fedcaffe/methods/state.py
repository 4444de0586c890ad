"""What a method carries from round to round: named arrays, which a checkpoint can hold."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any, Dict, TypeVar

import numpy as np

from fedcaffe.methods.tensors import as_array, as_tensor, tensor_form
from layers.loading.plugins import Call

MethodState = Dict[str, np.ndarray]
C = TypeVar("C", bound=Any)
_TENSOR = "the form of "
"""Put before a key, so that both end alike, and both go into a participant's share."""


def storable(state: Any, call: Call) -> MethodState:
    call.require(isinstance(state, dict), "must return its state as a dict")
    stored = {}
    for key, value in state.items():
        call.require(
            isinstance(key, str),
            f"must use strings as its state's keys, which a checkpoint can hold, not {key!r:.40}",
        )
        if form := tensor_form(value):
            stored[_TENSOR + key], value = np.array(json.dumps(form)), as_array(value)
        try:
            stored[key] = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):  # Ragged rows.
            stored[key] = np.asarray(None)
        rule = f"must keep plain arrays in its state, which a checkpoint can hold; '{key}' is not"
        call.require(not stored[key].dtype.hasobject, rule)
    return stored


def as_given(state: MethodState) -> dict[str, Any]:
    """A method's state as it last returned it, with tensors where it had tensors."""
    given: dict[str, Any] = dict(state)
    for key in (key for key in state if _TENSOR + key in state):
        given[key] = as_tensor(state[key], json.loads(str(given.pop(_TENSOR + key))))
    return given


def with_state(result: Any, what: str, call: Call) -> tuple[Any, MethodState]:
    is_pair = isinstance(result, tuple) and len(result) == 2
    call.require(is_pair, f"must return ({what}, state dict)")
    return result[0], storable(result[1], call)


def participant_of(key: str) -> int | None:
    """The id that a key such as `history@7` ends in."""
    name, _, id = key.rpartition("@")
    return int(id) if name and re.fullmatch("0|[1-9][0-9]*", id) else None


def as_model(returned: Any, like: np.ndarray, call: Call) -> np.ndarray:
    """The weight vector that a method has made of `like`."""
    weights = call.numbers(returned, "weights", like.shape).astype(np.float32)
    is_finite = np.isfinite(weights).all() or not np.isfinite(like).all()
    call.require(is_finite, "must return finite weights")
    return weights


def copied(state: MethodState) -> MethodState:
    """A copy of the state, for a method that only reads it, and may be called again."""
    return as_given({key: values.copy() for key, values in state.items()})


def own_copy(context: C) -> C:
    """A user's method may edit the arrays that it is given, and the run must not follow."""
    arrays = {key: value for key, value in vars(context).items() if isinstance(value, np.ndarray)}
    return replace(context, **{key: values.copy() for key, values in arrays.items()})
