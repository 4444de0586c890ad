"""Changes to a participant's local training, for attackers and defences alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, ClassVar, List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
from pydantic import Field

from layers.loading.plugins import Choice, calling, is_built_in

Arrays = Mapping[str, Any]


class Batch(NamedTuple):
    """A training batch, after its forward pass."""

    outputs: Mapping[str, np.ndarray]
    """The values of each of `Training.taps`."""
    labels: np.ndarray
    poisoned: np.ndarray
    """A mask of the rows that have the trigger and the target label."""


class Training(Choice):
    """Changes local training. Its vectors hold the parameters, without statistics."""

    on_device: ClassVar[bool] = False
    """Whether `adjust` and `project` also work on PyTorch tensors. Otherwise they get arrays."""
    taps: ClassVar[Tuple[str, ...]] = ("logits", "features")
    """The blobs that `loss` reads, named as for a `Network`."""
    replaces_loss: ClassVar[bool] = False
    """Whether `loss` takes the place of the net's own."""
    in_turn: ClassVar[bool] = False
    """Whether strikers train one after another, with a call of `prepare` for each."""

    def prepare(self, context: Any) -> dict[str, np.ndarray]:
        """Arrays that the other methods will need, made once a round from an `AttackContext`."""
        return {}

    def start(self, parameters: np.ndarray, arrays: Arrays) -> None:
        """Change in place the model that training starts from. The update is taken from that."""

    def loss(self, batch: Batch, arrays: Arrays) -> tuple[float, Mapping[str, np.ndarray]]:
        """A loss to add to the net's, and its gradient at each tap that it depends on."""
        return 0, {}

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        """Change the gradient in place before each step. `update` is L - G so far."""

    def project(self, update: Any, arrays: Arrays) -> None:
        """Change L - G in place after each step."""


Prepared = Sequence[Tuple[Training, Arrays]]
"""Trainings, each with its arrays."""


class Proximal(Training):
    """Holds the model near the global one, as FedProx does.

    loss = the net's + (mu / 2) |L - G|^2.
    """

    on_device: ClassVar[bool] = True
    mu: float = Field(default=0.01, ge=0)
    """The strength of the pull."""

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        gradient += self.mu * update


class _Paced(Training):
    on_device: ClassVar[bool] = True
    factors: List[float]
    _steps: int = 0

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        arrays["before"][...] = update

    def project(self, update: Any, arrays: Arrays) -> None:
        update -= arrays["before"]
        update *= self.factors[self._steps]
        update += arrays["before"]
        self._steps += 1


def paced(factors: np.ndarray, parameters: int) -> tuple[Training, Arrays]:
    """Scales each whole step by its factor, momentum and decay included, as PyTorch's rate does."""
    return _Paced(factors=factors.tolist()), {"before": np.zeros(parameters, np.float32)}


def are_prepared(parts: Any) -> bool:
    """Whether a plug-in has given a list of trainings, each with its arrays."""
    return isinstance(parts, (list, tuple)) and all(map(_is_prepared, parts))


def _is_prepared(part: Any) -> bool:
    is_pair = isinstance(part, tuple) and len(part) == 2
    return is_pair and isinstance(part[0], Training) and isinstance(part[1], Mapping)


def safe_norm(vector: Any) -> Any:
    # The floor makes 0 / |0| zero, and needs no branch, which would wait for a GPU.
    return ((vector * vector).sum() ** 0.5).clip(min=1e-20)


def has_loss(training: Training) -> bool:
    return type(training).loss is not Training.loss


def _copy_of_training(training: Training) -> Training:
    return training.model_copy(deep=not is_built_in(training))


def _copy_of_array(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


@dataclass(frozen=True)
class Hook:
    """The prepared `Training`s of one task, as an engine calls them."""

    parts: tuple[tuple[Training, Arrays], ...]

    @property
    def on_device(self) -> bool:
        return all(training.on_device for training, _ in self.parts)

    @property
    def taps(self) -> tuple[str, ...]:
        """The blobs that the parts' losses read."""
        names = [name for training, _ in self.parts if has_loss(training) for name in training.taps]
        return tuple(dict.fromkeys(names))

    @property
    def replaces_loss(self) -> bool:
        return any(training.replaces_loss and has_loss(training) for training, _ in self.parts)

    @property
    def moves_start(self) -> bool:
        return any(type(training).start is not Training.start for training, _ in self.parts)

    def copy(self) -> Hook:
        """A copy for one task, which may write to its arrays and keep values on its trainings."""
        parts = self.converted(_copy_of_array).parts
        return Hook(tuple((_copy_of_training(training), arrays) for training, arrays in parts))

    def start(self, parameters: np.ndarray) -> None:
        self._call("start", parameters)

    def loss(self, batch: Batch) -> tuple[float, dict[str, np.ndarray]]:
        """The sum of the parts' losses, and its gradient at every tap."""
        total, gradients = 0.0, {name: np.zeros_like(batch.outputs[name]) for name in self.taps}
        for training, arrays in (part for part in self.parts if has_loss(part[0])):
            own = {name: batch.outputs[name].copy() for name in training.taps}
            with calling(training, "loss") as call:
                result = training.loss(
                    Batch(own, batch.labels.copy(), batch.poisoned.copy()), arrays
                )
            is_pair = isinstance(result, tuple) and len(result) == 2
            call.require(
                is_pair and isinstance(result[1], Mapping), "must return (loss, gradients)"
            )
            total += float(call.numbers(result[0], "its loss", ()))
            for name, gradient in result[1].items():
                call.require(
                    name in own, f"gives a gradient for '{name}', which is not in its taps"
                )
                gradients[name] += call.numbers(
                    gradient, f"the gradient at {name}", own[name].shape
                )
        return total, gradients

    def converted(self, convert: Callable[[np.ndarray], Any]) -> Hook:
        parts = [(t, {key: convert(arrays[key]) for key in arrays}) for t, arrays in self.parts]
        return Hook(tuple(parts))

    def adjust(self, gradient: Any, update: Any) -> None:
        self._call("adjust", gradient, update)

    def project(self, update: Any) -> None:
        self._call("project", update)

    def _call(self, method: str, changed: Any, *others: Any) -> None:
        for training, arrays in self.parts:
            with calling(training, method) as call:
                returned = getattr(training, method)(changed, *others, arrays)
            is_vector = getattr(returned, "shape", None) == changed.shape
            if is_vector and returned is not changed:
                rule = "must change its first argument in place; a vector that it returns is unused"
                call.require((returned == changed).all(), rule)
