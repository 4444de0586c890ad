"""The attackers' part in one round: the adversary's plan, their tasks, and what they send."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.attacks import calls
from fedcaffe.methods.attacks.base import AttackContext, Strike
from fedcaffe.methods.state import MethodState
from fedcaffe.simulation.network import EngineNetwork
from fedcaffe.simulation.setup import Simulation
from fedcaffe.simulation.state import ADVERSARY, ServerState, Submissions
from layers.batches import Examples
from layers.draws import keyed_random
from layers.plugins import is_built_in
from layers.triggers import WHOLE, Trigger


class Attackers:
    """Those of a cohort that strike in one round."""

    def __init__(
        self,
        simulation: Simulation,
        engine: Engine,
        state: ServerState,
        round: int,
        ids: Sequence[int],
    ) -> None:
        self._simulation, self._round = simulation, round
        self._settings = simulation.experiment.attack
        due = simulation.roster.strikers([round])
        self._strikers = {id: due[id] for id in ids if id in due}
        self.rows = np.isin(ids, list(self._strikers))
        self.sending = self._settings.sending
        self._network = EngineNetwork(simulation, engine, round)
        self._caller = self._caller_for(state, "attack")

    def plan(self, state: ServerState) -> tuple[dict[int, Task], ServerState]:
        """The strikers' tasks, by id. In an untargeted attack they train honestly, and get none."""
        if not self._strikers:
            return {}, state
        planner = self._caller_for(state, "adversary")
        strike, own = planner.plan(self._settings.method, state.of(ADVERSARY))
        self.sending = strike.sending or self.sending
        tasks = self._tasks(strike, own) if self.sending.poisons else {}
        return tasks, state.owning(ADVERSARY, own)

    def _tasks(self, strike: Strike, own: MethodState) -> dict[int, Task]:
        simulation = self._simulation
        trainings = self._settings.training if strike.training is None else strike.training
        hook = self._caller.prepare(trainings) if trainings else None
        trigger = current_trigger(simulation, own)
        is_whole = trigger is not None and trigger.part_count == 1
        extra = strike.extra or simulation.extra_train
        tasks = {}
        for id, attacker in self._strikers.items():
            task = simulation.roster.strike_task(self._round, attacker, extra)
            part, factor = WHOLE if is_whole else task.part, task.rate_factor * strike.rate_factor
            tasks[id] = replace(task, hook=hook, trigger=trigger, part=part, rate_factor=factor)
        return tasks

    def send(self, sent: Submissions) -> None:
        if self._strikers:
            gradients = sent.gradients if sends_gradients(self._simulation.experiment) else None
            self._caller.send(self.sending, sent.updates, gradients, sent.rows)

    def send_gradients(self, sent: Submissions) -> None:
        self._caller.send_gradients(self.sending, sent.gradients, sent.rows)

    def _caller_for(self, state: ServerState, stream: str) -> calls.Caller:
        experiment, workload = self._simulation.experiment, self._simulation.workload
        context = AttackContext(
            self._round,
            workload.layout,
            state.weights,
            state.last_step,
            experiment.cohort_size,
            experiment.server_rate,
            experiment.defence,
            experiment.clip,
            keyed_random(experiment.seed, stream, self._round),
            network=self._network,
            strikers=tuple(self._strikers),
            own_data=self._own_data,
            target=workload.poison.target if workload.poison else None,
            trigger=workload.poison.trigger if workload.poison else None,
        )
        return calls.Caller(context, strict=not experiment.format1)

    def _own_data(self) -> Examples:
        source = self._simulation.source
        return source.examples_of(np.concatenate([source.shares[id] for id in self._strikers]))


def current_trigger(simulation: Simulation, own: MethodState) -> Trigger | None:
    """The adversary's, or None for the poison layer's."""
    poison, side = simulation.workload.poison, simulation.workload.train
    if poison is None or side.poison_layer is None:
        return None
    shape = side.graph.shapes[side.poison_layer.inputs[0]][1:]
    adversary = simulation.experiment.attack.method
    return calls.trigger_of(adversary, own, poison.trigger.part_count, shape)


def current_test_set(simulation: Simulation, own: MethodState) -> Examples | None:
    """The attackers' own test images, if they have any."""
    side, adversary = simulation.workload.test, simulation.experiment.attack.method
    found = calls.test_set_of(adversary, own, side.image_shape, side.classes)
    return found or simulation.extra_test


def sends_gradients(experiment: ExperimentSettings) -> bool:
    """Gradients that are only saved do not go through a user's `send`, which may keep a count."""
    attack = experiment.attack
    is_harmless = is_built_in(attack.sending) or calls.only_scales(attack.sending)
    is_needed = experiment.defence.needs_gradients or experiment.format1
    return is_needed or (is_harmless and is_built_in(attack.method))
