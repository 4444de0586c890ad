"""Watches a run for what would make its numbers wrong without a word."""

from __future__ import annotations

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.errors import RunError
from fedcaffe.methods.defences.indicator import Indicator
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.state import SERVER, Outcome, ServerState
from layers.loading.settings import InputError
from layers.user_code.hidden_state import Watch, unshared

_HIDDEN = "hidden state"
_MOST, _NEARLY_ALL = "rounds that dropped most", "rounds that dropped nearly all"
_SHARES = {_MOST: 0.5, _NEARLY_ALL: 0.75}
"""Of the honest participants. A young model may lose over half for a few rounds, and recover."""
_FROM_THE_START, _AT_ANY_TIME = 3, 10
"""A run stops after so many rounds on end that dropped nearly all, or most."""


def hidden_state_of(state: ServerState) -> str:
    """Where the user's code has kept a value that a checkpoint does not hold, if it has."""
    return str(state.of(SERVER).get(_HIDDEN, ""))


class Oversight:
    def __init__(self, simulation: Simulation, engine: Engine) -> None:
        self._simulation, self._engine, self._watch = simulation, engine, Watch()
        experiment, poison = simulation.experiment, simulation.workload.poison
        plugins = {
            **experiment.defences,
            "client": experiment.client,
            "repair": experiment.repair,
            "server_optimizer": experiment.server_optimizer,
            "rate_schedule": experiment.rate_schedule,
            "attack.method": experiment.attack.method,
            "attack.training": experiment.attack.training,
            "attack.sending": experiment.attack.sending,
            "trigger": poison and poison.trigger,
        }
        for key, plugin in plugins.items():
            self._watch.add(key, plugin)

    def after(self, outcome: Outcome) -> ServerState:
        """The state after a round, with what has been noticed so far."""
        noted = outcome.state.of(SERVER)
        if self._simulation.project.code.is_needed and (path := self._hidden_state()):
            noted.setdefault(_HIDDEN, np.array(path))
        experiment = self._simulation.experiment
        is_defended = outcome.state.round > experiment.warmup.rounds
        for defence, own in zip(experiment.defences.values(), outcome.decision.states):
            if is_defended and isinstance(defence, Indicator):
                is_dropped = own.get("score", np.zeros(1)) >= defence.threshold
                noted.update(self._streaks(outcome, defence.name, is_dropped.mean()))
        return outcome.state.owning(SERVER, noted) if noted else outcome.state

    def _hidden_state(self) -> str | None:
        """A value that the user's code has changed for itself. Workers could not agree on one."""
        crew = self._engine.crew
        own, habits = self._watch.findings(), crew.habits()
        for each in habits:
            self._simulation.project.code.finder.reads.add(each.reads)
        is_shared = len(habits) > 1 or crew.may_replace_workers
        for path in unshared(own, [each.findings for each in habits if is_shared]):
            raise InputError(
                f"your code changes {path} as it runs, and each worker would have a value of its "
                "own. Keep it in a plug-in's state or arrays, or in a module's buffer; or run on "
                "this machine with --workers 1"
            )
        changed = own.changed + [path for each in habits for path in each.findings.changed]
        return changed[0] if changed else None

    def _streaks(self, outcome: Outcome, name: str, dropped: float) -> dict[str, np.ndarray]:
        """Count the rounds on end in which Indicator left out so many, and stop a hopeless run."""
        wronged = outcome.decision.stopped[~outcome.sent.striking]
        share = min(dropped, wronged.mean()) if len(wronged) else 0
        before, simulation = outcome.state.of(SERVER), self._simulation
        counts = {
            key: int(before.get(key, 0)) + 1 if share > limit else 0
            for key, limit in _SHARES.items()
        }
        first = max(simulation.experiment.warmup.rounds, simulation.start.round)
        rounds = counts[_NEARLY_ALL] * simulation.experiment.local_rounds
        is_every_round = rounds >= outcome.state.round - first
        is_hopeless = is_every_round and counts[_NEARLY_ALL] >= _FROM_THE_START
        if is_hopeless or counts[_MOST] >= _AT_ANY_TIME:
            raise RunError(
                f"{name} has dropped most honest participants in each of {counts[_MOST]} rounds, "
                "so it tells nobody apart: their training does not erase "
                "the planted task. Start a run that plants it less deeply (fewer defence.epochs, "
                "more defence.images, a larger defence.weight), or that has more local_epochs"
            )
        return {key: np.array(count) for key, count in counts.items()}
