"""One round of local training. Strikers that go in stages, or in turn, train apart."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Sequence

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Task, Trained

if TYPE_CHECKING:
    from fedcaffe.simulation.rounds.attack import Attackers


class LocalTraining:
    def __init__(self, engine: Engine, weights: np.ndarray, parameters: int) -> None:
        self._engine, self._weights, self._parameters = engine, weights, parameters
        self.traces: list[tuple[Task, np.ndarray]] = []

    def of_cohort(self, honest: Sequence[Task], attackers: Attackers, on_device: bool) -> Trained:
        """Train the cohort. `honest` has what each would do if it did not strike."""
        if not attackers.stages:
            return self.train(honest, on_device)
        rows = np.flatnonzero(attackers.rows).tolist()
        if len(attackers.stages) == 1 and not attackers.go_in_turn:
            strikes = attackers.tasks(attackers.stages[0], [honest[row] for row in rows])
            by_row = dict(zip(rows, strikes))
            return self.train([by_row.get(*pair) for pair in enumerate(honest)], on_device)
        parts: list[Trained] = []
        for group in [[row] for row in rows] if attackers.go_in_turn else [rows]:
            earlier = [part.updates[0] for part in parts]
            parts.append(self._in_stages([honest[row] for row in group], attackers, earlier))
        others = np.flatnonzero(~attackers.rows).tolist()
        if others:
            parts.append(self.train([honest[row] for row in others]))
        return Trained.joined(parts, rows + others)

    def _in_stages(
        self, honest: Sequence[Task], attackers: Attackers, earlier: Sequence[np.ndarray]
    ) -> Trained:
        first, *later = attackers.stages
        starts = [self._weights if task.start is None else task.start for task in honest]
        total = self.train(attackers.tasks(first, honest, earlier))
        for stage in later:
            models = np.stack(starts) + total.updates
            going_on = [replace(task, start=model) for task, model in zip(honest, models)]
            added = self.train(attackers.tasks(stage, going_on, earlier))
            gradients = None if added.gradients is None else total.gradients + added.gradients
            total = Trained(total.updates + added.updates, gradients, added.traces)
        return total

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        started = [task.started(self._weights, self._parameters) for task in tasks]
        trained = self._engine.train(self._weights, started, on_device)
        self.traces += [pair for pair in zip(tasks, trained.traces) if pair[0].is_sent]
        return trained
