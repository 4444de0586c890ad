"""The attackers' part in one round: the adversary's plan, their tasks, and what they send."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Mapping, Sequence

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.attacks import calls
from fedcaffe.methods.attacks.base import Adversary, AttackContext, Searching, Strike
from fedcaffe.methods.matrix import on_host
from fedcaffe.methods.state import MethodState
from fedcaffe.methods.training import Hook
from fedcaffe.nets.graph import NORMALIZE
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.imitation import clean_updates
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.rounds.rehearsal import Rehearsal
from fedcaffe.simulation.rounds.remembering import RememberingNetwork
from fedcaffe.simulation.rounds.state import ADVERSARY, SENDING, ServerState, Submissions
from layers.data.batches import Examples
from layers.data.normalizing import Normalize
from layers.draws import keyed_random
from layers.loading.plugins import is_built_in, overrides
from layers.poisoning.poison import fitted_trigger
from layers.poisoning.triggers import WHOLE, Trigger


class Attackers:
    """Those of a cohort that strike in one round."""

    def __init__(
        self,
        simulation: Simulation,
        engine: Engine,
        state: ServerState,
        round: int,
        ids: Sequence[int],
        hooks: Mapping[int, Hook] | None = None,
    ) -> None:
        """`hooks` are the defences' changes to training that strikers must obey."""
        self._hooks = hooks or {}
        self._simulation, self._round = simulation, round
        self._settings = simulation.experiment.attack
        due = simulation.roster.strikers([round])
        self._strikers = {id: due[id] for id in ids if id in due}
        self.rows = np.isin(ids, list(self._strikers))
        self.sending = self._settings.sending
        self.stages: list[Strike] = []
        """The strikers' stages of training. An untargeted attack has none."""
        self._trigger: Trigger | None = None
        self._engine, self._sent_out = engine, state
        self._network = EngineNetwork(simulation, engine, round)
        remembering = RememberingNetwork(simulation, engine, round)
        self._rehearsal = Rehearsal(simulation, remembering, state, round, np.array(ids), self.rows)
        self._caller = self._caller_for("attack")

    def plan(self, state: ServerState) -> ServerState:
        """The state has what the adversary has learned."""
        if not self._strikers:
            return state
        planner = self._caller_for("adversary")
        strike, own = planner.plan(self._settings.method, state.of(ADVERSARY))
        self.sending = strike.sending or self.sending
        self._trigger = current_trigger(self._simulation, own)
        stage = strike if self.sending.poisons else None
        while stage:
            trainings = self._settings.training if stage.training is None else stage.training
            self.stages.append(stage._replace(training=trainings))
            stage = stage.then
        return state.owning(ADVERSARY, own)

    @property
    def poisoning_rows(self) -> np.ndarray:
        """A mask of those that train as the attack says, and not as the client does."""
        return self.rows if self.stages else np.zeros_like(self.rows)

    @property
    def go_in_turn(self) -> bool:
        return any(each.in_turn for stage in self.stages for each in stage.training or ())

    def tasks(
        self, stage: Strike, honest: Sequence[Task], earlier: Sequence[np.ndarray] = ()
    ) -> list[Task]:
        """What these strikers do in a stage, in place of their `honest` tasks."""
        ids = tuple(task.participant for task in honest)
        context = replace(self._caller.context, strikers=ids, earlier=tuple(earlier))
        context = replace(context, own_data=partial(self._data_of, ids))
        hook = replace(self._caller, context=context).prepare(stage.training or ())
        return [self._task(stage, task, hook) for task in honest]

    def _task(self, stage: Strike, honest: Task, hook: Hook) -> Task:
        simulation, trigger = self._simulation, self._trigger
        attacker, extra = self._strikers[honest.participant], stage.extra or simulation.extra_train
        task = simulation.roster.strike_task(self._round, attacker, extra, stage.epochs)
        if binding := self._hooks.get(honest.participant):
            hook = Hook(hook.parts + binding.parts)
        return replace(
            task,
            hook=hook if hook.parts else None,
            trigger=trigger,
            part=WHOLE if trigger is not None and trigger.part_count == 1 else task.part,
            rate_factor=task.rate_factor * stage.rate_factor,
            gradients=honest.gradients,
            start=honest.start,
        )

    def after_training(self, state: ServerState, sent: Submissions) -> ServerState:
        """Show the adversary each striker's update as it was trained."""
        adversary = self._settings.method
        if not overrides(adversary, Adversary, "after_training"):
            return state
        caller, own = self._caller_for("after training"), state.of(ADVERSARY)
        for id, update in zip(sent.ids[self.rows].tolist(), on_host(sent.updates[self.rows])):
            own_data = partial(self._data_of, [id])
            context = replace(caller.context, strikers=(id,), own_data=own_data)
            own = replace(caller, context=context).after_training(adversary, update, own)
        return state.owning(ADVERSARY, own)

    def send(self, state: ServerState, sent: Submissions) -> ServerState:
        """Put what the strikers send in their rows. The state has what the sending has learned."""
        if not self._strikers:
            return state
        gradients = sent.gradients if sends_gradients(self._simulation.experiment) else None
        context = replace(
            self._caller.context,
            try_defence=replace(self._rehearsal, trained=sent),
            own_trigger=self._trigger,
        )
        caller = replace(self._caller, context=context)
        if isinstance(self.sending, Searching):
            own = caller.search(self.sending, sent.updates, gradients, sent.rows, state.of(SENDING))
            return state.owning(SENDING, own)
        caller.send(self.sending, sent.updates, gradients, sent.rows)
        return state

    def observe(self, after: ServerState) -> ServerState:
        """Show the attackers the global model that their strike has led to."""
        adversary, caller = self._settings.method, self._caller_for("observing")
        if isinstance(self.sending, Searching):
            own = caller.observe(self.sending, after.weights, after.of(SENDING))
            after = after.owning(SENDING, own)
        if overrides(adversary, Adversary, "observe"):
            own = caller.observe(adversary, after.weights, after.of(ADVERSARY))
            after = after.owning(ADVERSARY, own)
        return after

    def send_gradients(self, sent: Submissions) -> None:
        self._caller.send_gradients(self.sending, sent.gradients, sent.rows)

    def _caller_for(self, stream: str) -> calls.Caller:
        experiment, workload = self._simulation.experiment, self._simulation.workload
        state, strikers = self._sent_out, tuple(self._strikers)
        *stages, rule = state.defences_in_force(experiment).values()
        context = AttackContext(
            round=self._round,
            layout=workload.layout,
            weights=state.weights,
            last_step=state.last_step,
            cohort=experiment.cohort_size,
            server_rate=experiment.server_rate,
            defence=rule,
            clip=experiment.clip,
            random=keyed_random(experiment.seed, stream, self._round),
            network=self._network,
            strikers=strikers,
            own_data=partial(self._data_of, strikers),
            target=workload.poison.label if workload.poison else None,
            trigger=workload.poison.trigger if workload.poison else None,
            extra=self._simulation.extra_train,
            stages=tuple(stages),
            input_std=self._input_std,
            server_optimizer=experiment.server_optimizer.name or "sgd",
            try_defence=self._rehearsal,
            clean_updates=partial(
                clean_updates, self._simulation, self._engine, state, self._round, strikers
            ),
        )
        return calls.Caller(context)

    def _input_std(self) -> np.ndarray:
        source = self._simulation.source
        for node in self._simulation.workload.train.graph.nodes:
            if NORMALIZE in node.attrs:
                return np.array(node.attrs[NORMALIZE][1], np.float32)
        return Normalize().completed(source.images).terms(source.shape)[1]

    def _data_of(self, ids: Sequence[int]) -> Examples:
        source = self._simulation.source
        return source.examples_of(np.concatenate([source.shares[id] for id in ids]))


def current_trigger(simulation: Simulation, own: MethodState) -> Trigger | None:
    """The adversary's, or None for the poison layer's."""
    poison, side = simulation.workload.poison, simulation.workload.train
    if poison is None or side.poison_layer is None:
        return None
    shape = side.graph.shapes[side.poison_layer.inputs[0]][1:]
    adversary = simulation.experiment.attack.method
    trigger = calls.trigger_of(adversary, own, poison.trigger.part_count, shape)
    return trigger and fitted_trigger(trigger, simulation.source.dataset)


def current_test_set(simulation: Simulation, own: MethodState) -> Examples | None:
    """The attackers' own test images, if they have any."""
    side, adversary = simulation.workload.test, simulation.experiment.attack.method
    found = calls.test_set_of(adversary, own, side)
    return found or simulation.extra_test


def sends_gradients(experiment: ExperimentSettings) -> bool:
    """Gradients that are only saved do not go through a user's `send`, which may keep a count."""
    attack = experiment.attack
    is_harmless = is_built_in(attack.sending) or calls.only_scales(attack.sending)
    return experiment.needs_gradients or (is_harmless and is_built_in(attack.method))
