"""The server's half of a round: screen, clip, aggregate, step."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Callable

import numpy as np

from fedcaffe.methods.defences import calls
from fedcaffe.methods.defences.base import Aggregate, Context, Defence, DefenceState, add_noise
from fedcaffe.methods.matrix import clip_factors, finite_rows, norms, scale_rows
from fedcaffe.nets.weights import Layout
from layers.settings import InputError

STOPPED_BELOW = 0.5
"""A participant is stopped by less than this much of both an equal share and its images' share."""


@dataclass(frozen=True)
class Decision:
    weights: np.ndarray
    """The new global model."""
    state: DefenceState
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
    state: DefenceState,
    clip: float | None = None,
    noise: float = 0,
    strict: bool = True,
) -> Decision:
    """Aggregate one round. Rows of `updates` and of the gradients are changed in place."""
    update_norms = norms(updates[:, context.compared])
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
        weights = context.weights + np.float32(context.server_rate) * step
        distances = norms(updates[:, context.compared], step[context.compared])
    if noise:
        add_noise(weights, noise, context)
    warnings += _floor_variances(weights, context.layout)
    shares = shares * factors
    due = shares.sum() * np.minimum(1 / len(shares), context.samples / context.samples.sum())
    stopped = (shares <= 0) | (shares < STOPPED_BELOW * due)
    return Decision(weights, state, update_norms, shares, distances, stopped, seconds, warnings)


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
    state: DefenceState,
) -> Aggregate:
    """Aggregate some rows only. The others get no weight and no score."""
    gradients = None if context.gradients is None else context.gradients[rows]
    context = replace(
        context, ids=context.ids[rows], samples=context.samples[rows], gradients=gradients
    )
    step, found, state = aggregate(updates[rows], context, state)
    shares, scores = np.zeros(len(rows)), np.full(len(rows), np.nan)
    shares[rows] = found
    if np.shape(state.get("score", 0)) == found.shape:
        scores[rows] = state["score"]
        state["score"] = scores
    return step, shares, state


def _floor_variances(weights: np.ndarray, layout: Layout) -> list[str]:
    floored = []
    for entry in layout.entries.values():
        if entry.role == "variance" and (weights[entry.span] < 0).any():
            np.maximum(weights[entry.span], 0, out=weights[entry.span])
            floored.append(entry.layer)
    return [f"a variance fell below zero, and was floored, in {', '.join(floored)}"] * bool(floored)
