"""Local training: one participant at a time, or a stack of them as one computation.

In a stack, short batches are padded and masked, and tasks come longest first, so that those still
training are always the first rows. Nothing in the loop waits for the device.
"""

from __future__ import annotations

import itertools
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch import devices
from fedcaffe.engines.pytorch.feeding import DeviceData, draw_on_host
from fedcaffe.engines.pytorch.program import Program
from fedcaffe.engines.pytorch.update import clip_factor, new_history, take_step
from fedcaffe.engines.tasks import RATE_DROP, Task
from fedcaffe.model import Model
from fedcaffe.nets.schema import TRAIN
from layers.poison import Poisoner
from layers.triggers import StampTrigger

_MASKED_TYPES = ("BatchNorm", "SoftmaxWithLoss", "EuclideanLoss")


class _Script(NamedTuple):
    """All that the tasks will need, put on the device before the first step."""

    indices: Tensor  # (passes, tasks, batch)
    flips: Tensor
    rows: Tensor
    counts: np.ndarray  # (passes, tasks)
    rates: Tensor  # (steps, tasks, 1)
    stamps: tuple[Tensor, ...]  # keep, add and the poisoned rows, for each task


class Finished(NamedTuple):
    updates: Tensor
    gradients: Tensor | None
    traces: Tensor  # (steps, tasks, 3)


