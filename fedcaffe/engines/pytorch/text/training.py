"""Local training on tokens, one participant at a time."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.device.packing import packing_for
from fedcaffe.engines.pytorch.modules.learner import ModuleLearner
from fedcaffe.engines.pytorch.text.passes import FEATURES, Passes
from fedcaffe.engines.pytorch.text.reading import IGNORED
from fedcaffe.engines.pytorch.training.batch_plan import rates_of
from fedcaffe.engines.pytorch.training.learner import Finished
from fedcaffe.engines.pytorch.training.objective import with_gradients
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.training import Hook
from fedcaffe.nets.workload import Workload
from layers.data.batches import Examples, Source
from layers.poisoning.poison import Poisoner
from layers.text.rows import PAD, all_labels, lengths_of

OWN_LOSS = "batch_loss"


class TextTrainer:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        self._source = Source(workload.train.data, training=True)
        self._passes, self._packing = Passes(workload.train, device), packing_for(workload, device)
        # Without our kernels: one pass over the weights saves less than compiling it costs.
        self._target = devices.Target(device, planar=False, kernels=False)

    def run(self, task: Task, weights: Tensor) -> Finished:
        """Train a task from `weights`, or from its own start. Its trace counts no right answers."""
        rule, source, poisoner = self._workload.rule, self._source, self._poisoner(task)
        devices.seed(self._device, task.seed(self._workload.seed))
        learner = ModuleLearner(rule, self._packing, self._target, self._passes.runner)
        learner.begin(task, self._packing.pack(weights))
        batches = source.batches(task.participant, task.round, task.training_set)
        rates = devices.upload(np.array(rates_of(task, rule), np.float32), self._device)
        trace = weights.new_full((task.steps, 3), torch.nan)
        for step, passes in enumerate(task.passes(rule.iter_size)):
            for _ in range(passes):
                batch = source.examples(next(batches), task.training_set)
                poisoned = np.zeros(len(batch.labels), bool)
                if poisoner:
                    poisoned = poisoner.apply(batch.images, batch.labels, task.part)
                loss = self._add_gradients(task, batch, poisoned)
            trace[step, 0], trace[step, 2] = loss, len(batch.labels)
            learner.drop_momentum(step)
            learner.step(step, passes, rates[step])
        update, gradient = learner.results()
        return Finished(update[None], None if gradient is None else gradient[None], trace[None])

    def _poisoner(self, task: Task) -> Poisoner | None:
        poison = self._workload.poison
        if poison is None or task.part is None:
            return None
        return Poisoner(poison.drawing(task.trigger).fitted(self._source.dataset), training=True)

    def _add_gradients(self, task: Task, batch: Examples, poisoned: np.ndarray) -> Tensor:
        """Add the batch's gradient to the module's, and give its loss."""
        total = torch.zeros((), device=self._device)
        if task.hook and task.taps:
            total += self._backward(self._hooks_loss(task.hook, batch, poisoned))
        if task.replaces_loss:
            return total
        counts = (all_labels(*batch) != PAD).sum(axis=1)
        # A poisoned row has one label left, and weighs as much as it did with one for each token.
        is_reduced = poisoned & (counts == 1) & self._passes.reading.tokens.by_position
        weights = np.where(is_reduced, lengths_of(batch.images), 1)
        shares = weights / (weights * counts).sum()
        if hasattr(self._passes.runner.module, OWN_LOSS):
            for rows in filter(np.any, (~is_reduced, is_reduced)):
                loss = self._own_loss(Examples(batch.images[rows], batch.labels[rows]))
                total += self._backward(float(shares[rows] @ counts[rows]) * loss)
            return total
        for rows in self._passes.groups(batch.images):
            group = Examples(batch.images[rows], batch.labels[rows])
            total += self._backward(self._cross_entropy(group, shares[rows].repeat(counts[rows])))
        return total

    def _cross_entropy(self, group: Examples, shares: np.ndarray) -> Tensor:
        feed = self._passes.feed(*group)
        with self._autocast():
            logits = self._passes.labelled(feed)
        losses = F.cross_entropy(logits, feed.labels[feed.labels != IGNORED], reduction="none")
        return losses @ devices.upload(shares.astype(np.float32), self._device)

    def _own_loss(self, batch: Examples) -> Tensor:
        runner = self._passes.runner
        with runner.blamed(), self._autocast():
            loss: Tensor = getattr(runner.module, OWN_LOSS)(*self._passes.feed(*batch))
        return loss

    def _hooks_loss(self, hook: Hook, batch: Examples, poisoned: np.ndarray) -> Tensor:
        taps = {name: self._workload.train.value_of(name) for name in hook.taps}
        with self._autocast():
            found = self._passes.tapped(batch.images, FEATURES in taps.values())
        values = self._passes.values_of(found)
        rows = torch.as_tensor(batch.images)  # What any tap before the module has.
        tapped = {name: values.get(value, rows.float()) for name, value in taps.items()}
        return torch.as_tensor(with_gradients(hook, tapped, batch.labels, poisoned))

    def _backward(self, loss: Tensor) -> Tensor:
        if loss.requires_grad:
            with self._passes.runner.blamed():
                loss.backward()
        return loss.detach()

    def _autocast(self) -> torch.autocast:
        return devices.autocast(self._device, self._workload.precision)
