"""What travels between the driver and its workers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable, NamedTuple, Protocol, Sequence

import numpy as np

from fedcaffe.methods.matrix import Matrix
from fedcaffe.methods.training import Hook
from fedcaffe.nets.logits import log_softmax
from fedcaffe.nets.solver import Rule
from layers.data.batches import TrainingSet
from layers.draws import keyed_seed
from layers.loading.plugins import Choice
from layers.poisoning.poison import PoisonSettings
from layers.poisoning.triggers import Trigger

RATE_DROP = 0.1


class RateDrops(NamedTuple):
    """A rate in place of the solver's policy, falling by RATE_DROP at each of the listed steps."""

    rate: float
    drops: tuple[int, ...]
    momentum_drops: bool = False

    def stage(self, step: int) -> int:
        return sum(step >= drop for drop in self.drops)

    def momentum_factor(self, step: int, rule: Rule) -> float:
        """What Caffe's history of past steps is multiplied by, before this step."""
        falls = self.momentum_drops and rule.history_holds_rate
        return RATE_DROP ** self.drops.count(step) if falls else 1


@dataclass(frozen=True)
class Task:
    """One participant's local training in one round."""

    round: int
    participant: int
    steps: int
    epochs: int = 1
    part: int | None = None
    schedule: RateDrops | None = None
    hook: Hook | None = None
    gradients: bool = False
    """Whether to return the sum of the raw gradients."""
    start: np.ndarray | None = None
    """Weights to start from, in place of the global model."""
    epoch_batches: int | None = None
    """The batches in an epoch, if no step may reach into the next one."""
    trigger: Trigger | None = None
    """What is drawn in place of the net's own."""
    training_set: TrainingSet = TrainingSet()
    rate_factor: float = 1
    """Multiplies every rate of the task."""
    is_sent: bool = True
    """False if it trains a model that the participant keeps."""

    @property
    def taps(self) -> tuple[str, ...]:
        return self.hook.taps if self.hook else ()

    @property
    def replaces_loss(self) -> bool:
        return bool(self.hook and self.hook.replaces_loss)

    def plugins(self) -> list[Choice]:
        """Its trainings and its trigger, any of which may be a user's."""
        trainings: list[Choice] = [each for each, _ in self.hook.parts] if self.hook else []
        return trainings if self.trigger is None else [*trainings, self.trigger]

    def started(self, weights: np.ndarray, parameters: int) -> Task:
        """With the `start` that its hook makes of its own, or of the global `weights`."""
        if not (self.hook and self.hook.moves_start):
            return self
        start = np.array(weights if self.start is None else self.start)
        hook = self.hook.copy()
        hook.start(start[:parameters])
        return replace(self, start=start, hook=hook)

    def passes(self, iter_size: int) -> list[int]:
        """How many batches each step averages."""
        batches = self.epoch_batches or iter_size
        epoch = [min(iter_size, left) for left in range(batches, 0, -iter_size)]
        return [epoch[step % len(epoch)] for step in range(self.steps)]

    def seed(self, run_seed: int) -> int:
        return keyed_seed(run_seed, "engine", self.round, self.participant)


class Trained(NamedTuple):
    """A row for each task."""

    updates: Matrix
    gradients: Matrix | None
    traces: list[np.ndarray]
    """(loss, correct, images) for the last batch of each step."""

    @classmethod
    def joined(
        cls, parts: Sequence[Trained], order: Sequence[int], stack: Callable[..., Any] = np.stack
    ) -> Trained:
        """The parts' rows, which are those of tasks `order`, back in task order."""
        if len(parts) == 1 and list(order) == sorted(order):
            return parts[0]
        rows = [(part, row) for part in parts for row in range(len(part.traces))]
        rows = [rows[index] for index in np.argsort(order)]
        gradients = [part.gradients[row] for part, row in rows if part.gradients is not None]
        return cls(
            stack([part.updates[row] for part, row in rows]),
            stack(gradients) if gradients else None,
            [part.traces[row] for part, row in rows],
        )


class TrainedRows:
    """Gathers results into their rows as they come, so that the cohort is in memory once."""

    def __init__(self, tasks: Sequence[Task], size: int) -> None:
        shape, traces = (len(tasks), size), [np.empty(0)] * len(tasks)
        gradients = np.zeros(shape, np.float32) if any(task.gradients for task in tasks) else None
        self.trained = Trained(np.empty(shape, np.float32), gradients, traces)

    def put(self, rows: Sequence[int], part: Trained) -> None:
        self.trained.updates[rows] = part.updates
        if self.trained.gradients is not None and part.gradients is not None:
            self.trained.gradients[rows] = part.gradients
        for row, trace in zip(rows, part.traces):
            self.trained.traces[row] = trace


class Request(NamedTuple):
    """Asks for logits of shape (parts, images, classes)."""

    images: np.ndarray
    """Indices into the test split, or the inputs themselves."""
    parts: tuple[int | None, ...] = (None,)
    """The trigger part to draw in each pass; None is the clean pass."""
    poison: PoisonSettings | None = None
    trigger: Trigger | None = None
    """What is drawn in place of that of `poison`."""
    labels: np.ndarray | None = None
    """For the `Marks` of inputs that are not from the test split, their own labels."""

    def only(self, rows: slice | np.ndarray) -> Request:
        labels = None if self.labels is None else self.labels[rows]
        return self._replace(images=self.images[rows], labels=labels)


Answering = Callable[[np.ndarray, Sequence[Request]], "list[np.ndarray]"]
"""From weights and requests to an array for each request, by part and then by image."""


class Marks(NamedTuple):
    """What a model made of each label of some rows of tokens. Workers give them as a last axis."""

    label: np.ndarray
    loss: np.ndarray
    predicted: np.ndarray


class Inspection(NamedTuple):
    """Asks for values inside the TEST net, and with labels or a gradient, for theirs."""

    images: np.ndarray
    taps: tuple[str, ...]
    """As the graph names them."""
    logit_gradient: np.ndarray | None = None
    labels: np.ndarray | None = None
    """Stands for the gradient of each image's cross-entropy."""
    poison: PoisonSettings | None = None
    """If given, the poison layer draws its `part` on every image."""
    pixels: np.ndarray | None = None
    """A mask of one image, if the only tap is the images. Their gradient may be 0 outside it."""

    @property
    def goes_backward(self) -> bool:
        return self.labels is not None or self.logit_gradient is not None

    def gradient_at(self, logits: np.ndarray) -> np.ndarray:
        if self.logit_gradient is not None:
            return self.logit_gradient.reshape(logits.shape)
        gradient = np.exp(log_softmax(logits.reshape(len(logits), -1))).astype(np.float32)
        gradient[np.arange(len(logits)), self.labels] -= 1
        return gradient.reshape(logits.shape)

    def rows(self, rows: slice | list[int]) -> Inspection:
        arrays = {k: v for k, v in self._asdict().items() if isinstance(v, np.ndarray)}
        arrays.pop("pixels", None)
        cut: dict[str, Any] = {key: values[rows] for key, values in arrays.items()}
        return self._replace(**cut)


class Backend(Protocol):
    def load(self, weights: np.ndarray) -> None: ...

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        """With `on_device`, the matrices may stay where they were computed."""

    def logits(self, request: Request) -> np.ndarray: ...

    def inspect(self, inspection: Inspection) -> list[np.ndarray]:
        """Each tap's gradient if it goes backward, and otherwise its values."""

    def users_classes(self) -> Sequence[type]:
        """Those of a user's module that it runs."""

    def close(self) -> None: ...
