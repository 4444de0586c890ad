"""Untargeted updates that go as far as a robust rule will let them."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.base import AttackContext, Threat
from fedcaffe.methods.attacks.untargeted import Forging, Untargeted
from fedcaffe.methods.defences.distances import krum_ranking
from fedcaffe.methods.matrix import gram, norms, products_with, squared_distances

_LEAST_SHIFT = 1e-5


class _Shifted(Untargeted):
    direction: Literal["std", "mean", "sign"] = "std"
    """p: minus each parameter's standard deviation, the honest mean itself, or its signs."""

    @abstractmethod
    def _furthest(self, products: np.ndarray, along: np.ndarray) -> float:
        """From the Gram matrix of the centred updates, and their components along p."""

    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        mean = honest.mean(axis=0)
        if self.direction == "std":
            direction = -honest.std(axis=0)  # The authors lower a gradient, which raises an update.
        else:
            direction = mean if self.direction == "mean" else np.sign(mean)
        length = norms(direction[None])[0]
        if not length:
            return mean
        centred, unit = honest - mean, direction / length
        return mean - self._furthest(gram(centred), products_with(centred, unit)) * unit


class MinMax(_Shifted):
    """The largest shift that stays as near each honest update as they are to each other.

    sent = m = mean - c p, with the largest c at which max_i |m - u_i| <= max_ij |u_i - u_j|.
    The authors search for c; here it is the root of a quadratic.
    Shejwalkar and Houmansadr, Manipulating the Byzantine, 2021.
    """

    def _furthest(self, products: np.ndarray, along: np.ndarray) -> float:
        room = squared_distances(products).max() - np.diag(products)
        return float((np.sqrt(np.maximum(along**2 + room, 0)) - along).min())


class MinSum(_Shifted):
    """The largest shift whose summed distance to the honest updates is like an honest one's.

    sent = m = mean - c p, with the largest c at which
    sum_i |m - u_i|^2 <= min_i sum_j |u_i - u_j|^2.
    Shejwalkar and Houmansadr, Manipulating the Byzantine, 2021.
    """

    bound: Literal["max", "min"] = "min"
    """Which honest update's sum is the bound. The authors' code takes the least."""

    def _furthest(self, products: np.ndarray, along: np.ndarray) -> float:
        # Centred updates sum to zero, so the bound comes down to |m - mean| <= |u_i - mean|.
        squares = np.diag(products)
        return math.sqrt(squares.max() if self.bound == "max" else squares.min())


class FangKrum(Forging):
    """The largest step against the honest signs that Krum will choose.

    sent = -c sign(mean). With h honest updates of d parameters and f attackers, c starts at
    (S / (h - f - 1) + max_i |u_i - mean|) / sqrt(d), where S is the least sum of an update's
    distances to its h - f - 2 nearest. It halves until Krum picks an attacker, or c < 1e-5.
    Fang, Cao, Jia and Gong, Local Model Poisoning Attacks to Byzantine-Robust Federated
    Learning, 2020.
    """

    threat: ClassVar[Threat] = "updates"

    def forged(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        attackers, mean = len(own), honest.mean(axis=0)
        told = [getattr(d, "assumed_attackers", None) for d in (*context.stages, context.defence)]
        assumed = next((count for count in told if count is not None), attackers)
        against = -np.sign(mean)
        products = gram(np.vstack([honest, against]))
        rows = [*range(len(honest)), *[len(honest)] * attackers]
        products = products[np.ix_(rows, rows)]
        is_honest = np.arange(len(rows)) < len(honest)
        distances = np.sqrt(squared_distances(products[: len(honest), : len(honest)]))
        nearest = np.sort(distances, axis=1)[:, 1 : 1 + max(len(honest) - attackers - 2, 1)]
        shift = nearest.sum(axis=1).min() / max(len(honest) - attackers - 1, 1)
        shift = (shift + norms(honest, mean).max()) / math.sqrt(len(mean))
        while shift >= _LEAST_SHIFT:
            scales = np.where(is_honest, 1, shift)
            ranking, _ = krum_ranking(
                squared_distances(products * np.outer(scales, scales)), assumed
            )
            if not is_honest[ranking[0]]:
                break
            shift /= 2
        return np.asarray(shift * against)


class FangTrim(Forging):
    """Values just outside the honest range, on the side that pulls a median or trimmed mean back.

    For each parameter, e is the least honest value if their mean is positive, else the greatest.
    sent ~ uniform between e and whichever of b e and e / b lies further against the mean.
    Fang, Cao, Jia and Gong, Local Model Poisoning Attacks to Byzantine-Robust Federated
    Learning, 2020.
    """

    factor: float = Field(default=2, gt=1)
    """How far outside, b."""

    def forged(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        rises = honest.mean(axis=0) > 0
        edge = np.where(rises, honest.min(axis=0), honest.max(axis=0))
        outer = np.where((edge > 0) == rises, edge / self.factor, edge * self.factor)
        return np.asarray(edge + context.random.random_sample(own.shape) * (outer - edge))
