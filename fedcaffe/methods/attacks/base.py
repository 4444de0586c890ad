"""What an attack's parts are, and what they may know."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Literal, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from fedcaffe.methods.attacks.defence_copy import DefenceCopy
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.network import Network
from fedcaffe.methods.state import MethodState
from fedcaffe.methods.training import Arrays, Training
from fedcaffe.nets.weights import Layout
from layers.data.batches import Examples
from layers.loading.plugins import Choice
from layers.poisoning.triggers import Stamp, Trigger

__all__ = ["Adversary", "Arrays", "AttackContext", "Sending", "Strike", "Training"]

Threat = Literal["blind", "rule", "updates"]
THREATS: tuple[Threat, ...] = ("blind", "rule", "updates")
"""What an attack knows: nothing of the defence, its rule, or its rule and the honest updates."""


@dataclass(frozen=True)
class AttackContext:
    """The attackers' view of a round."""

    round: int
    layout: Layout
    weights: np.ndarray
    """The global model, as it was sent out for this round."""
    last_step: np.ndarray
    """What the last round added to the global model; zeros before the first."""
    cohort: int
    server_rate: float
    defence: Defence
    """The server's rule, which is the last of its defences."""
    clip: float | None
    random: np.random.RandomState
    network: Network
    strikers: tuple[int, ...]
    """The ids that strike in this round."""
    own_data: Callable[[], Examples]
    """All that those strikers hold."""
    input_std: Callable[[], np.ndarray]
    """What `normalize` divides an input by or, without it, each channel's deviation in the data."""
    stages: tuple[Defence, ...]
    """The defences that come before the rule."""
    target: int | None
    """The poison layer's, as is `trigger`. An untargeted attack's net may have no such layer."""
    trigger: Trigger | None
    extra: Examples | None
    """The training images of `attack.extra_data`, or those that the adversary reserved."""
    try_defence: DefenceCopy
    """From rows of updates to the step and the weights that the server would give them."""
    clean_updates: Callable[[int], np.ndarray]
    """So many updates, trained honestly on the attackers' data. The strikers' come first."""
    server_optimizer: str = "sgd"
    """The name of what the server's step goes through."""
    own_trigger: Trigger | None = None
    """In `send`, the trigger that the adversary has put in place of the poison layer's."""
    earlier: tuple[np.ndarray, ...] = ()
    """For a `Training` that goes in turn, the updates of the strikers before this one."""
    of_gradients: bool = False
    """True in a second call of `send`, on summed gradients, for a defence that reads those."""


@dataclass(frozen=True)
class Preview:
    """What an adversary sees before the run."""

    labels: np.ndarray
    """Of the whole training split."""
    images: Callable[[np.ndarray], np.ndarray]
    """From indices into that split to float32 inputs."""
    target: int
    trigger: Trigger

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images(np.arange(1)).shape[1:])


class Reserve(NamedTuple):
    """Images that the attackers keep to themselves, to give them the target label."""

    indices: np.ndarray
    """Those of the training split that nobody is dealt."""
    train: np.ndarray
    test: np.ndarray
    """The images on which attack success is measured."""


class Sending(Choice):
    """Decides what the striking attackers send."""

    poisons: ClassVar[bool] = True
    """False for untargeted attacks, whose senders train as honest participants do."""
    reads_on_device: ClassVar[bool] = False
    """Whether it reads updates through `methods.matrix` alone. Users' classes get arrays."""
    threat: ClassVar[Threat] = "blind"
    """Where a table files it: `rule` if it tries the defence, `updates` if with the honest ones."""

    @abstractmethod
    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        """The rows sent in place of `own`, given the honest participants' updates."""


class Searching(Sending):
    """Tries updates on a copy of the defence. Summed gradients change with the updates."""

    threat: ClassVar[Threat] = "updates"

    @abstractmethod
    def search(
        self, own: np.ndarray, honest: np.ndarray, context: AttackContext, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        """The rows to send, and what it has learned for the next strike."""

    def observe(
        self, weights: np.ndarray, context: AttackContext, state: MethodState
    ) -> MethodState:
        """As `Adversary.observe`."""
        return state

    def send(self, own: np.ndarray, honest: np.ndarray, context: AttackContext) -> np.ndarray:
        return self.search(own, honest, context, {})[0]


class Strike(NamedTuple):
    """How the attackers strike in one round. What is None stays as the settings have it."""

    training: Optional[Sequence[Training]] = None
    sending: Optional[Sending] = None
    extra: Any = None
    """Images and labels that each striker trains on, beside its own."""
    rate_factor: float = 1
    """Multiplies the strikers' learning rate."""
    epochs: Optional[int] = None
    then: Optional[Strike] = None
    """A further stage of training, from the model that this one ends with."""


class Adversary(Choice):
    """Plans the attack from round to round. Its state starts empty, and survives a resume."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings, by dotted key, that come with its name. `per_batch` is of a batch of 64."""
    single_shot_defaults: ClassVar[Mapping[str, Any]] = {}
    """Those that it adds under `attack.shots: single`."""
    reserve_options: ClassVar[Tuple[str, ...]] = ()
    """Its options that only `reserve` reads. A run with `attack.extra_data` warns of them."""
    threat: ClassVar[Threat] = "blind"
    """Where a table files it: `rule` if it tries the defence."""
    needs_pixels: ClassVar[bool] = False
    """Whether it changes inputs by small amounts, and so is refused on text."""

    def check(self, preview: Preview) -> None:
        """Raise InputError, before the run starts, if it cannot work on this data and trigger."""

    def reserve(self, preview: Preview) -> Reserve | None:
        """Images to take out of the training split. `attack.extra_data` takes their place."""
        return None

    def plan(self, context: AttackContext, state: MethodState) -> tuple[Strike, MethodState]:
        """Called before each round in which an attacker strikes."""
        return Strike(), state

    def after_training(
        self, update: np.ndarray, context: AttackContext, state: MethodState
    ) -> MethodState:
        """Called for each striker with the update that it has trained, before anything is sent."""
        return state

    def observe(
        self, weights: np.ndarray, context: AttackContext, state: MethodState
    ) -> MethodState:
        """Called after each round with a strike, with the global model that it has led to.

        `context` is still that round's, so `weights - context.weights` is what the server added.
        """
        return state

    def trigger(self, state: MethodState) -> Trigger | Stamp | Sequence[Stamp] | None:
        """What is drawn, in training and in testing, in place of the poison layer's trigger."""
        return None

    def test_set(self, state: MethodState) -> tuple[np.ndarray, np.ndarray] | None:
        """Images, and the labels wanted for them, on which attack success is measured instead."""
        return None


POISONING: Mapping[str, Any] = {
    "attack.whole_trigger": True,
    "attack.training": [],
    "attack.sending": "plain",
}
"""The defaults that most published backdoors start from."""


class Configured(Adversary):
    """Strikes in every round as `attack.training`, `attack.sending` and the poison layer say."""
