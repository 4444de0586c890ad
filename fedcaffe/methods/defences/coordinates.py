"""Defences that treat each parameter by itself."""

from __future__ import annotations

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState
from fedcaffe.methods.matrix import on_host, trimmed, trimmed_means

_SAMPLED_COLUMNS = 2**14


def sampled_columns(updates: np.ndarray, context: Context) -> np.ndarray:
    compared = updates[:, context.compared]
    return on_host(compared[:, :: -(-compared.shape[1] // _SAMPLED_COLUMNS)])


def shares_within(block: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Each participant's share of the values that were kept, with ties shared out."""
    inside = (block >= kept.min(axis=0)) & (block <= kept.max(axis=0))
    return (inside / inside.sum(axis=0)).mean(axis=1)


def _trimmed_mean(updates: np.ndarray, cut: int, context: Context, state: MethodState) -> Aggregate:
    step = trimmed_means(updates, cut)
    sample = sampled_columns(updates, context)
    return step, shares_within(sample, trimmed(sample, cut)), state


class Median(Defence):
    """The median of each parameter.

    step_j = median(u_1j, ..., u_nj).
    Yin, Chen, Ramchandran and Bartlett, Byzantine-Robust Distributed Learning, 2018.
    """

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        return _trimmed_mean(updates, (len(updates) - 1) // 2, context, state)


class TrimmedMean(Defence):
    """The mean of each parameter, without its extremes.

    step_j = the mean of u_1j, ..., u_nj without the f largest and the f smallest.
    Yin, Chen, Ramchandran and Bartlett, Byzantine-Robust Distributed Learning, 2018.
    """

    assumed_attackers: int = Field(default=1, ge=0)
    """The number of attackers to withstand, f."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 2 * self.assumed_attackers + 1, "n > 2f")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        return _trimmed_mean(updates, self.assumed_attackers, context, state)
