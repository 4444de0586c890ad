"""Defences built on distances between updates, all taken from one Gram matrix."""

from __future__ import annotations

from typing import ClassVar, Optional

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import (
    Aggregate,
    Context,
    Defence,
    MethodState,
    Tolerating,
    equal_weights,
)
from fedcaffe.methods.defences.coordinates import sampled_columns, shares_within
from fedcaffe.methods.matrix import (
    combine,
    gram,
    on_host,
    reduce_columns,
    squared_distances,
    trimmed,
)


class RFA(Defence):
    """The geometric median, weighted by sample count.

    Weiszfeld's steps from the weighted mean: w_i ~ n_i / max(floor, |u_i - v|), v = sum(w_i u_i).
    Pillutla, Kakade and Harchaoui, Robust Aggregation for Federated Learning, 2019.
    """

    steps: int = Field(default=10, ge=0)
    """The most Weiszfeld steps."""
    floor: float = Field(default=1e-5, gt=0)
    """The least distance."""
    tolerance: float = Field(default=1e-6, ge=0)
    """Stop when the objective changes by less than this share of itself."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        products = context.measured(updates).gram

        def distances_from(weights: np.ndarray) -> np.ndarray:
            pulls = products @ weights
            return np.sqrt(np.maximum(np.diag(products) - 2 * pulls + weights @ pulls, 0))

        weights = shares = context.samples / context.samples.sum()
        distances = distances_from(weights)
        for _ in range(self.steps):
            before = shares @ distances
            weights = shares / np.maximum(distances, self.floor)
            weights /= weights.sum()
            distances = distances_from(weights)
            if abs(before - shares @ distances) <= self.tolerance * (shares @ distances):
                break
        return combine(weights, updates), weights, state


def krum_ranking(distances: np.ndarray, attackers: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows from best to worst, and their scores."""
    nearest = np.sort(distances, axis=1)[:, 1:]
    scores = nearest[:, : max(len(distances) - attackers - 2, 1)].sum(axis=1)
    return np.argsort(scores, kind="stable"), scores


class Krum(Tolerating):
    """The one update that is closest to its neighbours.

    score_i = the sum of |u_i - u_j|^2 over the n - f - 2 nearest j; the lowest score is the step.
    Blanchard, El Mhamdi, Guerraoui and Stainer, Machine Learning with Adversaries, 2017.
    """

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 2 * self.tolerated + 3, "n >= 2f + 3")

    def rows_passed_on(self, cohort: int) -> int:
        return 1

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        fitted = self.fitted_to(updates, context)
        distances = squared_distances(context.measured(updates).gram)
        ranking, scores = krum_ranking(distances, fitted.tolerated)
        weights = equal_weights(ranking[: fitted.rows_passed_on(len(updates))], len(updates))
        return combine(weights, updates), weights, {"score": scores}


class MultiKrum(Krum):
    """The mean of the updates with the best Krum scores.

    step = the mean of the m updates with the lowest scores, as in Krum.
    Blanchard, El Mhamdi, Guerraoui and Stainer, Machine Learning with Adversaries, 2017.
    """

    keep: Optional[int] = Field(default=None, gt=0)
    """How many updates to average, m. By default n - f."""

    def check(self, cohort: int) -> None:
        super().check(cohort)
        self.require_cohort(cohort, self.rows_passed_on(cohort), "n >= keep")

    def rows_passed_on(self, cohort: int) -> int:
        return self.keep or cohort - self.tolerated


class Bulyan(Tolerating):
    """Repeated Krum, then a trimmed mean around each parameter's median.

    Krum picks n - 2f updates, one at a time from those left. step_j = the mean of the n - 4f of
    their values that are nearest their median.
    El Mhamdi, Guerraoui and Rouault, The Hidden Vulnerability of Distributed Learning in
    Byzantium, 2018.
    """

    reads_on_device: ClassVar[bool] = False

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 4 * self.tolerated + 3, "n >= 4f + 3")

    def rows_passed_on(self, cohort: int) -> int:
        return cohort - 2 * self.tolerated

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        attackers = self.fitted_to(updates, context).tolerated
        distances = squared_distances(context.measured(updates).gram)
        # The last picks tie, as two nearest neighbours do. The first ranking breaks ties, so that
        # the order of participants does not.
        left = list(krum_ranking(distances, attackers)[0])
        chosen = []
        while len(left) > 2 * attackers:
            ranking, _ = krum_ranking(distances[np.ix_(left, left)], attackers)
            chosen.append(left.pop(ranking[0]))
        step = reduce_columns(
            updates, lambda block: _near_median(block[chosen], attackers).mean(axis=0)
        )
        sample = sampled_columns(updates, context)[chosen]
        weights = np.zeros(len(updates))
        weights[chosen] = shares_within(sample, _near_median(sample, attackers))
        return step, weights, state


def _near_median(block: np.ndarray, attackers: int) -> np.ndarray:
    ordered = trimmed(block, 0)
    count, dropped = len(block), 2 * attackers
    median = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    # The nearest values are a run in sorted order: slide it up while that brings it nearer.
    starts = (median - ordered[:dropped] > ordered[count - dropped :] - median).sum(axis=0)
    return np.take_along_axis(ordered, starts + np.arange(count - dropped)[:, None], axis=0)


class DnC(Tolerating):
    """Divide and conquer: drops the outliers along the main direction of spread.

    On b random parameters, score_i = ((u_i - mean) . v)^2, where v is the top right singular vector
    of the centred updates. The c f highest scores are dropped, and the updates that every
    iteration keeps are averaged.
    Shejwalkar and Houmansadr, Manipulating the Byzantine, 2021.
    """

    dimensions: int = Field(default=10_000, gt=0)
    """How many parameters an iteration looks at, b."""
    iterations: int = Field(default=1, gt=0)
    """How many samples of parameters are drawn."""
    filter_fraction: float = Field(default=1, ge=0)
    """Updates dropped in an iteration for each assumed attacker, c."""

    def _dropped(self) -> int:
        return int(self.filter_fraction * self.tolerated)

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, self._dropped() + 1, "n > c f")

    def rows_passed_on(self, cohort: int) -> int:
        return cohort - self._dropped()

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        passed = self.fitted_to(updates, context).rows_passed_on(len(updates))
        compared = updates[:, context.compared]
        kept = np.ones(len(updates), bool)
        for _ in range(self.iterations):
            columns = np.sort(context.random.permutation(compared.shape[1])[: self.dimensions])
            sample = on_host(compared[:, columns]).astype(np.float64)
            values, vectors = np.linalg.eigh(gram(sample - sample.mean(axis=0)))
            scores = values[-1] * vectors[:, -1] ** 2
            kept[np.argsort(scores, kind="stable")[passed:]] = False
        weights = equal_weights(kept, len(updates))
        return combine(weights, updates), weights, {"score": scores}
