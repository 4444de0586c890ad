"""Each participant's own state, which only the rounds that it takes part in read or write."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, NamedTuple

from fedcaffe.methods.state import MethodState


class Place(NamedTuple):
    owner: str
    """The method that keeps the state."""
    participant: int


class Kept(NamedTuple):
    round: int
    """The round that wrote it."""
    load: Callable[[], MethodState]
    """From memory or, after a checkpoint, from the run folder."""


@dataclass(frozen=True)
class ParticipantStore:
    entries: Mapping[Place, Kept] = field(default_factory=dict)

    def of(self, owner: str, participant: int) -> MethodState:
        kept = self.entries.get(Place(owner, participant))
        return {} if kept is None else kept.load()

    def keeping(
        self, owner: str, states: Mapping[int, MethodState], round: int
    ) -> ParticipantStore:
        """The store with these participants' states in place of their earlier ones."""
        entries = dict(self.entries)
        for participant, state in states.items():
            if state:
                entries[Place(owner, participant)] = Kept(round, state.copy)
            else:
                entries.pop(Place(owner, participant), None)
        return ParticipantStore(entries)
