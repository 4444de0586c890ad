"""From what was sent to one step: screen, clip and aggregate."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Callable

import numpy as np

from fedcaffe.methods.defences import calls
from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState
from fedcaffe.methods.matrix import clip_factors, finite_rows, norms, scale_rows
from fedcaffe.methods.updates import Updates
from layers.settings import InputError

STOPPED_BELOW = 0.5
"""A participant is stopped by less than this much of both an equal share and its images' share."""


@dataclass(frozen=True)
class Decision:
    step: np.ndarray
    state: MethodState
    update_norms: np.ndarray
    participant_weights: np.ndarray
    distances: np.ndarray
    """Of each update, after any clipping, from the aggregate."""
    stopped: np.ndarray
    seconds: float
    warnings: list[str]


def decide(
    updates: np.ndarray,
    context: Context,
    defence: Defence,
    state: MethodState,
    clip: float | None = None,
    strict: bool = True,
) -> Decision:
    """Aggregate one round. Rows of `updates` and of the gradients are changed in place."""
    measured = Updates(updates, context.compared)
    update_norms = measured.norms
    matrices = [updates] if context.gradients is None else [updates, context.gradients]
    finite = np.all([finite_rows(matrix) for matrix in matrices], axis=0)
    warnings = [
        f"participant {id} diverged: its update is not finite, and is left out"
        for id in context.ids[~finite]
    ]
    factors = np.ones(len(updates))
    if clip:
        factors[finite] = clip_factors(update_norms[finite], clip)
        for matrix in matrices:
            scale_rows(matrix, factors)
        measured = Updates(updates, context.compared)
    context = replace(context, updates=measured)

    aggregate = partial(calls.aggregate, defence, strict=strict)
    started = time.perf_counter()
    with np.errstate(over="ignore", invalid="ignore"):
        if finite.all():
            step, shares, state = aggregate(updates, context, state)
        elif _can_aggregate(defence, int(finite.sum())):
            step, shares, state = _aggregate_rows(finite, aggregate, updates, context, state)
        else:
            warnings.append("too few updates are left for the defence, so it takes no step")
            step, shares = np.zeros_like(context.weights), np.zeros(len(updates))
            state = {key: value for key, value in state.items() if key != "score"}
        seconds = time.perf_counter() - started
        distances = norms(updates[:, context.compared], step[context.compared])
    shares = shares * factors
    due = shares.sum() * np.minimum(1 / len(shares), context.samples / context.samples.sum())
    stopped = (shares <= 0) | (shares < STOPPED_BELOW * due)
    return Decision(step, state, update_norms, shares, distances, stopped, seconds, warnings)


def _can_aggregate(defence: Defence, cohort: int) -> bool:
    try:
        defence.check(cohort)
    except InputError:
        return False
    return cohort > 0


def _aggregate_rows(
    rows: np.ndarray,
    aggregate: Callable[..., Aggregate],
    updates: np.ndarray,
    context: Context,
    state: MethodState,
) -> Aggregate:
    """Aggregate some rows only. The others get no weight and no score."""
    gradients = None if context.gradients is None else context.gradients[rows]
    updates = updates[rows]
    context = replace(context, ids=context.ids[rows], samples=context.samples[rows])
    context = replace(context, gradients=gradients, updates=Updates(updates, context.compared))
    step, found, state = aggregate(updates, context, state)
    shares, scores = np.zeros(len(rows)), np.full(len(rows), np.nan)
    shares[rows] = found
    if np.shape(state.get("score", 0)) == found.shape:
        scores[rows] = state["score"]
        state["score"] = scores
    return step, shares, state
