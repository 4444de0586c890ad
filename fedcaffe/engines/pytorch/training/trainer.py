"""Local training, one participant at a time. Nothing in the loop waits for the device."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.device.devices import upload
from fedcaffe.engines.pytorch.device.packing import packing_for
from fedcaffe.engines.pytorch.graph.planning import PassPlan
from fedcaffe.engines.pytorch.modules.learner import ModuleLearner
from fedcaffe.engines.pytorch.training.batch_plan import plan_for
from fedcaffe.engines.pytorch.training.compiled import CompiledTrainer
from fedcaffe.engines.pytorch.training.learner import Finished, Learner, multipliers
from fedcaffe.engines.pytorch.training.objective import Objective
from fedcaffe.engines.tasks import Task
from fedcaffe.nets.workload import Workload


def trainer_for(
    workload: Workload, device: torch.device, taps: Sequence[str] = ()
) -> Trainer | CompiledTrainer:
    """The fastest that can train the tasks whose `Training.loss` reads these `taps`."""
    trainer = Trainer(workload, device, taps)
    return (None if taps else trainer.compiled()) or trainer


class Trainer:
    """Trains the tasks whose `Training.loss` reads these `taps`."""

    def __init__(self, workload: Workload, device: torch.device, taps: Sequence[str] = ()) -> None:
        self._workload, self._device = workload, device
        self._target = devices.Target.of(workload, device)
        self._objective = Objective(workload, self._target, taps)
        self._packing = packing_for(workload, device)
        self._multipliers = multipliers(self._packing, device)

    def compiled(self) -> CompiledTrainer | None:
        """The same training on compiled steps, if our kernels can do all of the net."""
        workload, program = self._workload, self._objective.program
        if not self._target.kernels or program.runs_users_code:
            return None
        plan = PassPlan(workload.train, program, self._packing.learned)
        if not plan.is_possible():
            return None
        return CompiledTrainer(workload, self._target, self._objective, plan)

    def run(self, task: Task, weights: Tensor) -> Finished:
        """Train a task from `weights`, or from its own start."""
        workload, device, objective = self._workload, self._device, self._objective
        devices.seed(device, task.seed(workload.seed))
        source = objective.data.source
        held = len(source.held(task.participant, task.training_set))
        plan = plan_for(task, source, workload.rule, min(workload.train.data.batch_size, held))
        batches = zip(upload(plan.indices, device), upload(plan.moves, device), plan.counts)
        rates = upload(np.array(plan.rates, np.float32), device)
        extra = [
            upload(values.astype(np.float32), device) for values in task.training_set.extra or ()
        ]
        stamp = objective.stamp(task)
        learner = self._learner()
        learner.begin(task, self._packing.pack(weights))
        blobs = learner.blobs()
        trace = weights.new_zeros((task.steps, 3))
        for step, passes in enumerate(plan.passes):
            for repeat in range(passes):
                indices, moves, count = next(batches)
                batch = objective.data.batch(indices[:count], moves[:count], extra)
                with devices.autocast(device, workload.precision):
                    loss, right = objective(blobs.params, batch, stamp, task=task)
                blobs.add_gradients(loss, first=not repeat)
            trace[step, 0], trace[step, 1] = loss.detach(), right
            learner.drop_momentum(step)
            learner.step(step, passes, rates[step])
        trace[:, 2] = upload(plan.counts[np.cumsum(plan.passes) - 1], device)
        update, gradient = learner.results()
        return Finished(update[None], None if gradient is None else gradient[None], trace[None])

    def _learner(self) -> Learner:
        rule, program = self._workload.rule, self._objective.program
        program.restore_layers()
        if program.runner:
            return ModuleLearner(rule, self._packing, self._target, program.runner)
        return Learner(rule, self._packing, self._multipliers, self._target)
