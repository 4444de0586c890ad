"""FedDLAD: trusts the best connected models, reverses outlying values, and pardons a few."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from pydantic import Field, PositiveInt
from scipy.spatial.distance import cdist

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, model_products
from fedcaffe.methods.matrix import (
    clip_factors,
    column_blocks,
    combine,
    cosines,
    norms,
    products_with,
    ratio,
    sort_columns,
)


class FedDLAD(Defence):
    """Averages the models with the lowest outlier factor, and the few others most like them.

    The factor is the connectivity-based one, of the rows of the models' cosine distances. All
    updates are clipped to the median norm of those trusted, and values far outside the quartiles
    change sign. The trusted are averaged by sample count, and the pardoned by their positive cosine
    with that mean. Each group then counts by its size.
    Ding et al., FedDLAD: A Federated Learning Dual-Layer Anomaly Detection Framework for Enhancing
    Resilience Against Backdoor Attacks, 2025.
    """

    reads_on_device: ClassVar[bool] = False
    trusted: float = Field(default=0.48, gt=0, le=1)
    """The share of the cohort that is trusted. The authors take 12 of 25."""
    pardoned: float = Field(default=0.12, ge=0, le=1)
    """The greatest share that is pardoned. The authors take 3 of 25."""
    fence: float = Field(default=0.6, ge=0)
    """How far outside the quartiles a value is reversed, in interquartile ranges."""
    neighbours: PositiveInt = 24
    """The most that the outlier factor looks at."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 3, "a model needs neighbours")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        count, compared = len(updates), context.compared
        self.check(count)
        distances = 1 - cosines(model_products(updates, context))
        scores = outlier_factors(distances, min(self.neighbours, count - 1))
        trusted = np.argsort(scores, kind="stable")[: max(round(self.trusted * count), 1)]
        lengths = np.sqrt(np.diag(context.measured(updates).gram))
        factors = clip_factors(lengths, float(np.median(lengths[trusted])))
        rows = updates * factors.astype(np.float32)[:, None]
        self._reverse_outliers(rows[:, compared])
        shares = np.zeros(count)
        shares[trusted] = context.samples[trusted] / context.samples[trusted].sum()
        likeness = self._pardons(rows[:, compared], shares, lengths * factors)
        sizes = len(trusted), np.count_nonzero(likeness)
        shares = (sizes[0] * shares + sizes[1] * ratio(likeness, likeness.sum())) / sum(sizes)
        return combine(shares, rows), shares * factors, {"score": scores}

    def _reverse_outliers(self, rows: np.ndarray) -> None:
        for columns in column_blocks(rows):
            block = rows[:, columns]
            ordered = sort_columns(block)
            low, high = _quantile(ordered, 0.25), _quantile(ordered, 0.75)
            margin = np.float32(self.fence) * (high - low)
            is_outside = (block < low - margin) | (block > high + margin)
            block *= 1 - 2 * is_outside.astype(np.float32)

    def _pardons(self, rows: np.ndarray, shares: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Each pardoned row's cosine with the trusted mean, and 0 for the others."""
        mean = combine(shares, rows)
        likeness = ratio(products_with(rows, mean), lengths * norms(mean[None])).clip(min=0)
        likeness[shares > 0] = 0
        likeness[np.argsort(-likeness, kind="stable")[round(self.pardoned * len(rows)) :]] = 0
        return likeness


def _quantile(ordered: np.ndarray, share: float) -> np.ndarray:
    below, past = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[int(below) + 1]
    return np.asarray(low + np.float32(past) * (high - low))


def outlier_factors(points: np.ndarray, neighbours: int) -> np.ndarray:
    """Each point's chaining distance, over the mean of its neighbours' (Tang et al., 2002).

    Neighbours join the chain in order of their distance from the point, as in the PyOD library.
    """
    distances = cdist(points, points)
    paths = np.argsort(distances, axis=1, kind="stable")[:, : neighbours + 1]
    falling = np.arange(neighbours, 0, -1)
    chaining = np.zeros(len(points))
    for index, path in enumerate(paths):
        links = [distances[path[place], path[:place]].min() for place in range(1, len(path))]
        chaining[index] = np.average(links, weights=falling)
    return ratio(chaining, chaining[paths[:, 1:]].mean(axis=1))
