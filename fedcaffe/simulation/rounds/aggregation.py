"""From what was sent to one step: screen, clip, and pass through the defences."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from fedcaffe.methods.defences import stages
from fedcaffe.methods.defences.base import Context, Defence, MethodState
from fedcaffe.methods.matrix import clip_factors, finite_rows, norms, scale_rows
from fedcaffe.methods.updates import Updates

STOPPED_BELOW = 0.5
"""A participant is stopped by less than this much of both an equal share and its images' share."""


@dataclass(frozen=True)
class Decision:
    step: np.ndarray
    states: list[MethodState]
    """One for each defence."""
    update_norms: np.ndarray
    participant_weights: np.ndarray
    scores: np.ndarray | None
    distances: np.ndarray
    """Of each update, after any clipping, from the aggregate."""
    stopped: np.ndarray
    seconds: float
    warnings: list[str]


def decide(
    updates: np.ndarray,
    context: Context,
    defences: Sequence[Defence],
    states: Sequence[MethodState],
    clip: float | None = None,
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
    context = replace(context, updates=measured, has_stages=len(defences) > 1)

    started = time.perf_counter()
    with np.errstate(over="ignore", invalid="ignore"):
        verdict = stages.on_rows(finite, defences, states, updates, context)
        seconds = time.perf_counter() - started
        distances = norms(updates[:, context.compared], verdict.step[context.compared])
    if verdict.starved is not None:
        name = verdict.starved.name if context.has_stages else "the defence"
        warnings.append(f"too few updates are left for {name}, so it takes no step")
    shares = verdict.weights * factors
    equal = 1 / max(len(shares), 1)
    due = shares.sum() * np.minimum(equal, context.samples / context.samples.sum())
    return Decision(
        step=verdict.step,
        states=verdict.states,
        update_norms=update_norms,
        participant_weights=shares,
        scores=verdict.scores,
        distances=distances,
        stopped=(shares <= 0) | (shares < STOPPED_BELOW * due),
        seconds=seconds,
        warnings=warnings,
    )
