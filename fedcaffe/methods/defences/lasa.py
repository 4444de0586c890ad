"""LASA: each layer has its own choice of participants."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, lower_median
from fedcaffe.methods.matrix import clip_factors, combine, norms, ratio
from fedcaffe.nets.weights import Layout


class LASA(Defence):
    """Clips and thins each update, then averages each tensor over those that are ordinary in it.

    Updates are clipped to the lower median norm, and lose the smallest values of their weight
    matrices and filters. In each tensor, an update is kept if its norm and its balance of signs
    both lie within a radius of the median, in standard deviations. If none is, all are.
    Xu, Zhang and Hu, Achieving Byzantine-Resilient Federated Learning via Layer-Adaptive Sparsified
    Model Aggregation, 2025.
    """

    reads_on_device: ClassVar[bool] = False
    must_be_last: ClassVar[bool] = True
    statistics: bool = True
    """Count BatchNorm statistics in the norm that is clipped, as the authors do."""
    sparsity: float = Field(default=0.3, ge=0, lt=1)
    """The share of those values that become 0."""
    norm_radius: float = Field(default=1, gt=0)
    """In standard deviations."""
    sign_radius: float = Field(default=1, gt=0)
    """In standard deviations."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        lengths, layout = context.measured(updates).norms, context.layout
        factors = clip_factors(lengths, lower_median(lengths))
        rows = np.empty_like(updates)
        for row, update, factor in zip(rows, updates, factors):
            np.multiply(self._thinned(update, context), np.float32(factor), out=row)
        step, weights = np.empty(layout.size, np.float32), np.zeros(len(updates))
        for entry in layout.entries.values():
            kept = self._ordinary(rows[:, entry.span])
            step[entry.span] = combine(kept / kept.sum(), rows[:, entry.span])
            weights += kept / kept.sum() * entry.size / layout.size
        return step, weights * factors, state

    def _thinned(self, update: np.ndarray, context: Context) -> np.ndarray:
        spans = _matrices(context.layout)
        if not (self.sparsity and spans):
            return update
        sizes = np.abs(np.concatenate([update[span] for span in spans]))
        place = len(sizes) - max(int(len(sizes) * (1 - self.sparsity)), 1)
        cut, thinned = np.partition(sizes, place)[place], update.copy()
        for span in spans:
            thinned[span] *= np.abs(update[span]) > cut
        return thinned

    def _ordinary(self, tensors: np.ndarray) -> np.ndarray:
        positive = np.array([np.count_nonzero(row > 0) for row in tensors])
        negative = np.array([np.count_nonzero(row < 0) for row in tensors])
        balances = ratio(positive - negative, positive + negative, if_zero=np.nan)
        kept = _within(norms(tensors), self.norm_radius) & _within(balances, self.sign_radius)
        return kept if kept.any() else ~kept


def _matrices(layout: Layout) -> list[slice]:
    return [entry.span for entry in layout.entries.values() if len(entry.shape) >= 2]


def _within(values: np.ndarray, radius: float) -> np.ndarray:
    """As in the authors' code, nobody is if the values are all equal, or if one is undefined."""
    return np.asarray(np.abs(values - np.median(values)) < radius * values.std())
