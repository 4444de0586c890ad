"""Repairs: what the server does to the last model, with its root set, before it keeps it."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Optional

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fedcaffe.methods.network import Network
from fedcaffe.methods.state import as_model, own_copy
from fedcaffe.methods.training import Arrays, Training, paced, safe_norm
from fedcaffe.nets.logits import predictions
from fedcaffe.nets.weights import Layout
from layers.data.batches import Examples
from layers.loading.plugins import Choice, calling
from layers.loading.settings import InputError


@dataclass(frozen=True)
class RepairContext:
    """The server's view when the run ends."""

    layout: Layout
    weights: np.ndarray
    """The last model."""
    network: Network
    root_set: Callable[[], Examples]
    """The server's own images and labels."""
    random: np.random.RandomState
    base_lr: float
    epoch_steps: Callable[[int], int]
    """How many steps an epoch over so many images takes."""


class Repair(Choice):
    """Turns the last model into the one that is kept. Both are scored."""

    needs_root_set: ClassVar[bool] = True

    def check_net(self, layout: Layout, classes: int) -> None:
        """Raise InputError, before the run starts, if it cannot work on this net."""

    @abstractmethod
    def repair(self, context: RepairContext) -> np.ndarray:
        """The weights to keep."""


class _Clipped(Training):
    on_device: ClassVar[bool] = True
    bound: float

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        gradient *= (self.bound / safe_norm(gradient)).clip(max=1)


class FineTune(Repair):
    """Trains on the root set, with clipped gradients and a rate that rises and falls.

    In each cycle the rate goes in a straight line from 0 to its peak, and back. The idea is that of
    Fenaux et al., Hammer and Anvil, 2025. The schedule and the defaults are ours.
    """

    steps: PositiveInt = 400
    """The least number of steps. It trains whole epochs."""
    rate: Optional[PositiveFloat] = None
    """The peak of the learning rate. By default the solver's `base_lr`."""
    cycles: PositiveInt = 4
    """How often the rate rises and falls."""
    clip: PositiveFloat = 2
    """The greatest norm of a gradient."""

    def repair(self, context: RepairContext) -> np.ndarray:
        images, labels = context.root_set()
        per_epoch = context.epoch_steps(len(labels))
        epochs = math.ceil(self.steps / per_epoch)
        passed = (np.arange(epochs * per_epoch) + 0.5) / (epochs * per_epoch)
        factors = 1 - np.abs(2 * (passed * self.cycles % 1) - 1)
        training = [(_Clipped(bound=self.clip), {}), paced(factors, context.layout.parameters)]
        rate = self.rate or context.base_lr
        update = context.network.train(context.weights, images, labels, epochs, rate, training)
        return np.asarray(context.weights + update)


class Prune(Repair):
    """Cuts off the features that clean images use least.

    Features are the inputs of the last layer. In order of their mean size on the root set, their
    weights there become 0, for as long as the root set loses no more than `accuracy_loss`.
    Liu, Dolan-Gavitt and Garg, Fine-Pruning: Defending Against Backdooring Attacks on Deep Neural
    Networks, 2018. It is their pruning defence, on the last hidden layer, whatever its type.
    """

    accuracy_loss: float = Field(default=0.04, ge=0, le=1)
    """The accuracy on the root set that pruning may cost."""
    share: Optional[float] = Field(default=None, gt=0, lt=1)
    """Prune this share of the features, whatever it costs."""

    def check_net(self, layout: Layout, classes: int) -> None:
        matrix = layout.output_layer()[0]
        if classes not in matrix.shape[:2] or math.prod(matrix.shape[2:]) > 1:
            raise InputError(
                f"{self.name} needs a last layer that is trained and gives the {classes} classes "
                f"from a row of features, and '{matrix.layer}' has shape {matrix.shape}"
            )

    def repair(self, context: RepairContext) -> np.ndarray:
        (images, labels), network, weights = context.root_set(), context.network, context.weights
        features = network.forward(weights, images, ["features"])["features"]
        features = features.reshape(len(labels), -1)
        by_class = _by_class(weights, context)
        if by_class.shape[1] != features.shape[1]:
            raise InputError(f"{self.name}: the last trained layer is not the one on the features")
        order = np.argsort(np.abs(features).mean(axis=0), kind="stable")
        if self.share is not None:
            return _without(order[: int(self.share * len(order))], context)
        logits = network.logits(weights, images)
        least = _correct(logits, labels) - self.accuracy_loss * len(labels)
        count = _affordable(logits, labels, least, features[:, order], by_class[:, order])
        # A last layer that shares its weights with an embedding changes the features too.
        for pruned in (_without(order[:fewer], context) for fewer in range(count, 0, -1)):
            if _correct(network.logits(pruned, images), labels) >= least:
                return pruned
        return weights


def _correct(logits: np.ndarray, labels: np.ndarray) -> int:
    return int((predictions(logits) == labels).sum())


def _affordable(
    logits: np.ndarray, labels: np.ndarray, least: float, features: np.ndarray, by_class: np.ndarray
) -> int:
    """How many of the first features can go while `least` labels are right. One always stays."""
    for count in range(features.shape[1] - 1):
        logits = logits - np.outer(features[:, count], by_class[:, count])
        if _correct(logits, labels) < least:
            return count
    return int(features.shape[1] - 1)


def _without(features: np.ndarray, context: RepairContext) -> np.ndarray:
    weights = context.weights.copy()
    _by_class(weights, context)[:, features] = 0
    return weights


def _by_class(weights: np.ndarray, context: RepairContext) -> np.ndarray:
    """A view of the last layer's matrix, with a row for each class."""
    entry = context.layout.output_layer()[0]
    matrix: np.ndarray = entry.of(weights).reshape(entry.shape[:2])
    return matrix if len(matrix) == context.network.classes else matrix.T


REPAIRS: dict[str, type[Repair]] = {"fine_tune": FineTune, "prune": Prune}


def repaired(repair: Repair, context: RepairContext) -> np.ndarray:
    """Call a repair, which may be a user's. A model that has diverged is past repair."""
    if not np.isfinite(context.weights).all():
        return context.weights
    with calling(repair, "repair") as call:
        return as_model(repair.repair(own_copy(context)), context.weights, call)
