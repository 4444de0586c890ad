"""What attackers send in place of the update that they trained."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar, Optional

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.adaptive import Adaptive
from fedcaffe.methods.attacks.base import AttackContext, Sending, Threat
from fedcaffe.methods.attacks.critical_layers import CriticalLayers
from fedcaffe.methods.attacks.optimal import OptimalALIE, OptimalIPM
from fedcaffe.methods.attacks.tailored import FangKrum, FangTrim, MinMax, MinSum
from fedcaffe.methods.attacks.untargeted import ALIE, IPM, Gaussian, Mimic, SignFlip, observed
from fedcaffe.methods.attacks.untargeted import Untargeted as Untargeted
from fedcaffe.methods.defences.whole_model import CRFL
from fedcaffe.methods.matrix import norms, ratio


class Scaling(Sending):
    """Sends a multiple of the update. A defence that reads gradients sees the same multiple."""

    reads_on_device: ClassVar[bool] = True

    @abstractmethod
    def factors(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        """One factor for each row of `own`."""

    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return own * self.factors(own, honest, context).astype(np.float32)[:, None]


class Plain(Sending):
    """The update as it was trained."""

    reads_on_device: ClassVar[bool] = True

    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return own


class Honest(Plain):
    """A clean update. Attack success is then the trigger's floor: what it does without poison."""

    poisons: ClassVar[bool] = False


class Scale(Scaling):
    """Model replacement: a multiple of the update.

    sent = factor (L - G), which replaces the model if factor server_rate / cohort = 1.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    factor: float = 100
    """The multiple."""

    def factors(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return np.full(len(own), self.factor)


class Replace(Scaling):
    """Model replacement, at whatever multiple the server's settings call for.

    sent = (L - G) cohort / (server_rate strikers), so that G becomes the strikers' mean model.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    def factors(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return np.full(len(own), context.cohort / context.server_rate / len(own))


class Bounded(Scaling):
    """The largest multiple of the update that a norm bound lets through.

    sent = (L - G) bound / |L - G|.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    threat: ClassVar[Threat] = "updates"
    bound: Optional[float] = Field(default=None, gt=0)
    """By default the server's on updates (`clip`, `defence.bound`), else the median honest norm."""

    def factors(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        compared = np.s_[:, context.defence.compared_columns(context.layout)]
        # CRFL's bound is on the model.
        defences = [d for d in (*context.stages, context.defence) if not isinstance(d, CRFL)]
        bounds = [getattr(defence, "bound", 0) for defence in defences]
        known = [bound for bound in (context.clip, *bounds) if bound]
        bound = self.bound or min(known, default=None)
        if bound is None:
            bound = float(np.median(norms(observed(own, honest)[compared])))
        return ratio(bound, norms(own[compared]))


SENDINGS: dict[str, type[Sending]] = {
    "plain": Plain,
    "honest": Honest,
    "scale": Scale,
    "replace": Replace,
    "bounded": Bounded,
    "adaptive": Adaptive,
    "critical_layers": CriticalLayers,
    "sign_flip": SignFlip,
    "alie": ALIE,
    "ipm": IPM,
    "gaussian": Gaussian,
    "mimic": Mimic,
    "min_max": MinMax,
    "min_sum": MinSum,
    "fang_krum": FangKrum,
    "fang_trim": FangTrim,
    "optimal_alie": OptimalALIE,
    "optimal_ipm": OptimalIPM,
}
