"""What goes into a round, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Iterable, Mapping

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.matrix import Matrix, finite_rows
from fedcaffe.methods.state import MethodState, participant_of
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.aggregation import Decision
from fedcaffe.simulation.rounds.store import ParticipantStore

ADVERSARY, SENDING, OPTIMIZER, CLIENT = "adversary", "sending", "optimizer", "client"
PRIVATE = "private"
"""The owner of the tensors that participants keep."""
SERVER = "server"
"""The owner of what the server measures for its defences."""


def owner_of(key: str) -> str:
    """The owner of a defence's state, by the key of its settings."""
    return key.replace(".", "_")


@dataclass(frozen=True)
class ServerState:
    """All that the next round depends on."""

    round: int
    weights: np.ndarray
    last_step: np.ndarray
    owned: Mapping[str, MethodState] = field(default_factory=dict)
    """Each method's own state, by its owner."""
    participants: ParticipantStore = field(default_factory=ParticipantStore)

    @classmethod
    def first(cls, simulation: Simulation) -> ServerState:
        start, weights = simulation.start, simulation.initial_weights()
        step = np.zeros_like(weights) if start.last_step is None else start.last_step
        return cls(start.round, weights, step)

    def of(self, owner: str, ids: Iterable[int] = ()) -> MethodState:
        """An owner's state, with what it keeps for each of these participants as `<key>@<id>`."""
        state = {}
        for id in map(int, ids):
            state.update({f"{k}@{id}": v for k, v in self.participants.of(owner, id).items()})
        return {**state, **self.owned.get(owner, {})}

    def owning(self, owner: str, state: MethodState, ids: Iterable[int] = ()) -> ServerState:
        """With an owner's next state, in the form that `of` gives it for these participants."""
        shares: dict[int, MethodState] = {int(id): {} for id in ids}
        common = {}
        for key, values in state.items():
            id = participant_of(key)
            if id is not None and id in shares:
                shares[id][key.rpartition("@")[0]] = values
            else:
                common[key] = values
        changed = replace(self, owned={**self.owned, owner: common})
        return changed.keeping(owner, shares)

    def keeping(self, owner: str, states: Mapping[int, MethodState]) -> ServerState:
        """With these participants' next states, which the round after this one writes."""
        return replace(self, participants=self.participants.keeping(owner, states, self.round + 1))

    def usual_norm(self, key: str) -> float | None:
        """The median norm of honest updates when the defence of this key began, if measured."""
        norm = self.of(SERVER).get(f"usual norm for {key}")
        return None if norm is None else float(norm)

    def with_usual_norm(self, key: str, norm: float) -> ServerState:
        return self.owning(SERVER, {**self.of(SERVER), f"usual norm for {key}": np.array(norm)})

    def defences_in_force(self, experiment: ExperimentSettings) -> dict[str, Defence]:
        """The defences with the options that follow the honest updates, once those are measured."""
        defences = experiment.defences
        for key, defence in defences.items():
            if (norm := self.usual_norm(key)) is not None:
                defaults = defence.defaults_for_norm(norm)
                derived = {option: defaults[option] for option in defence.left_to_the_norm()}
                defences[key] = defence.model_copy(update=derived)
        return defences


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
