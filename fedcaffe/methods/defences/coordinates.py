"""Defences that treat each parameter by itself."""

from __future__ import annotations

import numpy as np

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, Tolerating
from fedcaffe.methods.matrix import on_host, trimmed, trimmed_means

_SAMPLED_COLUMNS = 2**14


def sampled_columns(updates: np.ndarray, context: Context) -> np.ndarray:
    compared = updates[:, context.compared]
    return on_host(compared[:, :: -(-compared.shape[1] // _SAMPLED_COLUMNS)])


def shares_within(block: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Each participant's share of the values that were kept, with ties shared out."""
    inside = (block >= kept.min(axis=0)) & (block <= kept.max(axis=0))
    return (inside / inside.sum(axis=0)).mean(axis=1)


def _trimmed_mean(updates: np.ndarray, cut: int, context: Context) -> tuple[np.ndarray, np.ndarray]:
    sample = sampled_columns(updates, context)
    return trimmed_means(updates, cut), shares_within(sample, trimmed(sample, cut))


def column_medians(updates: np.ndarray, context: Context) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and each row's share of the values that make them up."""
    return _trimmed_mean(updates, (len(updates) - 1) // 2, context)


class Median(Defence):
    """The median of each parameter.

    step_j = median(u_1j, ..., u_nj).
    Yin, Chen, Ramchandran and Bartlett, Byzantine-Robust Distributed Learning, 2018.
    """

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        return (*column_medians(updates, context), state)


class TrimmedMean(Tolerating):
    """The mean of each parameter, without its extremes.

    step_j = the mean of u_1j, ..., u_nj without the f largest and the f smallest.
    Yin, Chen, Ramchandran and Bartlett, Byzantine-Robust Distributed Learning, 2018.
    """

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 2 * self.tolerated + 1, "n > 2f")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        cut = self.fitted_to(updates, context).tolerated
        return (*_trimmed_mean(updates, cut, context), state)
