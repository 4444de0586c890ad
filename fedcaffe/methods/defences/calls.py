"""Calls a defence, which may be a user's, and checks what it returns."""

from __future__ import annotations

from typing import Iterable, Iterator

import numpy as np

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, Mixing
from fedcaffe.methods.matrix import Matrix, norms
from fedcaffe.methods.state import as_given, as_model, copied, own_copy, storable, with_state
from fedcaffe.methods.training import Hook, are_prepared
from layers.loading.plugins import calling, is_built_in

_HUGE = 1e15
"""Beyond this norm, float32 may overflow in a defence that has no fault."""


def aggregate(defence: Defence, updates: Matrix, context: Context, state: MethodState) -> Aggregate:
    is_guarded = not is_built_in(defence)
    given = (updates.copy(), own_copy(context)) if is_guarded else (updates, context)
    with calling(defence, "aggregate") as call:
        result = defence.aggregate(*given, as_given(state))
    is_triple = isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict)
    call.require(is_triple, "must return (step, participant weights, state dict)")
    step, shares, state = result
    count, size = updates.shape
    step = call.numbers(step, "a step", (size,)).astype(np.float32, copy=False)
    shares = call.numbers(shares, "participant weights", (count,)).astype(np.float64)
    if is_guarded:
        for name, values in (("participant weights", shares), ("step", step)):
            finite = np.isfinite(values).all() or _may_overflow(updates, context)
            call.require(
                finite, f"must return finite values, and has NaN or infinity in its {name}"
            )
    return step, shares, storable(state, call)


def mix(stage: Mixing, updates: Matrix, context: Context) -> np.ndarray:
    given = (updates, context) if is_built_in(stage) else (updates.copy(), own_copy(context))
    with calling(stage, "mix") as call:
        result = stage.mix(*given)
        shape = (stage.rows_passed_on(len(updates)), len(updates))
    mixture = call.numbers(result, "a mixture", shape).astype(np.float64)
    is_finite = np.isfinite(mixture).all() or _may_overflow(updates, context)
    call.require(is_finite, "must return a finite mixture")
    return mixture


def _may_overflow(updates: np.ndarray, context: Context) -> bool:
    given = [updates, context.weights[None], context.gradients]
    return not all(norms(matrix).max() < _HUGE for matrix in given if matrix is not None)


def broadcast(
    defence: Defence, context: Context, state: MethodState
) -> tuple[np.ndarray, MethodState]:
    with calling(defence, "broadcast") as call:
        result = defence.broadcast(own_copy(context), as_given(state))
    weights, state = with_state(result, "weights", call)
    return as_model(weights, context.weights, call), state


def finalize(defence: Defence, context: Context, state: MethodState) -> np.ndarray:
    with calling(defence, "finalize") as call:
        weights = defence.finalize(own_copy(context), copied(state))
    return as_model(weights, context.weights, call)


def voters(defence: Defence, context: Context, state: MethodState) -> Iterator[np.ndarray]:
    with calling(defence, "voters") as call:
        found = defence.voters(own_copy(context), copied(state))
        call.require(isinstance(found, Iterable), "must return weight vectors")
        for weights in found:
            yield as_model(weights, context.weights, call)


def local_hooks(defence: Defence, context: Context, state: MethodState) -> dict[int, Hook]:
    """By participant, for those that have any."""
    hooks, own, state = {}, own_copy(context), copied(state)
    for id in context.ids.tolist():
        with calling(defence, "local_hooks") as call:
            parts = defence.local_hooks(id, own, state)
        call.require(are_prepared(parts), "must return a list of (Training, dict of arrays) pairs")
        if parts:
            hooks[id] = Hook(tuple(parts))
    return hooks
