"""What a client is: the way in which an honest participant trains, and what it keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Optional, Sequence

import numpy as np

from fedcaffe.methods.state import MethodState
from fedcaffe.methods.training import Prepared
from fedcaffe.nets.weights import Layout
from layers.loading.plugins import Choice


@dataclass(frozen=True)
class ClientContext:
    """One participant's view of a round."""

    round: int
    participant: int
    layout: Layout
    weights: np.ndarray
    """The model that it was sent, with its own private tensors."""
    shared: MethodState
    """What `Client.share` has gathered from all participants."""
    random: np.random.RandomState
    reach: float
    """How far its local epochs of SGD move a weight whose gradient is always 1."""


class Phase(NamedTuple):
    """A stretch of local training. Each begins without momentum."""

    training: Prepared = ()
    """Changes to the training, each with its arrays."""
    epochs: Optional[int] = None
    """By default `local_epochs`."""
    start: Optional[np.ndarray] = None
    """The weights to train. By default those that the phase before it ended with."""
    is_sent: bool = True
    """Whether what it changes is part of the participant's update."""


class Client(Choice):
    """Decides how honest participants train after the warm-up.

    Each participant has a `state` of its own, which starts empty and survives a resume.
    """

    def check(self, layout: Layout, solver_type: str) -> None:
        """Raise InputError, before the run starts, if it cannot work on this net and solver."""

    def private(self, layout: Layout) -> Sequence[str]:
        """The names of the tensors that each participant keeps, and never sends."""
        return ()

    def plan(self, context: ClientContext, state: MethodState) -> Sequence[Phase]:
        """The phases of a participant's training in this round."""
        return [Phase()]

    def after_training(
        self, changes: Sequence[np.ndarray], context: ClientContext, state: MethodState
    ) -> MethodState:
        """The participant's next state, given what each phase has changed."""
        return state

    def share(
        self, before: MethodState, after: MethodState, shared: MethodState, participants: int
    ) -> MethodState:
        """The next shared state, given one participant's state before and after its training."""
        return shared

    def own_model(self, weights: np.ndarray, state: MethodState) -> np.ndarray:
        """The model that a participant uses, given the global one with its private tensors."""
        return weights


class PlainClient(Client):
    """Trains the global model with the solver, and keeps nothing."""
