"""What goes into a round, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Mapping

import numpy as np

from fedcaffe.engines.tasks import Task
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.matrix import Matrix, finite_rows
from fedcaffe.methods.state import MethodState
from fedcaffe.simulation.aggregation import Decision
from fedcaffe.simulation.setup import Simulation

DEFENCE, ADVERSARY, OPTIMIZER = "defence", "adversary", "optimizer"
SERVER = "server"
"""The owner of what the server measures for its defence."""


@dataclass(frozen=True)
class ServerState:
    """All that the next round depends on."""

    round: int
    weights: np.ndarray
    last_step: np.ndarray
    owned: Mapping[str, MethodState] = field(default_factory=dict)
    """Each method's own state, by its owner."""

    @classmethod
    def first(cls, simulation: Simulation) -> ServerState:
        weights = simulation.initial_weights()
        return cls(simulation.start.round, weights, np.zeros_like(weights))

    def of(self, owner: str) -> MethodState:
        return dict(self.owned.get(owner, {}))

    def defence_in_force(self, defence: Defence) -> Defence:
        """The defence with the options that follow the honest updates, once those are measured."""
        usual_norm = self.of(SERVER).get("usual_norm")
        if usual_norm is None:
            return defence
        defaults = defence.defaults_for_norm(float(usual_norm))
        return defence.model_copy(update={key: defaults[key] for key in defence.left_to_the_norm()})

    def owning(self, owner: str, state: MethodState) -> ServerState:
        return replace(self, owned={**self.owned, owner: state})


@dataclass(frozen=True)
class Submissions:
    """What a cohort sent."""

    round: int
    ids: np.ndarray
    striking: np.ndarray
    updates: Matrix
    gradients: Matrix | None

    @property
    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the strikers, and of the others whose updates are finite."""
        return self.striking, ~self.striking & finite_rows(self.updates)

    def copy(self) -> Submissions:
        gradients = None if self.gradients is None else self.gradients.copy()
        return replace(self, updates=self.updates.copy(), gradients=gradients)


@dataclass(frozen=True)
class Outcome:
    before: ServerState
    """With the weights that were broadcast."""
    state: ServerState
    sent: Submissions
    traces: list[tuple[Task, np.ndarray]]
    """Each task with its (loss, correct, images) by step."""
    decision: Decision
    seconds: float
