"""Cerberus: a tuned trigger, and poisoned models that look clean and unlike each other."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.base import POISONING, AttackContext, Preview, Strike
from fedcaffe.methods.attacks.learned_stamps import LearnedStamp, shuffled, slopes, whole
from fedcaffe.methods.matrix import clip_factors, ratio
from fedcaffe.methods.state import MethodState
from fedcaffe.methods.training import Arrays, Training, safe_norm
from layers.loading.settings import InputError
from layers.poisoning.triggers import Stamp


class Cerberus(LearnedStamp):
    """Tunes the values of the poison layer's trigger, and disguises the update.

    In one pass over the strikers' data, t <- t - step d/dt CE(G), towards the target, and t stays
    within `radius` of the poison layer's own.
    Lyu et al., Poisoning with Cerberus: Stealthy and Colluded Backdoor Attack against Federated
    Learning, 2023.
    """

    defaults = {
        **POISONING,
        "attack.epochs": 1,
        "attack.rate": None,
        "attack.rate_drops": False,
        "attack.training": "disguise",
        "layers.poison.per_batch": 5,
    }

    step: float = Field(default=0.1, gt=0)
    """The trigger's learning rate."""
    radius: float = Field(default=10, gt=0)
    """How far the trigger may move, as a Euclidean distance."""
    rate_factor: float = Field(default=0.5, gt=0)
    """Multiplies the strikers' learning rate."""

    def check(self, preview: Preview) -> None:
        super().check(preview)
        first = whole(preview.trigger, preview.shape)
        values = first.pattern[first.opacity > 0]
        if values.min() < self.bounds[0] or values.max() > self.bounds[1]:
            raise InputError(
                f"{self.name}: the trigger's values go from {values.min():g} to {values.max():g}; "
                "set attack.method.bounds around them"
            )

    def plan(self, context: AttackContext, state: MethodState) -> tuple[Strike, MethodState]:
        network, (images, _) = context.network, context.own_data()
        assert context.target is not None
        first = whole(context.trigger, images.shape[1:])
        stamp = self.trigger(state) or first
        for batch in shuffled(images, self.batch_size, context):
            (gradient,) = slopes(network, [context.weights], stamp, batch, context.target)
            moved = stamp.pattern - self.step * gradient - first.pattern
            moved *= clip_factors(np.array(np.linalg.norm(moved)), self.radius)
            stamp = Stamp(first.opacity, (first.pattern + moved).clip(*self.bounds))
        return Strike(rate_factor=self.rate_factor), stamp._asdict()


class Disguise(Training):
    """Holds a striker near its own clean model, and apart from the strikers before it.

    loss = the net's + alpha |L - H| + beta sum_j cos(L, L_j). H has one clean epoch, and the
    cosine is a mean over the parameter tensors.
    Lyu et al., Poisoning with Cerberus: Stealthy and Colluded Backdoor Attack against Federated
    Learning, 2023.
    """

    in_turn: ClassVar[bool] = True
    alpha: float = Field(default=1e-4, ge=0)
    """The weight of the distance."""
    beta: float = Field(default=1e-4, ge=0)
    """The weight of the cosines."""

    def prepare(self, context: AttackContext) -> dict[str, np.ndarray]:
        network, examples = context.network, context.own_data()
        count = context.layout.parameters
        model = context.weights[:count]
        entries = context.layout.entries.values()
        starts = np.array([entry.span.start for entry in entries if entry.role == "parameter"])
        others = [_unit_tensors(model + update[:count], starts) for update in context.earlier]
        return {
            "clean": network.train(context.weights, *examples, epochs=1)[:count],
            "model": model,
            "starts": starts,
            "others": sum(others, np.zeros_like(model)),
        }

    def adjust(self, gradient: np.ndarray, update: np.ndarray, arrays: Arrays) -> None:
        gap = update - arrays["clean"]
        gradient += self.alpha * gap / safe_norm(gap)
        model, starts, others = arrays["model"] + update, arrays["starts"], arrays["others"]
        lengths = np.sqrt(_tensor_sums(model * model, starts))
        units = ratio(model, lengths)
        across = others - units * _tensor_sums(units * others, starts)
        gradient += self.beta / len(starts) * ratio(across, lengths)


def _tensor_sums(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each value, the sum over its tensor."""
    return np.repeat(np.add.reduceat(values, starts), np.diff(starts, append=len(values)))


def _unit_tensors(model: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return ratio(model, np.sqrt(_tensor_sums(model * model, starts)))
