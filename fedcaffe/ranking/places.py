"""Ranks, and how far the seeds bear them out."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np
from scipy.special import stdtr

from fedcaffe.runs.report.summary import Interval

SIGNIFICANCE = 0.05
LEAST_GAP = 0.01
"""A smaller difference in harm tells no two defences apart, however alike the seeds are."""


class Difference(NamedTuple):
    """Of two defences' harms on the same seeds."""

    interval: Interval
    p: float | None
    """Of the two-sided paired t-test. One seed has none."""

    @classmethod
    def of(cls, one: np.ndarray, other: np.ndarray) -> Difference:
        gaps = one - other
        interval = Interval.of(gaps.tolist())
        if len(gaps) < 2:
            return cls(interval, None)
        error = gaps.std(ddof=1) / np.sqrt(len(gaps))
        if not error:
            return cls(interval, float(not interval.mean))
        return cls(interval, float(2 * stdtr(len(gaps) - 1, -abs(interval.mean) / error)))

    @property
    def sign(self) -> int:
        """-1 if the first has less harm, 1 if more, and 0 if the seeds cannot tell."""
        is_clear = (self.p or 0) < SIGNIFICANCE and abs(self.interval.mean) >= LEAST_GAP
        return int(np.sign(self.interval.mean)) if is_clear else 0


class Place(NamedTuple):
    rank: int
    best: int
    """It comes after those that are clearly better, and `worst` before those clearly worse."""
    worst: int


def places(scores: Mapping[str, np.ndarray]) -> dict[str, Place]:
    """From harms by seed, least first. Each has the last new rank, unless it is clearly worse."""
    found, rank, leader = {}, 0, None
    for number, (label, own) in enumerate(scores.items(), 1):
        signs = {other: Difference.of(own, theirs).sign for other, theirs in scores.items()}
        if leader is None or signs[leader]:
            rank, leader = number, label
        better, worse = (list(signs.values()).count(sign) for sign in (1, -1))
        found[label] = Place(rank, min(1 + better, rank), len(scores) - worse)
    return found


def holm(ps: Sequence[float]) -> list[float]:
    """p-values that allow for the number of tests, by Holm's method."""
    order = np.argsort(ps, kind="stable")
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.take(ps, order) * np.arange(len(ps), 0, -1))
    return list(adjusted.clip(max=1).tolist())
