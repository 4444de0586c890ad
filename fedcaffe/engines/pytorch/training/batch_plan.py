"""All that one task will need, worked out on the host before its first step."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from fedcaffe.engines.tasks import RATE_DROP, Task
from fedcaffe.nets.solver import Rule
from layers.data.batches import Source


class BatchPlan(NamedTuple):
    """A row for each pass. A short batch is padded with its own images."""

    indices: np.ndarray
    moves: np.ndarray
    counts: np.ndarray
    """How many images of each batch are real."""
    passes: list[int]
    """For each step."""
    rates: list[float]


def plan_for(task: Task, source: Source, rule: Rule, size: int) -> BatchPlan:
    passes = task.passes(rule.iter_size)
    shape = (sum(passes), size)
    indices, moves = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    counts = np.zeros(len(indices), np.int64)
    batches = source.batches(task.participant, task.round, task.training_set)
    for row, batch in enumerate(itertools.islice(batches, len(indices))):
        counts[row] = count = len(batch.indices)
        padded = slice(None) if count == size else np.arange(size) % count
        indices[row], moves[row] = batch.indices[padded], batch.moves[padded]
    return BatchPlan(indices, moves, counts, passes, rates_of(task, rule))


def rates_of(task: Task, rule: Rule) -> list[float]:
    """The learning rate of each step."""
    return [rate * task.rate_factor for rate in _rates(task, rule)]


def _rates(task: Task, rule: Rule) -> list[float]:
    if task.schedule is None:
        return rule.rates(task.steps)
    return [task.schedule.rate * RATE_DROP ** task.schedule.stage(s) for s in range(task.steps)]
