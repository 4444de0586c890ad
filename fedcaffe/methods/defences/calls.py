"""Calls a defence, which may be a user's, and checks what it returns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, DefenceState
from fedcaffe.methods.matrix import Matrix, norms
from layers.plugins import Call, calling, is_built_in

_HUGE = 1e15
"""Beyond this norm, float32 may overflow in a defence that has no fault."""


def aggregate(
    defence: Defence, updates: Matrix, context: Context, state: DefenceState, strict: bool = True
) -> Aggregate:
    """Without `strict`, what format 1 let pass still does."""
    is_guarded = strict and not is_built_in(defence)
    given = (updates.copy(), _own_copy(context)) if is_guarded else (updates, context)
    with calling(defence, "aggregate") as call:
        result = defence.aggregate(*given, state)
    is_triple = isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict)
    call.require(is_triple, "must return (step, participant weights, state dict)")
    step, shares, state = result
    if not strict:
        shares = np.asarray(shares, np.float64)
        state = {str(key): value for key, value in state.items()}
    count, size = updates.shape
    step = call.numbers(step, "a step", (size,)).astype(np.float32, copy=False)
    shares = call.numbers(shares, "participant weights", (count,)).astype(np.float64)
    if is_guarded:
        for name, values in (("participant weights", shares), ("step", step)):
            finite = np.isfinite(values).all() or _may_overflow(updates, context)
            call.require(
                finite, f"must return finite values, and has NaN or infinity in its {name}"
            )
    return step, shares, _storable(state, call)


def _own_copy(context: Context) -> Context:
    """A user's defence may edit what it is given, and the run's tables must not follow."""
    arrays = {key: value for key, value in vars(context).items() if isinstance(value, np.ndarray)}
    copies: dict[str, Any] = {key: values.copy() for key, values in arrays.items()}
    return replace(context, **copies)


def _may_overflow(updates: np.ndarray, context: Context) -> bool:
    given = [updates, context.weights[None], context.gradients]
    return not all(norms(matrix).max() < _HUGE for matrix in given if matrix is not None)


def _storable(state: dict[Any, Any], call: Call) -> DefenceState:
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
