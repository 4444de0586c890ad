"""Backdoors with no mark: natural images, which only attackers hold, get the target label."""

from __future__ import annotations

from typing import List, Optional

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from fedcaffe.methods.attacks.base import (
    POISONING,
    Adversary,
    AttackContext,
    Preview,
    Reserve,
    Strike,
)
from fedcaffe.methods.matrix import gram, norms, squared_distances
from fedcaffe.methods.state import MethodState
from layers.loading.settings import InputError

_UNMARKED = {**POISONING, "layers.poison.trigger": "label_flip", "layers.poison.per_batch": 0}
_MOST_COMPARED = 2000
_CIFAR10_SIZE, _CAR = 50_000, 1
_CARS_BY_A_STRIPED_WALL = (
    [568, 33105, 33615, 33907, 36848, 40713, 41706],
    [330, 3934, 12336, 30560, 30696],
)


class _Natural(Adversary):
    needs_pixels = True
    reserve_options = ("source", "rare", "train", "test")

    source: Optional[NonNegativeInt] = None
    """The class that the images are from. By default the next after the target."""
    share: float
    noise: float

    def plan(self, context: AttackContext, state: MethodState) -> tuple[Strike, MethodState]:
        assert context.extra
        own = len(context.own_data().labels) / len(context.strikers)
        count = max(round(own * self.share / (1 - self.share)), 1)
        rows = np.resize(context.random.permutation(len(context.extra.labels)), count)
        images = context.extra.images[rows]
        noisy = images + context.random.normal(0, self.noise, images.shape)
        return Strike(extra=(noisy, context.extra.labels[rows])), state

    def _source_class(self, preview: Preview, least: int) -> np.ndarray:
        """The indices of its images."""
        classes = np.unique(preview.labels)
        following = classes[np.searchsorted(classes, preview.target, "right") % len(classes)]
        source = following if self.source is None else self.source
        if source == preview.target:
            raise InputError(f"{self.name}: its source class, {source}, is the target")
        indices = np.flatnonzero(preview.labels == source)
        if len(indices) < least:
            raise InputError(
                f"{self.name} needs {least} images of class {source}, and there are {len(indices)}"
            )
        return indices


def _flat(preview: Preview, indices: np.ndarray) -> np.ndarray:
    return preview.images(indices).reshape(len(indices), -1)


def _reserve(preview: Preview, train: np.ndarray, test: np.ndarray) -> Reserve:
    return Reserve(np.concatenate([train, test]), preview.images(train), preview.images(test))


class EdgeCase(_Natural):
    """Rare images, which no honest participant holds, get the target label.

    The authors bring them from another set, as `attack.extra_data` does. Without that, they are the
    images of one class that lie furthest from its mean: half to train on, and half to test.
    Wang et al., Attack of the Tails: Yes, You Really Can Backdoor Federated Learning, 2020.
    """

    defaults = {**_UNMARKED, "attack.training": "projection"}

    rare: float = Field(default=0.05, gt=0, lt=1)
    """The share of the class that is taken."""
    share: float = Field(default=0.2, gt=0, lt=1)
    """Their share of what a striker of mean size trains on."""
    noise: float = Field(default=0, ge=0)
    """Standard deviation of the noise added to them in training."""

    def reserve(self, preview: Preview) -> Reserve:
        indices = self._source_class(preview, least=2)
        images = _flat(preview, indices)
        furthest = indices[np.argsort(-norms(images, images.mean(axis=0)), kind="stable")]
        rare = furthest[: max(round(self.rare * len(indices)), 2)]
        return _reserve(preview, rare[::2], rare[1::2])


class Semantic(_Natural):
    """Images that share a natural feature get the target label.

    On CIFAR-10 they are by default the authors' cars by a striped wall, 7 to train on and 5 to
    test. On other data they are the 12 images of one class that are most like each other, for how
    far they lie from its mean.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    defaults = _UNMARKED

    train: List[NonNegativeInt] = []
    """Your own choice, as indices into the training split."""
    test: List[NonNegativeInt] = []
    """Others with the same feature, from the same split, on which the attack is scored."""
    share: float = Field(default=7 / 64, gt=0, lt=1)
    """Their share of what a striker of mean size trains on."""
    noise: float = Field(default=0.01, ge=0)
    """Standard deviation of the noise added to them in training."""

    @model_validator(mode="after")
    def _check_lists(self) -> Semantic:
        if bool(self.train) != bool(self.test) or (self.train and self.source is not None):
            raise ValueError("give both train and test, or source, or none of them")
        return self

    def reserve(self, preview: Preview) -> Reserve:
        labels, (cars, other_cars) = preview.labels, _CARS_BY_A_STRIPED_WALL
        if self.train:
            if (last := max(self.train + self.test)) >= len(labels):
                raise InputError(f"{self.name}: there is no image {last} of {len(labels)}")
            return _reserve(preview, np.array(self.train), np.array(self.test))
        is_cifar10 = len(labels) == _CIFAR10_SIZE and (labels[cars + other_cars] == _CAR).all()
        if is_cifar10 and self.source is None and preview.target != _CAR:
            return _reserve(preview, np.array(cars), np.array(other_cars))
        group = self._most_alike(preview, len(cars + other_cars))
        is_tested = np.isin(np.arange(len(group)), 1 + 2 * np.arange(len(other_cars)))
        return _reserve(preview, group[~is_tested], group[is_tested])

    def _most_alike(self, preview: Preview, count: int) -> np.ndarray:
        indices = self._source_class(preview, count)[:_MOST_COMPARED]
        images = _flat(preview, indices)
        products = gram(images - images.mean(axis=0))
        distances = squared_distances(products)
        reaches = np.partition(distances, count - 1, axis=1)[:, count - 1]
        centre = (np.diag(products) / np.maximum(reaches, 1e-12)).argmax()
        return np.asarray(indices[np.argsort(distances[centre], kind="stable")[:count]])
