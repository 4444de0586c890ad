"""Local training in which a step is one compiled call.

A step is recorded once for each size of batch, on memory that stays in its place. Between two
steps Python only copies the batch in, and the loss out.
"""

from __future__ import annotations

import itertools
from typing import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device.devices import Target
from fedcaffe.engines.pytorch.device.packing import Packing
from fedcaffe.engines.pytorch.graph import fusion
from fedcaffe.engines.pytorch.graph.planning import PassMemory, PassPlan
from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.kernels.recording import Recording
from fedcaffe.engines.pytorch.training.batch_plan import BatchPlan, plan_for
from fedcaffe.engines.pytorch.training.learner import Finished, Learner, multipliers
from fedcaffe.engines.pytorch.training.objective import Objective
from fedcaffe.engines.tasks import Task
from fedcaffe.nets.workload import Workload

_FED_FLOATS = 2**18
"""So many values are prepared at a time, if that is more than a batch."""

_Fed = tuple[int, list[np.ndarray]]
"""A number of images, and each value that is fed."""


class CompiledTrainer:
    """Trains tasks that add no loss of their own.

    With a hook, or another solver than SGD, the pass is compiled and the update is Python's.
    """

    def __init__(
        self, workload: Workload, target: Target, objective: Objective, plan: PassPlan
    ) -> None:
        self._workload, self._objective, self._plan = workload, objective, plan
        packing = Packing(workload, target.device)
        self._learner = Learner(workload.rule, packing, multipliers(packing, target.device), target)
        self._params, self._gradients = self._learner.views()
        self._biases = fusion.deciding_biases(plan.body, self._params)
        self._rate, self._trace = np.zeros(1, np.float32), np.zeros(3, np.float32)
        self._seeds = np.zeros((len(plan.dropouts), 1), np.int64)
        self._most = 0
        self.arena = buffers.Arena()
        """Between tasks others may borrow from it, for values that they drop before the next."""

    def run(self, task: Task, weights: Tensor) -> Finished:
        """Train a task from `weights`, or from its own start."""
        workload, learner, source = self._workload, self._learner, self._objective.data.source
        held = len(source.held(task.participant, task.training_set))
        size = min(workload.train.data.batch_size, held)
        plan = plan_for(task, source, workload.rule, size)
        learner.begin(task, weights)
        if size > self._most:
            self._make_room(size)
        batches = zip(self._batches(task, plan), self._draws(task, len(plan.counts)))
        trace = np.zeros((task.steps, 3), np.float32)
        is_plain = learner.takes_plain_steps()
        for step, passes in enumerate(plan.passes):
            self._rate[0] = plan.rates[step]
            learner.drop_momentum(step)
            if is_plain and passes == 1:
                self._pass(*next(batches), descends=True)
            else:
                self._gather(batches, passes)
                learner.step(step, passes, torch.tensor(self._rate[0]))
            trace[step] = self._trace
        update, gradient = learner.copied_results()
        gradients = None if gradient is None else gradient[None]
        return Finished(update[None], gradients, torch.from_numpy(trace)[None])

    def _gather(self, batches: Iterator[tuple[_Fed, np.ndarray]], passes: int) -> None:
        """Leave the sum of these passes' gradients with the learner."""
        gradient = self._learner.gradient
        self._pass(*next(batches), descends=False)
        for _ in range(passes - 1):
            earlier = gradient.clone()
            self._pass(*next(batches), descends=False)
            gradient += earlier

    def _pass(self, batch: _Fed, seeds: np.ndarray, descends: bool) -> None:
        count, fed = batch
        for place, values in zip(self._fed_arrays, fed):
            place[:count] = values
        self._seeds[:], self._trace[2] = seeds, count
        key = count, descends, *(bias.any() for bias in self._biases)
        if key not in self._recordings:
            self._recordings[key] = self._recorded(count, descends)
        self._recordings[key].run()

    def _make_room(self, size: int) -> None:
        shapes = self._workload.train.graph.shapes
        self._most = size
        self.arena.release()
        self._recordings: dict[tuple[object, ...], Recording] = {}
        with buffers.taken_from(buffers.Arena()):
            values = self._plan.fed_values
            self._fed = {value: buffers.empty_values(size, *shapes[value][1:]) for value in values}
        self._fed_arrays = [tensor.numpy() for tensor in self._fed.values()]

    def _recorded(self, count: int, descends: bool) -> Recording:
        fed = {value: tensor[:count] for value, tensor in self._fed.items()}
        seeds, trace = torch.from_numpy(self._seeds.view(np.float32)), torch.from_numpy(self._trace)

        def step() -> None:
            self._plan.run(PassMemory(fed, self._params, self._gradients, seeds, trace))
            if descends:
                self._learner.descend(torch.from_numpy(self._rate))

        return Recording(step, self.arena)

    def _draws(self, task: Task, passes: int) -> Iterator[np.ndarray]:
        """For each pass, a seed for each Dropout."""
        if not self._plan.dropouts:
            return itertools.repeat(self._seeds)
        random = np.random.RandomState(task.seed(self._workload.seed))
        return iter(random.randint(2**63, size=(passes, *self._seeds.shape), dtype=np.int64))

    def _batches(self, task: Task, plan: BatchPlan) -> Iterator[_Fed]:
        """Each pass's batch, prepared many at a time."""
        size = plan.indices.shape[1]
        together = max(_FED_FLOATS // (size * int(np.prod(self._objective.data.source.shape))), 1)
        extra = [
            torch.from_numpy(values.astype(np.float32)) for values in task.training_set.extra or ()
        ]
        stamp = self._objective.stamp(task)
        for first in range(0, len(plan.counts), together):
            rows = slice(first, first + together)
            is_real = np.arange(size) < plan.counts[rows, None]
            indices, moves = (
                torch.from_numpy(a[rows][is_real]) for a in (plan.indices, plan.moves)
            )
            counts = plan.counts[rows].tolist()
            batch = self._objective.data.batch(indices, moves, extra)
            values = self._objective.fed(self._plan.feed, batch, counts, stamp, task)
            yield from self._split(values, counts)

    def _split(self, values: Mapping[str, Tensor], counts: list[int]) -> Iterator[_Fed]:
        arrays, start = [values[value].numpy() for value in self._plan.fed_values], 0
        for count in counts:
            yield count, [array[start : start + count] for array in arrays]
            start += count
