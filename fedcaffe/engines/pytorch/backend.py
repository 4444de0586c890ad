"""The torch engine as a worker sees it: picks how to train, and fits it to the device's memory."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from fedcaffe.engines.pytorch import devices, matrices
from fedcaffe.engines.pytorch.evaluation import Evaluator
from fedcaffe.engines.pytorch.inspection import Inspector
from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.lanes import Lanes
from fedcaffe.engines.pytorch.learners import Finished
from fedcaffe.engines.pytorch.training import Trainer
from fedcaffe.engines.tasks import Inspection, Request, Task, Trained
from fedcaffe.errors import RunError
from fedcaffe.nets.workload import Workload
from layers.settings import InputError

_LARGEST_STACK = 128
_MOST_LANES = 16
_WIDE_EVALUATION_BYTES = 2**32
_WIDER_FOR_KERNELS = 2
"""Our kernels are so short that calling them shows, on a test batch of the usual size."""


class TorchBackend:
    def __init__(self, workload: Workload, device: torch.device, stack: bool) -> None:
        self._workload, self._device = workload, device
        on_gpu = device.type == "cuda"
        lanes = Lanes(workload, device, _MOST_LANES) if on_gpu and not stack else None
        self._trainer: Any = lanes
        self.stack_size = 1
        if not (lanes and lanes.can_run):
            self._trainer = trainer = Trainer(workload, device, stack)
            self.stack_size = _LARGEST_STACK if trainer.can_stack else 1
        if stack and workload.stack and self.stack_size == 1:
            raise InputError(
                "stack: true needs a net that runs no Python of your own and keeps the rows "
                "of a batch apart, and a trigger that is a stamp; remove the setting"
            )
        self._lone_trainers: dict[tuple[str, ...], Trainer] = {}
        self._inspector = Inspector(workload, device)
        self._evaluator = Evaluator(workload, device)
        self.batch_size = workload.test.data.batch_size
        if (stack or on_gpu) and self._evaluator.batches_are_free():
            self.batch_size *= max(_WIDE_EVALUATION_BYTES // workload.test.activation_bytes(), 1)
        elif devices.Target.of(workload, device).kernels and self._evaluator.batches_are_free():
            self.batch_size *= _WIDER_FOR_KERNELS

    def load(self, weights: np.ndarray) -> None:
        self._weights = torch.tensor(weights, device=self._device)
        self._evaluator_is_current = False

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        with devices.arithmetic(self._device, self._workload.precision):
            trained = self._trained(tasks)
        if on_device:
            return trained
        gradients = None if trained.gradients is None else matrices.on_host(trained.gradients)
        return Trained(matrices.on_host(trained.updates), gradients, trained.traces)

    def _trained(self, tasks: Sequence[Task]) -> Trained:
        """Plain tasks train together, the longest first. Each of the others trains alone."""
        order = sorted(range(len(tasks)), key=lambda index: -tasks[index].steps)
        plain = [index for index in order if self._trainer.is_plain(tasks[index])]
        others = sorted(set(order) - set(plain))
        parts = [self._alone(tasks[index]) for index in others]
        if plain and isinstance(self._trainer, Lanes):
            plain.sort()  # Lanes find their own order, and then no row has to move.
            parts.append(self._in_lanes([tasks[index] for index in plain]))
        else:
            parts += self._in_stacks([tasks[index] for index in plain])
        return Trained.joined(parts, others + plain, torch.stack)

    def _alone(self, task: Task) -> Trained:
        if task.taps not in self._lone_trainers:
            self._lone_trainers[task.taps] = Trainer(self._workload, self._device, False, task.taps)
        return _with_traces([task], self._lone_trainers[task.taps].run([task], self._weights))

    def _in_lanes(self, tasks: Sequence[Task]) -> Trained:
        while True:
            try:
                return _with_traces(tasks, self._trainer.run(tasks, self._weights))
            except RuntimeError as error:
                count = min(self._trainer.count, len(tasks))
                self._trainer.resize(_halved(count, "one participant's batch", error))

    def _in_stacks(self, tasks: Sequence[Task]) -> list[Trained]:
        waiting, parts = list(tasks), []
        while waiting:
            stack = waiting[: self.stack_size]
            try:
                parts.append(_with_traces(stack, self._trainer.run(stack, self._weights)))
                del waiting[: len(stack)]
            except RuntimeError as error:
                self.stack_size = _halved(len(stack), "one participant's batch", error)
        return parts

    def logits(self, request: Request) -> np.ndarray:
        if not self._evaluator_is_current:
            self._evaluator.load(self._weights)
            self._evaluator_is_current = True
        while True:
            try:
                with devices.arithmetic(self._device, self._workload.precision):
                    return self._evaluator.logits(request, self.batch_size).cpu().numpy()
            except RuntimeError as error:
                size = min(self.batch_size, len(request.images))
                self.batch_size = _halved(size, "one test image", error)

    def inspect(self, inspection: Inspection) -> list[np.ndarray]:
        with devices.arithmetic(self._device, self._workload.precision):
            return self._inspector.inspect(self._weights, inspection)

    def users_classes(self) -> Sequence[type]:
        runner = self._evaluator.program.runner
        return runner.copies.classes() if runner else ()

    def close(self) -> None:
        if isinstance(self._trainer, Lanes):
            self._trainer.resize(self._trainer.count)
        buffers.release()


def _with_traces(tasks: Sequence[Task], finished: Finished) -> Trained:
    by_task = finished.traces.cpu().double().numpy()
    traces = [trace[: task.steps] for trace, task in zip(by_task, tasks)]
    return Trained(finished.updates, finished.gradients, traces)


def _halved(size: int, least: str, error: RuntimeError) -> int:
    if not devices.is_out_of_memory(error):
        raise error
    if size == 1:
        raise RunError(f"the device's memory cannot hold {least}") from error
    return size // 2
