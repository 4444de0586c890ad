"""What a plain loop needs to repeat one participant's training."""

from itertools import islice

import torch


def first_task(simulation):
    return simulation.roster.honest_task(1, 0)


def first_batches(simulation):
    task, source = first_task(simulation), simulation.source
    batches = source.batches(task.participant, task.round)
    return [source.examples(batch) for batch in islice(batches, task.steps)]


def first_update(simulation, engine, weights=None):
    """The state before it, and its update, as tensors by name."""
    weights = simulation.initial_weights() if weights is None else weights
    (update,) = engine.train(weights, [first_task(simulation)]).updates
    states = map(simulation.workload.state_dict, (weights, update))
    return [{name: torch.tensor(each) for name, each in state.items()} for state in states]
