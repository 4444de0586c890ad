"""Local training on a GPU: participants side by side, each replaying CUDA graphs on its own stream.

One participant's step is too small to fill a GPU, and Python takes longer to launch it than the GPU
to run it. A lane holds one participant at a time in tensors that never move, so a whole pass is one
launch. Every lane runs the same kernels, so an update does not depend on the rest of the cohort.

On the CPU the same code runs in turn, without streams or graphs, which is how it is tested there.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.device.packing import Aligned
from fedcaffe.engines.pytorch.training.batch_plan import BatchPlan, plan_for
from fedcaffe.engines.pytorch.training.learner import Finished, Learner, multipliers
from fedcaffe.engines.pytorch.training.objective import Objective, StampTerms
from fedcaffe.engines.tasks import Task
from fedcaffe.nets.solver import ADAM_W
from fedcaffe.nets.workload import Workload

_PAGE = 256
"""Passes whose batches are sent to the device together."""


class _PassKind(NamedTuple):
    """All that tells one graph from another."""

    padded: bool
    poisoned: bool
    first: bool
    step_passes: int
    """If the solver's step follows in the same graph, how many passes it averages; else 0."""
    summing: bool


class _Graphs:
    """Runs a piece of work the first time, captures it, and replays it from then on."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool = None if self.stream is None else torch.cuda.graph_pool_handle()
        self._captured: dict[_PassKind, torch.cuda.CUDAGraph] = {}

    def play(self, kind: _PassKind, work: Callable[[], None]) -> None:
        if kind in self._captured:
            self._captured[kind].replay()
            return
        work()
        if self.stream is not None:
            # As `torch.cuda.graph` does: the graph's own pool cannot reuse what the warm-up freed.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                work()
            finally:
                graph.capture_end()
            self._captured[kind] = graph


class _Lane:
    def __init__(
        self,
        workload: Workload,
        objective: Objective,
        learner: Learner,
        size: int,
        device: torch.device,
    ) -> None:
        self._workload, self._objective, self._learner = workload, objective, learner
        self._size, self._device = size, device
        self.graphs = _Graphs(device)
        self._blobs = learner.blobs()
        # A record is a pass's indices, its moves, its count of real images, and the step's rate.
        self._page = torch.zeros((_PAGE, 2 * size + 2), dtype=torch.int64, device=device)
        self._record = torch.zeros_like(self._page[:1])
        self._rate = self._record.view(torch.float32)[0, -1]
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._measured = torch.zeros((_PAGE, 2), device=device)
        self._positions = torch.arange(size, device=device)
        self._masks = objective.new_masks(size)
        self._stamp: StampTerms = ()

    def train(
        self, task: Task, plan: BatchPlan, weights: Tensor, measured: Tensor
    ) -> Iterator[None]:
        """Launch the task, yielding after each pass, whose loss and score go in `measured`."""
        self._learner.begin(task, weights)
        self._set_stamp(task)
        generator = self._masks and torch.Generator(self._device)
        if generator:
            generator.manual_seed(task.seed(self._workload.seed))
        # A hook is anyone's code, and Adam's step depends on its number.
        captures_step = task.hook is None and self._workload.rule.type not in ("Adam", ADAM_W)
        counts = self._paged(plan, measured)
        for step, passes in enumerate(plan.passes):
            self._learner.drop_momentum(step)
            for repeat in range(passes):
                count = next(counts)
                if generator:
                    self._objective.draw_masks([mask[:count] for mask in self._masks], generator)
                step_passes = passes if captures_step and repeat == passes - 1 else 0
                poisoned = task.part is not None
                kind = _PassKind(
                    count < self._size, poisoned, not repeat, step_passes, task.gradients
                )
                self.graphs.play(kind, partial(self._pass, kind))
                yield
            if not captures_step:
                self._learner.step(step, passes, self._rate)
        next(counts, None)

    def results(self) -> tuple[Tensor, Tensor | None]:
        return self._learner.results()

    def _set_stamp(self, task: Task) -> None:
        stamp = self._objective.stamp(task)
        self._stamp = self._stamp or tuple(map(torch.empty_like, stamp))
        for place, values in zip(self._stamp, stamp):
            place.copy_(values)

    def _paged(self, plan: BatchPlan, measured: Tensor) -> Iterator[int]:
        """Each pass's count of images, with its record ready at the cursor."""
        records = np.column_stack([plan.indices, plan.moves, plan.counts, plan.counts])
        records.view(np.float32)[:, -1] = np.repeat(plan.rates, plan.passes)
        for start in range(0, len(records), _PAGE):
            page = records[start : start + _PAGE]
            self._page[: len(page)].copy_(devices.pinned(page, self._device), non_blocking=True)
            self._cursor.zero_()
            yield from plan.counts[start : start + _PAGE].tolist()
            measured[start : start + len(page)] = self._measured[: len(page)]

    def _pass(self, kind: _PassKind) -> None:
        size, objective = self._size, self._objective
        record = torch.index_select(self._page, 0, self._cursor, out=self._record)[0]
        batch = objective.data.batch(record[:size], record[size : 2 * size])
        rows = (self._positions < record[2 * size]).float() if kind.padded else None
        stamp = self._stamp if kind.poisoned else ()
        with devices.autocast(self._device, self._workload.precision):
            loss, right = objective(self._blobs.params, batch, stamp, self._masks, rows)
        self._blobs.add_gradients(loss, kind.first)
        self._measured.index_copy_(0, self._cursor, torch.stack([loss.detach(), right])[None])
        self._cursor += 1
        if kind.step_passes:
            self._learner.step(0, kind.step_passes, self._rate)


