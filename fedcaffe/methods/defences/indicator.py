"""BackdoorIndicator: the server plants a task of its own, which only backdoor training keeps."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, List, Optional

import numpy as np
from pydantic import Field, PositiveInt

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, equal_weights
from fedcaffe.methods.matrix import combine, ratio
from fedcaffe.methods.training import Arrays, Prepared, Training, paced, safe_norm
from fedcaffe.nets.logits import predictions
from layers.data import datasets
from layers.data.batches import Examples
from layers.data.datasets.arrays import as_served
from layers.draws import keyed_random
from layers.loading.settings import InputError

_RATE_FALL = 0.8


class _Anchored(Training):
    on_device: ClassVar[bool] = True
    weight: float

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        gradient += update / safe_norm(update) * self.weight


class Indicator(Defence):
    """Drops models that still know foreign images, which the server planted and honest ones forget.

    Before each broadcast, G is trained on those images with fixed random labels, under the loss
    cross-entropy + weight |w - G|. It is sent with its old BatchNorm statistics. Each model that
    comes back is tested on the images with the new ones, and dropped if its accuracy on any one
    label reaches the threshold. The rest are averaged.
    Li and Dai, BackdoorIndicator: Leveraging OOD Data for Proactive Backdoor Detection in Federated
    Learning, 2024.
    """

    reads_on_device: ClassVar[bool] = False
    foreign_data: Optional[str] = None
    """A `.npz` whose training images are from another task. By default uniform noise."""
    images: int = Field(default=800, gt=0, le=1_000_000)
    """How many are planted."""
    epochs: int = Field(default=200, gt=0)
    """Of planting, in each round."""
    rate: float = Field(default=0.005, gt=0)
    """Its learning rate."""
    rate_falls: List[PositiveInt] = [10, 20, 30, 160]
    """The epochs after which that falls by a fifth."""
    weight: float = Field(default=0.2, ge=0)
    """Of the distance from the global model."""
    threshold: float = Field(default=0.95, gt=0, le=1)
    """The accuracy on one label at which a model is dropped."""

    def check_data(self, shape: tuple[int, ...], root_labels: np.ndarray) -> None:
        if self.foreign_data is not None:
            self._stored_images(self.foreign_data, shape)

    def broadcast(self, context: Context, state: MethodState) -> tuple[np.ndarray, MethodState]:
        (images, labels), trainings = self._task(context), self._trainings(context)
        update = context.network.train(
            context.weights, images, labels, self.epochs, self.rate, trainings, augment=False
        )
        if not np.isfinite(update).all():
            return context.weights, {}
        planted, count = context.weights + update, context.layout.parameters
        sent = np.concatenate([planted[:count], context.weights[count:]])
        return sent, {"statistics": planted[count:]}

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        (images, labels), count = self._task(context), context.layout.parameters
        scores = np.zeros(len(updates))
        for row, update in enumerate(updates):
            model = context.weights + update
            model[count:] = state.get("statistics", model[count:])
            hits = predictions(context.network.logits(model, images)) == labels
            scores[row] = ratio(np.bincount(labels, hits), np.bincount(labels)).max()
        weights = equal_weights(scores < self.threshold, len(updates))
        return combine(weights, updates), weights, {"score": scores}

    def _trainings(self, context: Context) -> Prepared:
        anchored: Prepared = [(_Anchored(weight=self.weight), {})]
        falls = np.searchsorted(sorted(self.rate_falls), np.arange(self.epochs), side="right")
        if not falls.any():
            return anchored
        factors = np.repeat(_RATE_FALL**falls, context.epoch_steps(self.images))
        return [*anchored, paced(factors, context.layout.parameters)]

    def _task(self, context: Context) -> Examples:
        labels = keyed_random(0, "indicator labels").permutation(self.images)
        network = context.network
        if self.foreign_data is None:
            images = network.random_inputs(keyed_random(0, "indicator images"), self.images)
        else:
            images = self._stored_images(self.foreign_data, network.image_shape)
        return Examples(images, labels % network.classes)

    def _stored_images(self, file: str, shape: tuple[int, ...]) -> np.ndarray:
        if not Path(file).is_file():
            raise InputError(f"defence.foreign_data: {file} is no .npz file")
        stored, _ = datasets.load("auto", file).split("train")
        if stored.shape[1:] != shape or len(stored) < self.images:
            raise InputError(
                f"defence.foreign_data: {file} has {len(stored)} images of shape "
                f"{stored.shape[1:]}, and {self.name} needs {self.images} of shape {shape}"
            )
        order = keyed_random(0, "indicator images").permutation(len(stored))
        return as_served(stored[np.sort(order[: self.images])])
