"""Stages that average updates with each other, before a rule sees them."""

from __future__ import annotations

import math

import numpy as np
from pydantic import PositiveInt

from fedcaffe.methods.defences.base import Context, Mixing, Tolerating
from fedcaffe.methods.matrix import squared_distances


class NNM(Mixing, Tolerating):
    """Nearest-neighbour mixing: each update becomes the mean of those nearest to it.

    u_i <- the mean of the n - f updates nearest to u_i, itself among them.
    Allouah, Farhadkhani, Guerraoui, Gupta, Pinot and Stephan, Fixing by Mixing: A Recipe for
    Optimal Byzantine ML under Heterogeneity, 2023.
    """

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 2 * self.tolerated + 1, "n > 2f")

    def mix(self, updates: np.ndarray, context: Context) -> np.ndarray:
        count = len(updates) - self.fitted_to(updates, context).tolerated
        distances = squared_distances(context.measured(updates).gram)
        np.fill_diagonal(distances, -1)  # Itself first, even among equal updates.
        nearest = np.argsort(distances, axis=1, kind="stable")[:, :count]
        mixture = np.zeros(distances.shape)
        np.put_along_axis(mixture, nearest, 1 / count, axis=1)
        return mixture


class Bucketing(Mixing):
    """Shuffles the updates into buckets, and passes on each bucket's mean.

    Karimireddy, He and Jaggi, Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing,
    2022.
    """

    size: PositiveInt = 2
    """The updates in a bucket, s. The last bucket has those that are left."""

    def rows_passed_on(self, cohort: int) -> int:
        return math.ceil(cohort / self.size)

    def mix(self, updates: np.ndarray, context: Context) -> np.ndarray:
        count = len(updates)
        members = np.zeros((self.rows_passed_on(count), count))
        members[np.arange(count) // self.size, context.random.permutation(count)] = 1
        return np.asarray(members / members.sum(axis=1, keepdims=True))
