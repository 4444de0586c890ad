"""A cohort's local training, up to what it sends."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, NamedTuple

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.attacks.base import Sending
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.training import Hook
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.attack import Attackers
from fedcaffe.simulation.rounds.clients import Clients
from fedcaffe.simulation.rounds.imitation import as_honest
from fedcaffe.simulation.rounds.local import LocalTraining
from fedcaffe.simulation.rounds.state import ServerState, Submissions
from layers.loading.plugins import is_built_in


class Cohort(NamedTuple):
    sent: Submissions
    traces: list[tuple[Task, np.ndarray]]
    state: ServerState
    """With what the adversary has learned, and what the participants keep."""
    unmoved: list[slice]
    """The spans of weights that nobody's training has moved, and that nothing else may move."""
    attackers: Attackers | None
    """The last who struck."""


class Hooks(NamedTuple):
    """The defences' changes to local training, by participant."""

    honest: Mapping[int, Hook] = {}
    striking: Mapping[int, Hook] = {}
    """Those of the defences that bind attackers too."""


def train_cohort(
    simulation: Simulation, engine: Engine, state: ServerState, hooks: Hooks
) -> Cohort:
    experiment, roster, layout = (
        simulation.experiment,
        simulation.roster,
        simulation.workload.layout,
    )
    span = roster.span(state.round + 1)
    ids = roster.cohort(span)
    reads_gradients = experiment.needs_gradients or experiment.save_updates
    wants_gradients = reads_gradients and span[0] > experiment.warmup.rounds
    total: Submissions | None = None
    struck: Attackers | None = None
    traces = []
    unmoved = [layout.entries[key].span for key in layout.resting]
    if not ids:
        nothing = np.zeros((0, layout.size), np.float32)
        gradients = nothing if wants_gradients else None
        total = Submissions(span[-1], np.zeros(0, int), np.zeros(0, bool), nothing, gradients)
    for round in span if ids else ():
        attackers = Attackers(simulation, engine, state, round, ids, hooks.striking)
        state = attackers.plan(state)
        tasks = []
        for row, id in enumerate(ids):
            start = None if total is None else state.weights + total.updates[row]
            task = replace(roster.honest_task(round, id), hook=hooks.honest.get(id))
            tasks.append(replace(task, gradients=wants_gradients, start=start))
        clients = Clients(simulation, state, tasks)
        tasks = clients.first_tasks(following=~attackers.poisoning_rows)
        on_device = _stays_on_device(experiment, attackers.sending) and not clients.needs_host
        local = LocalTraining(engine, state.weights, layout.parameters)
        trained = local.of_cohort(tasks, attackers, on_device)
        state = clients.finish(trained, local.train)
        traces += local.traces
        unmoved = [span for span in unmoved if not trained.updates[:, span].any()]
        sent = Submissions(round, np.array(ids), attackers.rows, trained.updates, trained.gradients)
        state = attackers.after_training(state, sent)
        state = attackers.send(state, sent)
        struck = attackers if attackers.rows.any() else struck
        total = sent if total is None else _added(sent, total)
    assert total is not None
    return Cohort(total, traces, state, unmoved, struck)


def honest_updates(simulation: Simulation, engine: Engine, state: ServerState) -> np.ndarray:
    """What the next cohort would send if nobody struck, and no defence changed its training."""
    roster, layout = simulation.roster, simulation.workload.layout
    span = roster.span(state.round + 1)
    ids = roster.cohort(span)
    updates = np.zeros((len(ids), layout.size), np.float32)
    for round in span:
        tasks = [roster.honest_task(round, id) for id in ids]
        tasks = [replace(task, start=state.weights + row) for task, row in zip(tasks, updates)]
        updates += as_honest(simulation, engine, state, tasks)
    return updates


def _added(sent: Submissions, earlier: Submissions) -> Submissions:
    sent.updates[...] += earlier.updates
    if sent.gradients is not None:
        sent.gradients[...] += earlier.gradients
    return replace(sent, striking=sent.striking | earlier.striking)


def _stays_on_device(experiment: ExperimentSettings, sending: Sending) -> bool:
    """Whether everything that reads the round's updates can read them there."""
    readers: list[Defence | Sending] = [*experiment.defences.values(), sending]
    return (
        all(is_built_in(reader) and reader.reads_on_device for reader in readers)
        and experiment.local_rounds == 1
        and not experiment.save_updates
    )
