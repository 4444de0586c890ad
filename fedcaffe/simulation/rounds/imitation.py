"""Updates like honest ones, which attackers train on the data that they hold."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Task
from fedcaffe.nets.spec import require
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.clients import Clients
from fedcaffe.simulation.rounds.local import LocalTraining
from fedcaffe.simulation.rounds.state import ServerState
from layers.draws import keyed_random


def clean_updates(
    simulation: Simulation,
    engine: Engine,
    state: ServerState,
    round: int,
    strikers: Sequence[int],
    count: int,
) -> np.ndarray:
    """So many updates: the strikers', then other attackers', then invented participants'."""
    require(count >= 0, f"clean_updates needs a count from 0, not {count}")
    roster = simulation.roster
    random = keyed_random(simulation.experiment.seed, "imitation", round)
    resting = [each.id for each in roster.attackers if each.id not in strikers]
    ids = [*strikers, *random.permutation(np.array(resting, int)).tolist()]
    tasks = [roster.honest_task(round, id) for id in ids[:count]]
    updates = [as_honest(simulation, engine, state, tasks)]
    if invented := [_invented(simulation, round, ids, random) for _ in range(count - len(ids))]:
        rows = engine.train(state.weights, invented).updates
        rows[:, simulation.private_columns] = 0
        updates.append(rows)
    return np.concatenate(updates)


def as_honest(
    simulation: Simulation, engine: Engine, state: ServerState, tasks: Sequence[Task]
) -> np.ndarray:
    """What these tasks would send under the run's client. No participant's state changes."""
    layout = simulation.workload.layout
    if not tasks:
        return np.zeros((0, layout.size), np.float32)
    clients = Clients(simulation, state, tasks)
    local = LocalTraining(engine, state.weights, layout.parameters)
    trained = local.train(clients.first_tasks(following=np.ones(len(tasks), bool)))
    clients.finish(trained, local.train)
    return np.asarray(trained.updates)


def _invented(
    simulation: Simulation, round: int, ids: Sequence[int], random: np.random.RandomState
) -> Task:
    """Training on the attackers' images, with one attacker's class counts under other labels."""
    source = simulation.source
    held = np.concatenate([source.shares[id] for id in ids])
    classes, members = np.unique(source.labels[held], return_inverse=True)
    like = source.labels[source.shares[random.choice(ids)]]
    counts = random.permutation((like[:, None] == classes).sum(axis=0))
    drawn = [random.choice(held[members == index], size) for index, size in enumerate(counts)]
    examples = source.examples_of(np.concatenate(drawn))
    return simulation.roster.task_on(round, examples, simulation.experiment.local_epochs)
