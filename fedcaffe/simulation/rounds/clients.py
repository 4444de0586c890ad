"""The client's part in one round: each participant's phases, and what it keeps afterwards."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Sequence

import numpy as np

from fedcaffe.engines.tasks import Task, Trained
from fedcaffe.methods.clients import calls
from fedcaffe.methods.clients.base import ClientContext, Phase, PlainClient
from fedcaffe.methods.training import Hook
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.state import CLIENT, PRIVATE, ServerState
from layers.draws import keyed_random


class Clients:
    """A cohort under the run's client. `tasks` are those of plain training, a row each."""

    def __init__(self, simulation: Simulation, state: ServerState, tasks: Sequence[Task]) -> None:
        self._simulation, self._state = simulation, state
        experiment = simulation.experiment
        is_warm = tasks[0].round > experiment.warmup.rounds
        self._client = experiment.client if is_warm else PlainClient()
        self._private = simulation.private_columns if is_warm else np.zeros(0, int)
        self.tasks = [self._with_own_start(task) for task in tasks]
        self._plans: dict[int, list[Phase]] = {}

    def _with_own_start(self, task: Task) -> Task:
        if not len(self._private):
            return task
        start = _with_private(self._simulation, self._state, self._state.weights, task.participant)
        return replace(task, start=start)

    def first_tasks(self, following: np.ndarray) -> list[Task]:
        """The tasks, with the first phase in place of each that is in the mask `following`."""
        tasks = list(self.tasks)
        if type(self._client) is PlainClient:
            return tasks
        for row in np.flatnonzero(following).tolist():
            own = self._state.participants.of(CLIENT, tasks[row].participant)
            self._plans[row] = calls.plan(self._client, self._context(row, "client"), own)
            tasks[row] = self._task(row, self._plans[row][0], tasks[row].start)
        return tasks

    @property
    def needs_host(self) -> bool:
        """Whether `finish` has anything to do."""
        return calls.keeps_state(self._client) or any(len(p) > 1 for p in self._plans.values())

    def finish(self, first: Trained, train: Callable[[Sequence[Task]], Trained]) -> ServerState:
        """Train the later phases, and leave in the rows of `first` what is sent."""
        if not self.needs_host:
            return self._state
        changes = self._later_phases(first, train)
        state = self._after_training(changes)
        if len(self._private):
            state = self._keeping_private(state, first.updates)
            for matrix in (first.updates, first.gradients):
                if matrix is not None:
                    matrix[:, self._private] = 0
        return state

    def _later_phases(
        self, first: Trained, train: Callable[[Sequence[Task]], Trained]
    ) -> dict[int, list[np.ndarray]]:
        """By row, what each phase has changed."""
        changes = {row: [first.updates[row].copy()] for row in self._plans}
        for row in (row for row, plan in self._plans.items() if not plan[0].is_sent):
            first.updates[row] = 0
            if first.gradients is not None:
                first.gradients[row] = 0
        for number in range(1, max(map(len, self._plans.values()), default=0)):
            phases = {row: plan[number] for row, plan in self._plans.items() if number < len(plan)}
            tasks = [
                self._task(row, phases[row], self._reached(row, changes[row])) for row in phases
            ]
            trained = train(tasks)
            for index, (row, phase) in enumerate(phases.items()):
                changes[row].append(trained.updates[index])
                if phase.is_sent:
                    first.updates[row] += trained.updates[index]
                if phase.is_sent and first.gradients is not None and trained.gradients is not None:
                    first.gradients[row] += trained.gradients[index]
        return changes

    def _reached(self, row: int, changes: Sequence[np.ndarray]) -> np.ndarray:
        """The model after the phases that have made these changes."""
        model = self._start(row)
        for phase, change in zip(self._plans[row], changes):
            model = (model if phase.start is None else phase.start) + change
        return model

    def _after_training(self, changes: dict[int, list[np.ndarray]]) -> ServerState:
        """A participant that has diverged keeps the state that it had."""
        state, client, roster = self._state, self._client, self._simulation.roster
        shared, states = state.of(CLIENT), {}
        for row in (row for row in changes if np.isfinite(changes[row]).all()):
            id, context = self.tasks[row].participant, self._context(row, "client after training")
            before = state.participants.of(CLIENT, id)
            states[id] = calls.after_training(client, changes[row], context, before)
            shared = calls.share(client, before, states[id], shared, roster.eligible_count)
        return state.owning(CLIENT, shared).keeping(CLIENT, states)

    def _keeping_private(self, state: ServerState, updates: np.ndarray) -> ServerState:
        kept = {
            task.participant: {"values": (self._start(row) + updates[row])[self._private]}
            for row, task in enumerate(self.tasks)
            if np.isfinite(updates[row]).all()
        }
        return state.keeping(PRIVATE, kept)

    def _start(self, row: int) -> np.ndarray:
        start = self.tasks[row].start
        return self._state.weights if start is None else start

    def _task(self, row: int, phase: Phase, start: np.ndarray | None) -> Task:
        plain = self.tasks[row]
        parts = tuple(phase.training)
        if plain.hook and phase.is_sent:
            parts += plain.hook.parts
        return replace(
            self._simulation.roster.honest_task(plain.round, plain.participant, phase.epochs),
            hook=Hook(parts) if parts else None,
            start=start if phase.start is None else phase.start,
            gradients=plain.gradients,
            is_sent=phase.is_sent,
        )

    def _context(self, row: int, stream: str) -> ClientContext:
        task, workload = self.tasks[row], self._simulation.workload
        return ClientContext(
            round=task.round,
            participant=task.participant,
            layout=workload.layout,
            weights=self._start(row),
            shared=self._state.of(CLIENT),
            random=keyed_random(workload.seed, stream, task.round, task.participant),
            reach=workload.rule.reach(task.steps) * task.rate_factor,
        )


def own_model(
    simulation: Simulation, state: ServerState, weights: np.ndarray, participant: int
) -> np.ndarray:
    """The model that a participant uses, when the global one has these weights."""
    weights = _with_private(simulation, state, weights, participant)
    own = state.participants.of(CLIENT, participant)
    return calls.own_model(simulation.experiment.client, weights, own)


def _with_private(
    simulation: Simulation, state: ServerState, weights: np.ndarray, participant: int
) -> np.ndarray:
    """Until a participant has trained, its private tensors are the global model's."""
    own, weights = state.participants.of(PRIVATE, participant), weights.copy()
    if own:
        weights[simulation.private_columns] = own["values"]
    return weights
