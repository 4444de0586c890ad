"""What attackers send in place of the update that they trained."""

from __future__ import annotations

from abc import abstractmethod
from statistics import NormalDist
from typing import ClassVar, Optional

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.base import AttackContext, Sending
from fedcaffe.methods.matrix import norms, ratio


class Scaling(Sending):
    """Sends a multiple of the update. A defence that reads gradients sees the same multiple."""

    @abstractmethod
    def factors(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        """One factor for each row of `own`."""

    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return own * self.factors(own, honest, context).astype(np.float32)[:, None]


class Plain(Sending):
    """The update as it was trained."""

    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return own


class Scale(Scaling):
    """Model replacement: a multiple of the update.

    sent = factor (L - G), which replaces the model if factor server_rate / cohort = 1.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    factor: float = 100
    """The multiple."""

    def factors(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return np.full(len(own), self.factor)


class Bounded(Scaling):
    """The largest multiple of the update that a norm bound lets through.

    sent = (L - G) bound / |L - G|.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    bound: Optional[float] = Field(default=None, gt=0)
    """By default the server's own (`clip`, the defence's `bound`), else the median honest norm."""

    def factors(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        compared = np.s_[:, : None if context.defence.statistics else context.layout.parameters]
        known = [bound for bound in (context.clip, getattr(context.defence, "bound", 0)) if bound]
        bound = self.bound or min(known, default=None)
        if bound is None:
            bound = float(np.median(norms(_observed(own, honest)[compared])))
        return ratio(bound, norms(own[compared]))


def _observed(own: np.ndarray, honest: np.ndarray) -> np.ndarray:
    """Attackers alone in a cohort have only their own updates to go by."""
    return honest if len(honest) else own


class Untargeted(Sending):
    """Harms accuracy, with no trigger. BatchNorm statistics are sent as trained."""

    poisons: ClassVar[bool] = False

    @abstractmethod
    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        """The parameters to send: a row for each attacker, or one for all."""

    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        sent, part = own.copy(), np.s_[:, : context.layout.parameters]
        sent[part] = self.forge(own[part], _observed(own, honest)[part], context.cohort)
        return sent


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

    sent = mean - z std, for each parameter. With m attackers among n, and s = floor(n/2 + 1) - m,
    z is by default the normal quantile of (n - s) / n.
    Baruch, Baruch and Goldberg, A Little Is Enough, 2019.
    """

    z: Optional[float] = None
    """The shift, in standard deviations."""

    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        supporters = max(cohort // 2 + 1 - len(own), 1)
        z = NormalDist().inv_cdf(max(1 - supporters / cohort, 0.5)) if self.z is None else self.z
        return honest.mean(axis=0) - z * honest.std(axis=0, ddof=min(1, len(honest) - 1))


class IPM(Untargeted):
    """Inner product manipulation: the honest mean, reversed.

    sent = -epsilon mean(honest updates).
    Xie, Koyejo and Gupta, Fall of Empires, 2019.
    """

    epsilon: float = Field(default=0.5, gt=0)
    """The multiple. Above honest / attackers, it reverses the mean."""

    def forge(self, own: np.ndarray, honest: np.ndarray, cohort: int) -> np.ndarray:
        return -self.epsilon * honest.mean(axis=0)


SENDINGS: dict[str, type[Sending]] = {
    "plain": Plain,
    "scale": Scale,
    "bounded": Bounded,
    "sign_flip": SignFlip,
    "alie": ALIE,
    "ipm": IPM,
}
