"""Local training: one participant at a time, or a stack of them as one computation.

In a stack, short batches are padded and masked, and tasks come longest first, so that those still
training are always the first rows. Nothing in the loop waits for the device.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch import devices
from fedcaffe.engines.pytorch.devices import upload
from fedcaffe.engines.pytorch.learners import Finished, Learners, Trainable, multipliers
from fedcaffe.engines.pytorch.modules.learner import ModuleLearner
from fedcaffe.engines.pytorch.objective import Objective, Stamp
from fedcaffe.engines.pytorch.packing import packing_for
from fedcaffe.engines.pytorch.scripts import script_for
from fedcaffe.engines.tasks import Task
from fedcaffe.nets.workload import Workload


class _Feed(NamedTuple):
    """The tasks' scripts side by side, on the device."""

    indices: Tensor  # (steps, passes, tasks, batch)
    moves: Tensor
    rows: Tensor
    counts: np.ndarray  # (steps, passes, tasks); 0 where a task has no such pass
    rates: Tensor  # (steps, tasks, 1)
    stamps: Stamp
    masks: list[Tensor]
    generators: list[torch.Generator]
    extra: list[Tensor]
    """The extra images and labels of a task that trains alone."""


class Trainer:
    def __init__(
        self, workload: Workload, device: torch.device, stack: bool = True, taps: Sequence[str] = ()
    ) -> None:
        self._workload, self._device = workload, device
        self._target = devices.Target.of(workload, device, alone=not stack)
        self._objective = Objective(workload, self._target, taps)
        self.can_stack = stack and self._objective.stays_on_device()
        self.is_plain = self._objective.is_plain
        self._packing = packing_for(workload.layout, device)
        self._multipliers = multipliers(self._packing, device)

    def run(self, tasks: Sequence[Task], weights: Tensor) -> Finished:
        """Train tasks, longest first, from `weights` or from their own."""
        workload, device = self._workload, self._device
        devices.seed(device, tasks[0].seed(workload.seed))
        feed = self._feed(tasks)
        learners = self._learners(len(tasks))
        learners.begin(tasks, self._packing.pack(weights))
        alone = lru_cache(maxsize=None)(learners.blobs)
        stacked = lru_cache(maxsize=1)(lambda count: learners.blobs(slice(count)))
        traces = weights.new_zeros((len(tasks), len(feed.counts), 3))
        for step, counts in enumerate(feed.counts):
            passes = [int(count) for count in np.count_nonzero(counts, axis=0) if count]
            for repeat in range(max(passes)):
                rows = np.flatnonzero(counts[repeat]).tolist()
                self._draw_masks(feed, rows, counts[repeat])
                if len(rows) > 1 and rows[-1] == len(rows) - 1:
                    self._pass(stacked(len(rows)), feed, (step, repeat, slice(len(rows))), traces)
                    continue
                for row in rows:
                    self._pass(alone(row), feed, (step, repeat, row), traces, tasks[row])
            learners.drop_momentum(step)
            learners.step(step, passes, feed.rates[step, : len(passes)])
        last_passes = np.maximum(np.count_nonzero(feed.counts, axis=1, keepdims=True) - 1, 0)
        images = np.take_along_axis(feed.counts, last_passes, axis=1)[:, 0]
        traces[:, :, 2] = upload(images.T, device)
        return Finished(*learners.results(), traces)

    def _learners(self, count: int) -> Learners:
        rule, program = self._workload.rule, self._objective.program
        program.restore_layers()
        if program.runner:
            return ModuleLearner(rule, self._packing, self._target, program.runner)
        return Learners(rule, self._packing, self._multipliers, count, self._target)

    def _feed(self, tasks: Sequence[Task]) -> _Feed:
        workload, device, source = self._workload, self._device, self._objective.data.source
        held = max(len(source.held(task.participant, task.holding)) for task in tasks)
        size = min(workload.train.data.batch_size, held)
        scripts = [script_for(task, source, workload.rule, size) for task in tasks]
        shape = (tasks[0].steps, max(max(script.passes) for script in scripts), len(tasks))
        indices, moves = np.zeros((*shape, size), np.int64), np.zeros((*shape, size), np.int64)
        counts, rates = np.zeros(shape, np.int64), np.zeros((shape[0], len(tasks), 1), np.float32)
        for row, script in enumerate(scripts):
            steps, repeats = np.nonzero(np.arange(shape[1]) < np.array(script.passes)[:, None])
            indices[steps, repeats, row], moves[steps, repeats, row] = script.indices, script.moves
            counts[steps, repeats, row] = script.counts
            rates[: len(script.rates), row, 0] = script.rates
        rows = (np.arange(size) < counts[..., None]).astype(np.float32)
        stamps = tuple(upload(values, device) for values in self._objective.stamps(tasks))
        masks = self._objective.new_masks(len(tasks), size) if self.can_stack else []
        seeds = [task.seed(workload.seed) for task in tasks] if masks else []
        return _Feed(
            upload(indices, device),
            upload(moves, device),
            upload(rows, device),
            counts,
            upload(rates, device),
            stamps,
            masks,
            [torch.Generator(device).manual_seed(seed) for seed in seeds],
            [upload(values.astype(np.float32), device) for values in tasks[0].holding.extra or ()],
        )

    def _draw_masks(self, feed: _Feed, rows: Sequence[int], counts: np.ndarray) -> None:
        for row in rows if feed.masks else ():
            own = [mask[row, : counts[row]] for mask in feed.masks]
            self._objective.draw_masks(own, feed.generators[row])

    def _pass(
        self,
        blobs: Trainable,
        feed: _Feed,
        place: tuple[int, int, int | slice],
        traces: Tensor,
        task: Task | None = None,
    ) -> None:
        """Add one batch's gradients, for one row or for the first few."""
        step, repeat, rows = place
        real = slice(int(feed.counts[place]) if isinstance(rows, int) else None)
        indices, moves = feed.indices[place][real], feed.moves[place][real]
        batch = self._objective.data.batch(indices, moves, feed.extra)
        stamp = tuple(values[rows] for values in feed.stamps)
        masks = [mask[rows][real] for mask in feed.masks]
        with devices.autocast(self._device, self._workload.precision):
            if isinstance(rows, int):
                loss, right = self._objective(blobs.params, batch, stamp, masks, task=task)
            else:
                stacked = torch.func.vmap(self._objective.__call__)
                loss, right = stacked(blobs.params, batch, stamp, masks, feed.rows[place])
        blobs.add_gradients(loss, first=not repeat)
        traces[rows, step, 0], traces[rows, step, 1] = loss.detach(), right
