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
_DROPPING = "rounds that dropped most"
_FROM_THE_START, _AT_ANY_TIME = 3, 10
"""How many such rounds in a row stop a run."""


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
                count = self._rounds_that_dropped_most(outcome, defence.name, is_dropped.mean())
                noted[_DROPPING] = np.array(count)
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

    def _rounds_that_dropped_most(self, outcome: Outcome, name: str, dropped: float) -> int:
        """Count them, and stop a run in which Indicator leaves out most of every cohort."""
        stopped, is_honest = outcome.decision.stopped, ~outcome.sent.striking
        if not (is_honest.any() and min(dropped, stopped[is_honest].mean()) > 0.5):
            return 0
        simulation = self._simulation
        count = int(outcome.state.of(SERVER).get(_DROPPING, 0)) + 1
        first = max(simulation.experiment.warmup.rounds, simulation.start.round)
        is_every_round = count * simulation.experiment.local_rounds >= outcome.state.round - first
        if count >= (_FROM_THE_START if is_every_round else _AT_ANY_TIME):
            raise RunError(
                f"{name} has dropped most honest participants in "
                f"each of {count} rounds, so it tells nobody apart: their training does not erase "
                "the planted task. Start a run that plants it less deeply (fewer defence.epochs, "
                "more defence.images, a larger defence.weight), or that has more local_epochs"
            )
        return count
