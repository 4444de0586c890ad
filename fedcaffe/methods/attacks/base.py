"""What an attack's parts are, and what they may know."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Mapping

import numpy as np

from fedcaffe.methods.defences.base import Defence
from fedcaffe.nets.weights import Layout
from layers.plugins import Choice, calling

Arrays = Mapping[str, Any]


@dataclass(frozen=True)
class AttackContext:
    round: int
    layout: Layout
    weights: np.ndarray
    """The global model before the round."""
    last_step: np.ndarray
    """What the last round added to the global model; zeros before the first."""
    cohort: int
    server_rate: float
    defence: Defence
    clip: float | None
    random: np.random.RandomState
    of_gradients: bool = False
    """True in a second call of `send`, on summed gradients, for a defence that reads those."""


class Training(Choice):
    """Changes an attacker's local training. Its vectors hold the parameters, without statistics."""

    on_device: ClassVar[bool] = False
    """Whether its methods also work on PyTorch tensors. Otherwise they get NumPy arrays."""

    def prepare(self, context: AttackContext) -> dict[str, np.ndarray]:
        """Arrays that the other two methods will need, made once a round."""
        return {}

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        """Change the gradient in place before each step. `update` is L - G so far."""

    def project(self, update: Any, arrays: Arrays) -> None:
        """Change L - G in place after each step."""


class Sending(Choice):
    """Decides what the striking attackers send."""

    poisons: ClassVar[bool] = True
    """False for untargeted attacks, whose senders train as honest participants do."""

    @abstractmethod
    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        """The rows sent in place of `own`, given the honest participants' updates."""


@dataclass(frozen=True)
class Hook:
    """The prepared `Training`s of one task, as an engine calls them."""

    parts: tuple[tuple[Training, Arrays], ...]
    strict: bool = True

    @property
    def on_device(self) -> bool:
        return all(training.on_device for training, _ in self.parts)

    def converted(self, convert: Callable[[np.ndarray], Any]) -> Hook:
        parts = [(t, {key: convert(arrays[key]) for key in arrays}) for t, arrays in self.parts]
        return Hook(tuple(parts), self.strict)

    def adjust(self, gradient: Any, update: Any) -> None:
        self._call("adjust", gradient, update)

    def project(self, update: Any) -> None:
        self._call("project", update)

    def _call(self, method: str, changed: Any, *others: Any) -> None:
        for training, arrays in self.parts:
            with calling(training, method) as call:
                returned = getattr(training, method)(changed, *others, arrays)
            is_vector = getattr(returned, "shape", None) == changed.shape
            if self.strict and is_vector and returned is not changed:
                rule = "must change its first argument in place; a vector that it returns is unused"
                call.require((returned == changed).all(), rule)
