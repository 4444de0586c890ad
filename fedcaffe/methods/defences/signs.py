"""Defences that compare the signs of updates, and clip what they admit."""

from __future__ import annotations

import warnings
from typing import ClassVar, Tuple

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import (
    Aggregate,
    Context,
    Defence,
    MethodState,
    clipped_mean,
    lower_median,
)
from fedcaffe.methods.matrix import (
    clip_factors,
    combine,
    norms,
    on_host,
    products_with,
    ratio,
    sign_sums,
)
from layers.loading.settings import InputError


class AlignIns(Defence):
    """Drops updates whose direction, or whose largest entries' signs, are unusual.

    a_i = cos(u_i, G). b_i = the share of u_i's largest entries that have the majority's sign.
    An update is kept if both lie within `radius` standard deviations of their medians. The step is
    the mean by sample count of those kept, clipped to the lower median of their norms.
    Xu, Zhang and Hu, Detecting Backdoor Attacks in Federated Learning via Direction Alignment
    Inspection, 2025.
    """

    reads_on_device: ClassVar[bool] = False
    share: float = Field(default=0.3, gt=0, le=1)
    """How many entries count as the largest."""
    radius: float = Field(default=1, gt=0)
    """In standard deviations."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        compared, model = updates[:, context.compared], context.weights[context.compared]
        lengths, majority = context.measured(updates).norms, np.sign(sign_sums(compared))
        directions = ratio(products_with(compared, model), lengths * norms(model[None]))
        agreements = np.array([self._agreement(row, majority) for row in compared])
        scores = np.maximum(_deviations(directions), _deviations(agreements))
        kept = scores < self.radius
        weights = ratio(context.samples * kept, context.samples[kept].sum())
        if kept.any():
            weights *= clip_factors(lengths, lower_median(lengths[kept]))
        return combine(weights, updates), weights, {"score": scores}

    def _agreement(self, update: np.ndarray, majority: np.ndarray) -> float:
        count = max(int(self.share * len(update)), 1)
        largest = np.argpartition(np.abs(update), -count)[-count:]
        return float(np.mean(np.sign(update[largest]) == majority[largest]))


def _deviations(values: np.ndarray) -> np.ndarray:
    return ratio(np.abs(values - np.median(values)), values.std())


class SignGuard(Defence):
    """Admits updates of an ordinary norm whose shares of each sign are the majority's.

    On one random slice of the parameters, each update's shares of positive, zero and negative
    values are divided by the cohort's largest, and clustered by mean shift. The step is the mean of
    those in the largest cluster and within the norm bounds, clipped to the lower median norm.
    Xu, Huang, Song and Lan, Byzantine-robust Federated Learning through Collaborative Malicious
    Gradient Filtering, 2022.
    """

    bounds: Tuple[float, float] = (0.1, 3)
    """The least and the greatest norm, as multiples of the median."""
    share: float = Field(default=0.1, gt=0, le=1)
    """Of the parameters, in the slice."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 4, "the bandwidth reaches a neighbour")
        if not 0 <= self.bounds[0] < 1 < self.bounds[1]:
            raise InputError(f"{self.name}: bounds must lie either side of 1, not {self.bounds}")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        compared, lengths = updates[:, context.compared], context.measured(updates).norms
        width = max(int(self.share * compared.shape[1]), 1)
        start = context.random.randint(0, max(compared.shape[1] - width, 1))
        signs = np.sign(on_host(compared[:, start : start + width]))
        counts = np.stack([(signs == sign).sum(axis=1) for sign in (1, 0, -1)], axis=1)
        # In the authors' precision, as equal shares often lie on the edge of a bin.
        shares = counts.astype(np.float32) / np.float32(width)
        is_usual = _in_largest_cluster(shares / (shares.max(axis=0) + np.float32(1e-8)))
        least, greatest = np.multiply(self.bounds, np.median(lengths))
        is_sized = (lengths > least) & (lengths < greatest)
        weights = clipped_mean(is_usual & is_sized, lengths, lower_median(lengths))
        return combine(weights, updates), weights, state


def _in_largest_cluster(points: np.ndarray) -> np.ndarray:
    from sklearn.cluster import MeanShift, estimate_bandwidth  # Takes a second to import.

    bandwidth = estimate_bandwidth(points, quantile=0.5, n_samples=50)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Binning data failed")
            shift = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False)
            labels = shift.fit_predict(points)
    except ValueError:  # Most points coincide, or no bin's centre is near a point.
        labels = MeanShift(bandwidth=max(bandwidth, 1e-6), cluster_all=False).fit_predict(points)
    return np.asarray(labels == np.bincount(labels[labels >= 0], minlength=1).argmax())
