"""A cohort's local training, up to what it sends."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, NamedTuple

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.attacks.base import Sending
from fedcaffe.methods.attacks.sending import Bounded, Plain, Replace, Scale
from fedcaffe.methods.defences import ON_DEVICE
from fedcaffe.methods.training import Hook
from fedcaffe.simulation.attack import Attackers
from fedcaffe.simulation.local import LocalTraining
from fedcaffe.simulation.setup import Simulation
from fedcaffe.simulation.state import ServerState, Submissions


class Cohort(NamedTuple):
    sent: Submissions
    traces: list[tuple[Task, np.ndarray]]
    state: ServerState
    """With what the adversary has learned."""
    unmoved: list[slice]
    """The spans of weights that nobody's training has moved, and that nothing else may move."""


def train_cohort(
    simulation: Simulation, engine: Engine, state: ServerState, hooks: Mapping[int, Hook]
) -> Cohort:
    """`hooks` are the defence's, for those that obey it."""
    experiment, roster = simulation.experiment, simulation.roster
    span = roster.span(state.round + 1)
    ids = roster.cohort(span)
    reads_gradients = experiment.defence.needs_gradients or experiment.save_updates
    wants_gradients = reads_gradients and span[0] > experiment.warmup.rounds
    total: Submissions | None = None
    traces = []
    unmoved = list(simulation.workload.layout.resting)
    for round in span:
        attackers = Attackers(simulation, engine, state, round, ids)
        state = attackers.plan(state)
        tasks = []
        for row, id in enumerate(ids):
            start = None if total is None else state.weights + total.updates[row]
            task = replace(roster.honest_task(round, id), hook=hooks.get(id))
            tasks.append(replace(task, gradients=wants_gradients, start=start))
        local = LocalTraining(engine, state.weights, simulation.workload.layout.parameters)
        trained = local.of_cohort(tasks, attackers, _stays_on_device(experiment, attackers.sending))
        traces += local.traces
        unmoved = [span for span in unmoved if not trained.updates[:, span].any()]
        sent = Submissions(round, np.array(ids), attackers.rows, trained.updates, trained.gradients)
        state = attackers.after_training(state, sent)
        attackers.send(sent)
        total = sent if total is None else _added(sent, total)
    assert total is not None
    return Cohort(total, traces, state, [*unmoved, *simulation.workload.layout.fixed])


def _added(sent: Submissions, earlier: Submissions) -> Submissions:
    sent.updates[...] += earlier.updates
    if sent.gradients is not None:
        sent.gradients[...] += earlier.gradients
    return replace(sent, striking=sent.striking | earlier.striking)


def _stays_on_device(experiment: ExperimentSettings, sending: Sending) -> bool:
    """Whether everything that reads the round's updates can read them there."""
    return (
        type(experiment.defence) in ON_DEVICE
        and type(sending) in (Plain, Scale, Replace, Bounded)
        and experiment.local_rounds == 1
        and not experiment.save_updates
    )