class Lanes:
    def __init__(self, workload: Workload, device: torch.device, count: int) -> None:
        self._workload, self._device, self.count = workload, device, count
        self._target = target = devices.Target.of(workload, device, in_lanes=True)
        self._objective = Objective(workload, target)
        self.can_run, self.is_plain = self._objective.stays_on_device(), self._objective.is_plain
        self._packing = Aligned(workload, device, channels_last=not target.planar)
        self._multipliers = multipliers(self._packing, device)
        source = self._objective.data.source
        held = max(map(len, source.shares))
        self._size = min(workload.train.data.batch_size, held)
        self._lanes: list[_Lane] = []

    def resize(self, count: int) -> None:
        """Free the lanes there are, and use no more than `count` from now on."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._lanes, self.count = [], count

    def _new_lane(self) -> _Lane:
        workload, device = self._workload, self._device
        learner = Learner(workload.rule, self._packing, self._multipliers, self._target)
        return _Lane(workload, self._objective, learner, self._size, device)

    def run(self, tasks: Sequence[Task], weights: Tensor) -> Finished:
        count = min(self.count, len(tasks))
        self._lanes += [self._new_lane() for _ in range(count - len(self._lanes))]
        lanes, packed = self._lanes[:count], self._packing.pack(weights)
        updates = weights.new_empty((len(tasks), len(weights)))
        gradients = torch.empty_like(updates) if tasks[0].gradients else None
        longest = max(sum(task.passes(self._workload.rule.iter_size)) for task in tasks)
        measured = weights.new_zeros((len(tasks), longest, 2))
        plans: dict[int, BatchPlan] = {}
        waiting = iter(sorted(range(len(tasks)), key=lambda row: -tasks[row].steps))

        def work(lane: _Lane) -> Iterator[None]:
            for row in waiting:
                source = self._objective.data.source
                plans[row] = plan_for(tasks[row], source, self._workload.rule, self._size)
                yield from lane.train(tasks[row], plans[row], packed, measured[row])
                update, summed = lane.results()
                updates[row] = update
                if gradients is not None and summed is not None:
                    gradients[row] = summed

        _take_turns([(lane.graphs.stream, work(lane)) for lane in lanes])
        return Finished(updates, gradients, _traces(measured, plans))


def _take_turns(workers: list[tuple[Any, Iterator[None]]]) -> None:
    """Advance each worker in turn, on its stream, between what came before and what comes after."""
    streams = [stream for stream, _ in workers if stream is not None]
    main = torch.cuda.current_stream() if streams else None
    for stream in streams:
        stream.wait_stream(main)
    try:
        while workers:
            unfinished = []
            for stream, worker in workers:
                if stream is not None:
                    torch.cuda.set_stream(stream)
                if list(itertools.islice(worker, 1)):
                    unfinished.append((stream, worker))
            workers = unfinished
    finally:
        if main is not None:
            torch.cuda.set_stream(main)
            for stream in streams:
                main.wait_stream(stream)


def _traces(measured: Tensor, plans: dict[int, BatchPlan]) -> Tensor:
    """The last pass of each step."""
    by_pass = measured.cpu().numpy()
    steps = max(len(plan.passes) for plan in plans.values())
    traces = np.zeros((len(plans), steps, 3), np.float32)
    for row, plan in plans.items():
        last = np.cumsum(plan.passes) - 1
        traces[row, : len(last)] = np.column_stack([by_pass[row, last], plan.counts[last]])
    return torch.from_numpy(traces)
