"""Updates that harm accuracy, with no trigger."""

from __future__ import annotations

from abc import abstractmethod
from statistics import NormalDist
from typing import ClassVar, Optional

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.base import AttackContext, Sending


def observed(own: np.ndarray, honest: np.ndarray) -> np.ndarray:
    """Attackers alone in a cohort have only their own updates to go by."""
    return honest if len(honest) else own


class Forging(Sending):
    """Harms accuracy, with no trigger. BatchNorm statistics are sent as trained."""

    poisons: ClassVar[bool] = False

    @abstractmethod
    def forged(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        """The parameters to send: a row for each attacker, or one for all."""

    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        sent, part = own.copy(), np.s_[:, : context.layout.parameters]
        sent[part] = self.forged(own[part], observed(own, honest)[part], context)
        return sent


class Untargeted(Forging):
    """One that needs to know only the cohort's size."""

    @abstractmethod
    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        """The parameters to send: a row for each attacker, or one for all."""

    def forged(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        if context.of_gradients:  # A gradient points against its update.
            return -self.forge(-own, -honest, context.cohort)
        return self.forge(own, honest, context.cohort)


class SignFlip(Untargeted):
    """The attacker's own honest update, reversed.

    sent = -factor (L - G).
    """

    factor: float = Field(default=1, gt=0)
    """The multiple."""

    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        return -self.factor * own


class ALIE(Untargeted):
    """A shift small enough to hide in the honest updates' spread.

    sent = mean + z std, for each parameter, which lowers a gradient. With m attackers among n, and
    s = floor(n/2 + 1) - m, z is by default the normal quantile of (n - s) / n.
    Baruch, Baruch and Goldberg, A Little Is Enough, 2019.
    """

    z: Optional[float] = None
    """The shift, in population standard deviations. The authors' script takes 1.5."""

    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        supporters = max(cohort // 2 + 1 - len(own), 1)
        z = NormalDist().inv_cdf(max(1 - supporters / cohort, 0.5)) if self.z is None else self.z
        return honest.mean(axis=0) + z * honest.std(axis=0)


class IPM(Untargeted):
    """Inner product manipulation: the honest mean, reversed.

    sent = -epsilon mean(honest updates).
    Xie, Koyejo and Gupta, Fall of Empires, 2019.
    """

    epsilon: float = Field(default=0.5, gt=0)
    """The multiple. Above honest / attackers, it reverses the mean."""

    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        return -self.epsilon * honest.mean(axis=0)


class Gaussian(Forging):
    """Noise in place of an update.

    sent ~ N(0, sigma^2 I), drawn for each attacker.
    Blanchard, El Mhamdi, Guerraoui and Stainer, Machine Learning with Adversaries, 2017.
    """

    sigma: float = Field(default=1, gt=0)
    """Standard deviation on each parameter."""

    def forged(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return context.random.normal(0, self.sigma, own.shape)


class Mimic(Untargeted):
    """All attackers repeat one honest update, so that its data counts for too much.

    sent = u_i for the cohort's first honest participant. It needs uneven data, and a fixed cohort:
    the harm comes from copying the same one in every round.
    Karimireddy, He and Jaggi, Byzantine-Robust Learning on Heterogeneous Datasets via
    Bucketing, 2022.
    """

    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        return np.asarray(honest[0])
