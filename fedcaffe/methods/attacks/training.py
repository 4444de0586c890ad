"""Ways to keep a poisoned update inconspicuous or lasting."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, Optional

import numpy as np
from pydantic import Field, PositiveFloat

from fedcaffe.methods.attacks.base import AttackContext
from fedcaffe.methods.attacks.cerberus import Disguise
from fedcaffe.methods.attacks.chameleon import Contrastive
from fedcaffe.methods.training import Arrays, Proximal, Training, safe_norm


class Distance(Training):
    """Adds the distance from the global model to the loss.

    loss = a cross-entropy + (1 - a) |L - G|, whose second gradient is 0 at L = G.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    on_device: ClassVar[bool] = True
    alpha: float = Field(default=0.5, ge=0, le=1)
    """The cross-entropy's share of the loss, a."""

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        gradient *= self.alpha
        gradient += update / safe_norm(update) * (1 - self.alpha)


class Projection(Training):
    """Projects the model onto a ball around the global one after each step.

    L <- G + (L - G) min(1, radius / |L - G|).
    Sun, Kairouz, Suresh and McMahan, Can You Really Backdoor Federated Learning?, 2019.
    """

    on_device: ClassVar[bool] = True
    radius: Optional[PositiveFloat] = None
    """The ball's radius, before any scaling. By default the norm of a clean update of theirs."""

    def prepare(self, context: AttackContext) -> dict[str, np.ndarray]:
        if self.radius:
            return {}
        network, examples = context.network, context.own_data()
        clean = network.train(context.weights, *examples)[: context.layout.parameters]
        return {"radius": np.array([np.linalg.norm(clean)])}

    def project(self, update: Any, arrays: Arrays) -> None:
        update *= ((self.radius or arrays["radius"]) / safe_norm(update)).clip(max=1)


class Neurotoxin(Training):
    """Leaves alone the parameters that honest training moves most.

    The gradient and the update are zero on the top share of |the gradient on the strikers' clean
    data|, or of |the last global step|.
    Zhang et al., Neurotoxin: Durable Backdoors in Federated Learning, 2022.
    """

    on_device: ClassVar[bool] = True
    share: float = Field(default=0.05, ge=0, lt=1)
    """The share of parameters that the attacker avoids."""
    ranks: Literal["last_step", "gradient"] = "gradient"
    """What is ranked. The gradient is the authors', and stands in for a last step of zero."""

    def prepare(self, context: AttackContext) -> dict[str, np.ndarray]:
        moved = np.abs(context.last_step[: context.layout.parameters])
        if self.ranks == "gradient" or not moved.any():
            network, examples = context.network, context.own_data()
            moved = np.abs(network.gradient(context.weights, *examples))
        allowed = len(moved) - int(self.share * len(moved))
        return {"mask": (moved <= np.partition(moved, allowed - 1)[allowed - 1]).astype(np.float32)}

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        gradient *= arrays["mask"]

    def project(self, update: Any, arrays: Arrays) -> None:
        update *= arrays["mask"]  # Weight decay would move them otherwise.


TRAININGS: dict[str, type[Training]] = {
    "distance": Distance,
    "projection": Projection,
    "neurotoxin": Neurotoxin,
    "proximal": Proximal,
    "contrastive": Contrastive,
    "disguise": Disguise,
}
