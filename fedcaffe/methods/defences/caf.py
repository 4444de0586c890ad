"""CAF: lowers the weight of updates along the direction in which they differ most."""

from __future__ import annotations

import itertools

import numpy as np
from pydantic import PositiveInt

from fedcaffe.methods.defences.base import Aggregate, Context, MethodState, Tolerating
from fedcaffe.methods.matrix import combine, cosines

_PATIENCE = 1000
"""After so many passes, an update that has no weight left no longer sets the pace."""


class CAF(Tolerating):
    """The covariance-bound agnostic filter: the weighted mean at which the spread is least.

    While the weights c, from 1 each, sum to over n - 2f: t_i = ((u_i - mean) . v)^2 along the top
    direction v of their covariance, and c_i <- c_i (1 - t_i / max(t)). The step is the mean of the
    pass with the least variance along v.
    Allouah, Guerraoui and Stephan, Towards Trustworthy Federated Learning with Untrusted
    Participants, 2025.
    """

    iterations: PositiveInt = 1
    """Power iterations that find v, from a random start. The authors' code makes one."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 2 * self.tolerated + 1, "n > 2f")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        count, products = len(updates), context.measured(updates).gram
        least_sum = count - 2 * self.fitted_to(updates, context).tolerated
        root = square_root(products)
        kept, weights, least = np.ones(count), np.full(count, 1 / count), np.inf
        for number in itertools.count():
            if kept.sum() <= least_sum:
                break
            shares = kept / kept.sum()
            along, variance = self._top_direction(root, shares, context.random)
            if variance < least:
                weights, least = shares, variance
            # Beside a huge update, the others' weights would take for ever to fall.
            squares = along**2 if number < _PATIENCE else along**2 * (kept > 0)
            if not 0 < squares.max() < np.inf:
                break
            kept = kept * (1 - squares / squares.max())
        return combine(weights, updates), weights, state

    def _top_direction(
        self, root: np.ndarray, shares: np.ndarray, random: np.random.RandomState
    ) -> tuple[np.ndarray, float]:
        """Each centred row's component along it, and the estimate of their variance."""
        centred = root - shares @ root
        direction, variance = random.standard_normal(len(root)), 0.0
        for _ in range(self.iterations):
            direction = (shares * (centred @ direction)) @ centred
            variance = float(np.linalg.norm(direction))
            direction /= variance or 1
        return centred @ direction, variance


def square_root(products: np.ndarray) -> np.ndarray:
    """n short rows with these inner products, on which a pass costs next to nothing."""
    values, vectors = np.linalg.eigh(cosines(products))
    root = (vectors * np.sqrt(values.clip(min=0))) @ vectors.T
    return np.asarray(np.sqrt(np.diag(products))[:, None] * root)