class Trainer:
    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._device, self._side = model, device, model.train
        self._losses = model.train.graph.losses()
        kept = [*self._losses, model.train.logits, model.train.labels]
        self._program = Program(model.train, kept, device, TRAIN)
        self._data = DeviceData(model.train.data, True, device)
        self._poisoner = Poisoner(model.poison, training=True) if model.poison else None
        self._has_stamps = bool(model.poison and isinstance(model.poison.trigger, StampTrigger))
        self._lr_mult, self._decay_mult = map(self._multipliers, ("lr_mult", "decay_mult"))

    def can_stack(self) -> bool:
        shapes, nodes = self._side.graph.shapes, self._program.nodes
        masked = [shapes[node.inputs[0]][0] for node in nodes if node.type in _MASKED_TYPES]
        fillers = [filler.type for node in nodes for filler in node.attrs.get("fillers", ())]
        return (
            self._side.rowwise
            and not self._program.hosts
            and (self._has_stamps or self._poisoner is None)
            and not any(shapes[value] for value in self._losses)
            and set(masked) <= {self._side.data.batch_size}
            and set(fillers) <= {"constant"}
        )

    def _multipliers(self, kind: str) -> Any:
        entries = [e for e in self._model.layout.entries.values() if e.role == "parameter"]
        values = [getattr(entry, kind) for entry in entries]
        if len(set(values)) == 1:
            return values[0]
        sizes = [entry.span.stop - entry.span.start for entry in entries]
        return self._upload(np.repeat(np.array(values, np.float32), sizes))

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values).to(self._device, non_blocking=True)

    def _script(self, tasks: Sequence[Task]) -> _Script:
        rule, size = self._model.rule, self._side.data.batch_size
        size = min(size, max(len(self._data.source.share(task.participant)) for task in tasks))
        shape = (tasks[0].steps * rule.iter_size, len(tasks), size)
        indices, flips = np.zeros(shape, np.int64), np.zeros(shape, bool)
        counts = np.zeros(shape[:2], np.int64)
        rates = np.zeros((tasks[0].steps, len(tasks), 1), np.float32)
        for row, task in enumerate(tasks):
            batches = self._data.source.batches(task.participant, task.round)
            for index, batch in enumerate(itertools.islice(batches, task.steps * rule.iter_size)):
                counts[index, row] = len(batch.indices)
                indices[index, row] = np.resize(batch.indices, size)
                flips[index, row] = np.resize(batch.flips, size)
            rates[: task.steps, row, 0] = self._rates(task)
        rows = (np.arange(size) < counts[..., None]).astype(np.float32)
        uploaded = [self._upload(values) for values in (indices, flips, rows, rates)]
        return _Script(*uploaded[:3], counts, uploaded[3], self._stamps(tasks, size))  # type: ignore[call-arg,arg-type]

    def _rates(self, task: Task) -> list[float]:
        if task.schedule is None:
            return self._model.rule.rates(task.steps)
        return [task.schedule.rate * RATE_DROP ** task.schedule.stage(s) for s in range(task.steps)]

    def _stamps(self, tasks: Sequence[Task], size: int) -> tuple[Tensor, ...]:
        layer, poisoner = self._side.poison_layer, self._poisoner
        if not (layer and poisoner) or all(task.part is None for task in tasks):
            return ()
        poisoned = np.zeros((len(tasks), size), bool)
        poisoned[[task.part is not None for task in tasks], poisoner.rows] = True
        shape = self._side.graph.shapes[layer.inputs[0]][1:]
        terms = [poisoner.terms(shape, task.part or 0) or (np.ones(1),) * 2 for task in tasks]
        return tuple(map(self._upload, (*map(np.stack, zip(*terms)), poisoned)))

    def _forward(
        self,
        params: Mapping[str, Tensor],
        batch: tuple[Tensor, Tensor],
        stamp: tuple[Tensor, ...],
        rows: Tensor | None = None,
        part: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One participant's loss, and how many of its images it got right."""
        program = self._program
        values = dict(zip(self._side.data_layer.outputs, batch))
        for node in program.nodes:
            inputs = [values[value] for value in node.inputs]
            if node.name == program.poison_name:
                outputs = self._poison(inputs[0], inputs[1], stamp, part)
            else:
                outputs = program.apply(node, inputs, params, rows)
            values.update(zip(node.outputs, outputs))
            for value in program.spent[node.name]:
                del values[value]
        loss: Any = sum(weight * values[value].sum() for value, weight in self._losses.items())
        right = (
            values[self._side.logits].flatten(1).argmax(1) == values[self._side.labels].flatten()
        )
        return loss, (right if rows is None else right * rows).sum()

    def _poison(
        self, images: Tensor, labels: Tensor, stamp: tuple[Tensor, ...], part: int | None
    ) -> Sequence[Tensor]:
        if not stamp or self._poisoner is None:
            return images, labels
        keep, add, poisoned = stamp
        poisoned = poisoned[: images.shape[0]]
        if self._has_stamps:
            drawn = images * keep + add
        else:
            rows = self._poisoner.rows
            drawn = images.clone()
            drawn[rows] = draw_on_host(self._poisoner, images[rows], part or 0)
        target = float(self._poisoner.settings.target)
        return (
            torch.where(poisoned[:, None, None, None], drawn, images),
            torch.where(poisoned.reshape(labels.shape), target, labels),
        )

    def _pass(
        self, params: Mapping[str, Tensor], script: _Script, index: int, tasks: Sequence[Task]
    ) -> tuple[Tensor, Tensor]:
        active = len(tasks)
        with devices.autocast(self._device, self._model.precision):
            if active == 1:
                real = (index, 0, slice(int(script.counts[index, 0])))
                batch = self._data.batch(script.indices[real], script.flips[real])
                stamp = tuple(values[0] for values in script.stamps)
                return self._forward(params, batch, stamp, part=tasks[0].part)
            batch = self._data.batch(script.indices[index, :active], script.flips[index, :active])
            stamp = tuple(values[:active] for values in script.stamps)
            stacked = torch.func.vmap(self._forward, randomness="different")
            return stacked(params, batch, stamp, script.rows[index, :active])

    def _views(self, weights: Tensor, gradient: Tensor, active: int) -> tuple[Any, Any, Any]:
        """Each blob as a view of the first rows; those that learn; and their gradients' views."""
        rows: Any = slice(active) if active > 1 else 0
        entries = self._model.layout.entries
        # Through `data`, or autograd would take a moved statistic for a change to every blob.
        params = {key: entry.of(weights[rows]).data for key, entry in entries.items()}
        learned = [key for key, entry in entries.items() if entry.lr_mult]
        leaves = [params[key].requires_grad_() for key in learned]
        return params, leaves, [entries[key].of(gradient[rows]) for key in learned]

    def run(self, tasks: Sequence[Task], weights: Tensor) -> Finished:
        """Train tasks, longest first, from `weights` or from their own."""
        rule, size = self._model.rule, self._model.layout.parameters
        torch.manual_seed(tasks[0].seed(self._model.seed))
        script = self._script(tasks)
        start = torch.stack([weights if t.start is None else self._upload(t.start) for t in tasks])
        current = start.clone()
        gradient = torch.zeros_like(current[:, :size])
        summed = torch.zeros_like(current) if tasks[0].gradients else None
        history = new_history(rule, gradient)
        hooks = [
            t.hook.converted(self._upload) if t.hook and t.hook.on_device else t.hook for t in tasks
        ]
        traces = current.new_zeros((tasks[0].steps, len(tasks), 3))
        traces[:, :, 2] = script.rows[rule.iter_size - 1 :: rule.iter_size].sum(2)
        decay = rule.weight_decay * self._decay_mult
        active = 0
        for step in range(tasks[0].steps):
            if not active or tasks[active - 1].steps <= step:
                active = sum(task.steps > step for task in tasks)
                params, leaves, slots = self._views(current, gradient, active)
                live, own, past = (
                    gradient[:active],
                    current[:active, :size],
                    [h[:active] for h in history],
                )
                hooked = [(row, hook) for row, hook in enumerate(hooks[:active]) if hook]
            for repeat in range(rule.iter_size):
                loss, right = self._pass(
                    params, script, step * rule.iter_size + repeat, tasks[:active]
                )
                _add_gradients(loss, leaves, slots, first=not repeat)
            traces[step, :active, 0], traces[step, :active, 1] = loss.detach(), right
            if rule.iter_size > 1:
                live /= rule.iter_size
            for row, hook in hooked:
                _call(hook.adjust, hook.on_device, live[row], own[row] - start[row, :size])
            if summed is not None:
                summed[:active, :size] += live
            if rule.clip_gradients >= 0:
                live *= clip_factor(rule, live.square().sum(1, keepdim=True) * rule.iter_size**2)
            for row, task in enumerate(tasks[:active]):
                if task.schedule and step in task.schedule.drops:
                    past[0][row] *= task.schedule.momentum_factor(step, rule)
            take_step(
                rule, own, live, past, step, script.rates[step, :active] * self._lr_mult, decay
            )
            for row, hook in hooked:
                update = own[row] - start[row, :size]
                _call(hook.project, hook.on_device, update)
                own[row] = start[row, :size] + update
        return Finished(current.sub_(start), summed, traces)


def _add_gradients(loss: Tensor, leaves: list[Tensor], slots: list[Tensor], first: bool) -> None:
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if loss.requires_grad:
        found = torch.autograd.grad(loss.sum(), leaves, allow_unused=True)
    for slot, values in zip(slots, found):
        if values is not None:
            (slot.copy_ if first else slot.add_)(values)
        elif first:
            slot.zero_()


def _call(method: Any, on_device: bool, changed: Tensor, *others: Tensor) -> None:
    """Call a hook's method, which changes its first argument, where its code can run."""
    if on_device:
        method(changed, *others)
        return
    arrays = [tensor.cpu().numpy() for tensor in (changed, *others)]
    method(*arrays)
    changed.copy_(torch.from_numpy(arrays[0]))
