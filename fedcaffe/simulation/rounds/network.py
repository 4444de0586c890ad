"""The `Network` that methods are handed, on the run's engine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Inspection, RateDrops, Request
from fedcaffe.methods.network import Network, as_examples, as_images
from fedcaffe.methods.training import Hook, Prepared
from fedcaffe.nets.gradients import refuse_gradients_below
from fedcaffe.nets.spec import require
from fedcaffe.nets.subsets import Subset
from fedcaffe.simulation.prepared.setup import Simulation
from layers.poisoning.poison import PoisonSettings


class EngineNetwork(Network):
    def __init__(
        self,
        simulation: Simulation,
        engine: Engine,
        round: int,
        poison: PoisonSettings | None = None,
    ) -> None:
        """With `poison`, `forward` and `backward` have its part drawn on every image."""
        self._simulation, self._engine, self._round = simulation, engine, round
        self._side, self._poison = simulation.workload.test, poison
        self.image_shape, self.classes = self._side.image_shape, self._side.classes
        self.layer_taps, self.tokens = self._side.layer_taps, self._side.tokens

    def logits(self, weights: np.ndarray, images: np.ndarray) -> np.ndarray:
        given = images if self.tokens else np.asarray(images, np.float32)
        request = Request(as_images(given, self))
        return self._engine.logits(self._weights(weights), [request])[0][0]

    def forward(
        self, weights: np.ndarray, images: np.ndarray, taps: Sequence[str] = ("logits", "features")
    ) -> Mapping[str, np.ndarray]:
        return self._inspect(weights, images, taps)

    def backward(
        self,
        weights: np.ndarray,
        images: np.ndarray,
        logit_gradient: np.ndarray,
        taps: Sequence[str] = ("images",),
    ) -> Mapping[str, np.ndarray]:
        gradient, shape = np.asarray(logit_gradient, np.float32), (len(images), self.classes)
        fits = gradient.shape[:2] == shape and gradient.size == np.prod(shape)
        require(fits, f"logit_gradient must have shape {shape}, not {gradient.shape}")
        return self._inspect(weights, images, taps, logit_gradient=gradient)

    def input_gradient(
        self, weights: np.ndarray, images: np.ndarray, labels: np.ndarray | int
    ) -> np.ndarray:
        examples = as_examples(images, labels, self)
        return self._inspect(weights, examples.images, ["images"], labels=examples.labels)["images"]

    def patch_gradients(
        self,
        models: Sequence[np.ndarray],
        images: np.ndarray,
        labels: np.ndarray | int,
        patch: np.ndarray,
    ) -> list[np.ndarray]:
        examples = as_examples(images, labels, self)
        pixels, taps = np.asarray(patch, bool), (self._side.value_of("images"),)
        shape = self.image_shape
        require(pixels.shape == shape, f"patch must have shape {shape}, not {pixels.shape}")
        self._require_gradients(taps)
        inspection = Inspection(examples.images, taps, None, examples.labels, self._poison, pixels)
        found = self._engine.inspect_each(list(map(self._weights, models)), inspection)
        return [np.where(pixels, gradient, 0) for (gradient,) in found]

    def train(
        self,
        weights: np.ndarray,
        images: np.ndarray,
        labels: np.ndarray | int,
        epochs: int | None = None,
        rate: float | None = None,
        training: Prepared = (),
        augment: bool = True,
    ) -> np.ndarray:
        require(epochs is None or epochs > 0, f"epochs must be at least 1, not {epochs}")
        examples = as_examples(images, labels, self)
        task = self._simulation.roster.task_on(self._round, examples, epochs)
        if rate is not None:
            base_rate = self._simulation.workload.rule.base_lr
            require(rate >= 0 and base_rate, "rate must be from 0, and the solver's base_lr above")
            task = replace(task, schedule=RateDrops(base_rate, ()), rate_factor=rate / base_rate)
        weights = self._weights(weights)
        task = replace(task, hook=Hook(tuple(training)) if training else None)
        task = replace(task, training_set=task.training_set._replace(augmented=augment))
        task = task.started(weights, self._simulation.workload.layout.parameters)
        update: np.ndarray = self._engine.train(weights, [task]).updates[0]
        return update

    def gradient(
        self, weights: np.ndarray, images: np.ndarray, labels: np.ndarray | int
    ) -> np.ndarray:
        examples = as_examples(images, labels, self)
        task = self._simulation.roster.task_on(self._round, examples, epochs=1)
        task = replace(task, schedule=RateDrops(0, ()), gradients=True)
        summed: Any = self._engine.train(self._weights(weights), [task]).gradients
        return np.asarray(summed[0, : self._simulation.workload.layout.parameters] / task.steps)

    def _require_gradients(self, values: Sequence[str]) -> None:
        require(not self.tokens, "this method needs gradients at pixels, and the data is text")
        refuse_gradients_below(self._side.graph, self._side.logits, values)

    def _weights(self, given: np.ndarray) -> np.ndarray:
        weights, size = np.asarray(given, np.float32), self._simulation.workload.layout.size
        require(weights.shape == (size,), f"weights must be {size} values, not {weights.shape}")
        return weights

    def _inspect(
        self, weights: np.ndarray, images: np.ndarray, taps: Sequence[str], **backward: Any
    ) -> dict[str, np.ndarray]:
        taps = [taps] if isinstance(taps, str) else taps
        values = tuple(dict.fromkeys(map(self._side.value_of, taps)))
        if backward:
            self._require_gradients(values)
        images = as_images(images, self)
        inspection = Inspection(images, values, poison=self._poison, **backward)
        found = dict(zip(values, self._engine.inspect(self._weights(weights), inspection)))
        return {tap: found[self._side.value_of(tap)] for tap in taps}


class SharedNetwork(Network):
    """A network on the tensors that participants send. The others stay as in `weights`."""

    def __init__(self, network: Network, shared: Subset, weights: np.ndarray) -> None:
        self._network, self._shared, self._weights = network, shared, weights
        self.image_shape, self.classes = network.image_shape, network.classes
        self.layer_taps, self.tokens = network.layer_taps, network.tokens

    def logits(self, weights: np.ndarray, images: np.ndarray) -> np.ndarray:
        return self._network.logits(self._whole(weights), images)

    def forward(self, weights: np.ndarray, *given: Any, **named: Any) -> Mapping[str, np.ndarray]:
        return self._network.forward(self._whole(weights), *given, **named)

    def backward(self, weights: np.ndarray, *given: Any, **named: Any) -> Mapping[str, np.ndarray]:
        return self._network.backward(self._whole(weights), *given, **named)

    def input_gradient(self, weights: np.ndarray, *given: Any, **named: Any) -> np.ndarray:
        return self._network.input_gradient(self._whole(weights), *given, **named)

    def patch_gradients(
        self, models: Sequence[np.ndarray], *given: Any, **named: Any
    ) -> list[np.ndarray]:
        return self._network.patch_gradients(list(map(self._whole, models)), *given, **named)

    def train(self, weights: np.ndarray, *given: Any, **named: Any) -> np.ndarray:
        return self._shared.taken_from(self._network.train(self._whole(weights), *given, **named))

    def gradient(self, weights: np.ndarray, *given: Any, **named: Any) -> np.ndarray:
        gradient = self._network.gradient(self._whole(weights), *given, **named)
        return self._shared.taken_from(gradient)  # It ends with the parameters, and so does this.

    def _whole(self, given: np.ndarray) -> np.ndarray:
        weights, size = np.asarray(given, np.float32), self._shared.layout.size
        require(weights.shape == (size,), f"weights must be {size} values, not {weights.shape}")
        return self._shared.put_in(weights, self._weights)
