"""Multi-metrics: three distances at once, so that an attack cannot hide from all."""

from __future__ import annotations

from itertools import combinations
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, model_products
from fedcaffe.methods.matrix import combine, cosines, ratio


class MultiMetrics(Defence):
    """Averages the few models that lie nearest the others by angle, Manhattan distance and length.

    x_i = sum_j ((1 - cos(L_i, L_j))^2, |L_i - L_j|_1, abs(|L_i| - |L_j|)); score_i = x_i' C^-1 x_i,
    where C is the covariance of the x. The lowest are averaged by sample count.
    Huang, Li, Chen, Shi and Gao, Multi-metrics Adaptively Identifies Backdoors in Federated
    Learning, 2023.
    """

    reads_on_device: ClassVar[bool] = False
    share: float = Field(default=0.3, gt=0, le=1)
    """Of the cohort that is kept, rounded down."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 4, "C is singular with fewer")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        products = model_products(updates, context)
        lengths = np.sqrt(np.maximum(np.diag(products), 0))
        distances = [
            (1 - cosines(products)) ** 2,
            _manhattan(updates[:, context.compared]),
            np.abs(lengths[:, None] - lengths),
        ]
        features = np.sum(distances, axis=2)
        # Their scales differ by many orders. Dividing changes no score, and keeps C invertible.
        features = ratio(features, features.std(axis=1, keepdims=True))
        scores = (features * (np.linalg.pinv(np.cov(features), 1e-12) @ features)).sum(axis=0)
        kept = np.argsort(scores, kind="stable")[: max(int(self.share * len(updates)), 1)]
        weights = np.zeros(len(updates))
        weights[kept] = context.samples[kept] / context.samples[kept].sum()
        return combine(weights, updates), weights, {"score": scores}


def _manhattan(rows: np.ndarray) -> np.ndarray:
    distances = np.zeros((len(rows), len(rows)))
    for first, second in combinations(range(len(rows)), 2):
        distances[first, second] = np.abs(rows[first] - rows[second]).sum(dtype=np.float64)
    return distances + distances.T
