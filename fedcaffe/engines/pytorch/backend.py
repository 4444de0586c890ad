"""The torch engine as a worker sees it: picks how to train, and fits it to the device's memory."""

from __future__ import annotations

from contextlib import nullcontext
from typing import ContextManager, NoReturn, Sequence

import numpy as np
import torch

from fedcaffe.engines.pytorch.device import devices, matrices
from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.scoring.evaluation import Evaluator
from fedcaffe.engines.pytorch.scoring.inspection import Inspector
from fedcaffe.engines.pytorch.training.compiled import CompiledTrainer
from fedcaffe.engines.pytorch.training.lanes import Lanes
from fedcaffe.engines.pytorch.training.learner import Finished
from fedcaffe.engines.pytorch.training.trainer import Trainer, trainer_for
from fedcaffe.engines.tasks import Inspection, Request, Task, Trained
from fedcaffe.errors import RunError
from fedcaffe.nets.workload import Workload

_MOST_LANES = 16
_WIDE_EVALUATION_BYTES = 2**32
_WIDER_FOR_KERNELS = 2
"""Our kernels are so short that calling them shows, on a test batch of the usual size."""
_KERNEL_EVALUATION_BYTES = 2**27
_FEWEST_IMAGES = 48


class TorchBackend:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        on_gpu = device.type == "cuda"
        lanes = Lanes(workload, device, _MOST_LANES) if on_gpu else None
        self._lanes = lanes if lanes and lanes.can_run else None
        # By the taps of their tasks. Without lanes, the first is made now, so that it fails now.
        self._trainers: dict[tuple[str, ...], Trainer | CompiledTrainer] = {}
        if self._lanes is None:
            self._trainers[()] = trainer_for(workload, device)
        self._inspector = Inspector(workload, device)
        self._evaluator = Evaluator(workload, device)
        self.batch_size = workload.test.data.batch_size
        if on_gpu and self._evaluator.batches_are_free():
            self.batch_size *= max(_WIDE_EVALUATION_BYTES // workload.test.activation_bytes(), 1)
        elif devices.Target.of(workload, device).kernels and self._evaluator.batches_are_free():
            fitting = _KERNEL_EVALUATION_BYTES * self.batch_size // workload.test.activation_bytes()
            self.batch_size = min(
                self.batch_size * _WIDER_FOR_KERNELS, max(fitting, _FEWEST_IMAGES)
            )

    def load(self, weights: np.ndarray) -> None:
        self._weights = torch.tensor(weights, device=self._device)
        self._evaluator.unload()

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        self._evaluator.unload()  # Its filters may lie in buffers that a compiled step overwrites.
        with devices.arithmetic(self._device, self._workload.precision):
            trained = self._trained(tasks)
        if on_device:
            return trained
        gradients = None if trained.gradients is None else matrices.on_host(trained.gradients)
        return Trained(matrices.on_host(trained.updates), gradients, trained.traces)

    def _trained(self, tasks: Sequence[Task]) -> Trained:
        """Plain tasks train in the lanes, if there are any. Each of the others trains alone."""
        lanes = self._lanes
        plain = [index for index, task in enumerate(tasks) if lanes and lanes.is_plain(task)]
        others = [index for index in range(len(tasks)) if index not in plain]
        parts = [self._alone(tasks[index]) for index in others]
        if lanes and plain:
            parts.append(self._in_lanes(lanes, [tasks[index] for index in plain]))
        return Trained.joined(parts, others + plain, torch.stack)

    def _alone(self, task: Task) -> Trained:
        if task.taps not in self._trainers:
            self._trainers[task.taps] = trainer_for(self._workload, self._device, task.taps)
        try:
            return with_traces([task], self._trainers[task.taps].run(task, self._weights))
        except RuntimeError as error:
            refuse(error, "one participant's batch")

    def _in_lanes(self, lanes: Lanes, tasks: Sequence[Task]) -> Trained:
        while True:
            try:
                return with_traces(tasks, lanes.run(tasks, self._weights))
            except RuntimeError as error:
                count = min(lanes.count, len(tasks))
                lanes.resize(_halved(count, "one participant's batch", error))

    def logits(self, request: Request) -> np.ndarray:
        if not self._evaluator.is_loaded:
            with self._borrowing():
                self._evaluator.load(self._weights)
        while True:
            try:
                with devices.arithmetic(self._device, self._workload.precision), self._borrowing():
                    return self._evaluator.logits(request, self.batch_size).cpu().numpy()
            except RuntimeError as error:
                size = min(self.batch_size, len(request.images))
                self.batch_size = _halved(size, "one test image", error)

    def _borrowing(self) -> ContextManager[None]:
        """Scoring uses the buffers of compiled steps, so that a worker does not hold two sets."""
        trainer = self._trainers.get(())
        if isinstance(trainer, CompiledTrainer):
            return buffers.taken_from(trainer.arena)
        return nullcontext()

    def inspect(self, inspection: Inspection) -> list[np.ndarray]:
        with devices.arithmetic(self._device, self._workload.precision):
            return self._inspector.inspect(self._weights, inspection)

    def users_classes(self) -> Sequence[type]:
        runner = self._evaluator.program.runner
        return runner.classes if runner else ()

    def close(self) -> None:
        if self._lanes:
            self._lanes.resize(self._lanes.count)
        buffers.release()


def with_traces(tasks: Sequence[Task], finished: Finished) -> Trained:
    by_task = finished.traces.cpu().double().numpy()
    traces = [trace[: task.steps] for trace, task in zip(by_task, tasks)]
    return Trained(finished.updates, finished.gradients, traces)


def _halved(size: int, least: str, error: RuntimeError) -> int:
    """The size to try next, after an error that may be a lack of memory."""
    if size == 1 or not devices.is_out_of_memory(error):
        refuse(error, least)
    return size // 2


def refuse(error: RuntimeError, least: str) -> NoReturn:
    if devices.is_out_of_memory(error):
        raise RunError(f"the device's memory cannot hold {least}") from error
    raise error
