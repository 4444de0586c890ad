"""Several defences in a row: each but the last mixes or filters the updates for the next."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

import numpy as np

from fedcaffe.methods.defences import calls
from fedcaffe.methods.defences.base import Context, Defence, Mixing
from fedcaffe.methods.matrix import Matrix, on_host
from fedcaffe.methods.state import MethodState, participant_of
from fedcaffe.methods.updates import Updates
from layers.loading.plugins import calling
from layers.loading.settings import InputError


class Verdict(NamedTuple):
    """What some defences make of their rows."""

    step: np.ndarray
    weights: np.ndarray
    """Each row's coefficient in the step."""
    scores: np.ndarray | None
    """Those of the first defence that has any. NaN is for a row that it did not see."""
    states: list[MethodState]
    starved: Defence | None = None
    """The defence for which too few rows were left, so that there is no step."""


def check_stages(defences: Sequence[Defence], cohort: int) -> None:
    """Raise InputError if they cannot work in this order, on this cohort."""
    rows, merger = cohort, None
    for index, defence in enumerate(defences):
        if merger and defence.follows_participants:
            raise InputError(
                f"{defence.name} follows each participant from round to round, and "
                f"{merger.name} merges their updates; put it before {merger.name}"
            )
        try:
            with calling(defence, "check"):
                defence.check(rows)
        except InputError as error:
            if rows == cohort:
                raise
            raise InputError(f"{error}: the stages before it pass on {rows} of {cohort}") from error
        if index < len(defences) - 1:
            if defence.must_be_last:
                raise InputError(f"{defence.name} works on the step itself, so put it last")
            passed = defence.rows_passed_on(rows)
            merger = defence if isinstance(defence, Mixing) and passed != rows else merger
            rows = passed


def through(
    defences: Sequence[Defence], states: Sequence[MethodState], updates: Matrix, context: Context
) -> Verdict:
    """Pass the updates through the stages to the rule, which is the last of the defences."""
    first, *later = defences
    if not _has_enough(first, len(updates)):
        return Verdict(
            np.zeros_like(context.weights), np.zeros(len(updates)), None, [*states], first
        )
    context = _as_seen_by(first, updates, context)
    if later and isinstance(first, Mixing):
        verdict = _mixed(calls.mix(first, updates, context), later, states[1:], updates, context)
        return verdict._replace(states=[states[0], *verdict.states])
    step, weights, state = calls.aggregate(first, updates, context, states[0])
    scores = state.get("score")
    if scores is None or scores.shape != weights.shape:
        scores = None
    elif first.low_is_suspect and context.has_stages:
        scores = -scores.astype(float)  # Whichever stage scores, a high score is then suspect.
    if not later:
        return Verdict(step, weights, scores, [state])
    verdict = on_rows(weights > 0, later, states[1:], updates, context)
    scores = verdict.scores if scores is None else scores
    return verdict._replace(scores=scores, states=[state, *verdict.states])


def on_rows(
    kept: np.ndarray,
    defences: Sequence[Defence],
    states: Sequence[MethodState],
    updates: Matrix,
    context: Context,
) -> Verdict:
    """The verdict on the rows in a mask. The others get no weight and no score."""
    if kept.all():
        return through(defences, states, updates, context)
    narrowed = context.only(kept)
    assert narrowed.updates is not None
    verdict = through(defences, states, narrowed.updates.matrix, narrowed)
    dropped = set(context.ids[~kept].tolist())
    # A defence that is not shown a participant keeps what it knew of it.
    unseen = [{k: v for k, v in own.items() if participant_of(k) in dropped} for own in states]
    verdict = verdict._replace(states=[{**old, **new} for old, new in zip(unseen, verdict.states)])
    weights, scores = np.zeros(len(kept)), None
    weights[kept] = verdict.weights
    if verdict.scores is not None:
        scores = np.full(len(kept), np.nan)
        scores[kept] = verdict.scores
    return verdict._replace(weights=weights, scores=scores)


def _mixed(
    mixture: np.ndarray,
    defences: Sequence[Defence],
    states: Sequence[MethodState],
    updates: Matrix,
    context: Context,
) -> Verdict:
    """The verdict on `mixture @ updates`, in terms of the rows that went into it."""
    factors = mixture.astype(np.float32)
    if context.gradients is not None:
        context = replace(context, gradients=factors @ on_host(context.gradients))
    merges = len(mixture) != len(updates)
    if merges:
        nobodys = -1 - np.arange(len(mixture))
        context = replace(context, ids=nobodys, samples=(mixture != 0) @ context.samples)
    verdict = through(defences, states, factors @ on_host(updates), context)
    scores = verdict.scores
    if merges and scores is not None:
        scores = scores[np.abs(mixture).argmax(axis=0)]
    return verdict._replace(weights=verdict.weights @ mixture, scores=scores)


def _has_enough(defence: Defence, rows: int) -> bool:
    try:
        defence.check(rows)
    except InputError:
        return False
    return rows > 0 or defence.steps_without_updates


def _as_seen_by(defence: Defence, updates: Matrix, context: Context) -> Context:
    context = replace(context, compared=defence.compared_columns(context.layout))
    measured: Updates = context.measured(updates)
    return replace(context, updates=measured)
