"""Watches a run for what would make its numbers wrong without a word."""

from __future__ import annotations

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.indicator_guard import guard_indicator
from fedcaffe.simulation.rounds.state import SERVER, Outcome, ServerState
from layers.loading.settings import InputError
from layers.user_code.hidden_state import Watch, unshared

_HIDDEN = "hidden state"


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
        noted.update(guard_indicator(self._simulation, outcome))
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
