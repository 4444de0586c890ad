"""The weights, gradients and momentum of participants in training, a row each."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.devices import Target, upload
from fedcaffe.engines.pytorch.kernels.descent import descend
from fedcaffe.engines.pytorch.packing import Packing
from fedcaffe.engines.pytorch.update import clip_factor, new_history, take_step
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.training import Hook
from fedcaffe.nets.solver import Rule


class Finished(NamedTuple):
    updates: Tensor
    gradients: Tensor | None
    traces: Tensor  # (tasks, steps, 3)


class Trainable(Protocol):
    """What a pass runs on, and adds its gradients to."""

    @property
    def params(self) -> dict[str, Tensor]: ...

    def add_gradients(self, loss: Tensor, first: bool) -> None: ...


class Blobs(NamedTuple):
    """Views of one row, or of the first few."""

    params: dict[str, Tensor]
    learned: list[Tensor]
    gradients: list[Tensor]

    def add_gradients(self, loss: Tensor, first: bool) -> None:
        """The `first` pass of a step overwrites what the last step left."""
        if loss.requires_grad:
            found = torch.autograd.grad(loss.sum(), self.learned, materialize_grads=True)
            store = torch._foreach_copy_ if first else torch._foreach_add_
            # In PyTorch 2.9, the zeros for a blob that the loss does not reach require a gradient.
            with torch.no_grad():
                store(self.gradients, found)
        elif first and self.gradients:
            torch._foreach_zero_(self.gradients)


def multipliers(packing: Packing, device: torch.device) -> tuple[Any, Any]:
    """Each parameter's `lr_mult` and `decay_mult`: a number where all are alike, else a vector."""
    entries = [entry for entry in packing.layout.entries.values() if entry.role == "parameter"]
    sizes = [entry.span.stop - entry.span.start for entry in entries]

    def spread(values: list[float]) -> Any:
        if len(set(values)) == 1:
            return values[0]
        return packing.pack(upload(np.repeat(np.array(values, np.float32), sizes), device))

    return spread([e.lr_mult for e in entries]), spread([e.decay_mult for e in entries])


class Learners:
    """Its tensors never move, so that a CUDA graph can be replayed on them."""

    def __init__(
        self, rule: Rule, packing: Packing, mults: tuple[Any, Any], count: int, target: Target
    ) -> None:
        device = target.device
        self._rule, self._packing, self._device = rule, packing, device
        self._lr_mult, self._decay = mults[0], rule.weight_decay * mults[1]
        is_plain = (rule.type, rule.regularization_type) == ("SGD", "L2")
        is_even = not any(isinstance(mult, Tensor) for mult in mults)
        self._in_one_pass = target.kernels and is_plain and is_even
        self._current = torch.empty((count, packing.size), device=device)
        self._gradient = torch.empty((count, packing.parameters), device=device)
        self._history = new_history(rule, self._gradient)
        self._summed: Tensor | None = None

    def begin(self, tasks: Sequence[Task], weights: Tensor) -> None:
        """Start from the packed global `weights`, or from the tasks' own."""
        self._tasks = tasks
        self._starts = [weights if t.start is None else self._packed(t.start) for t in tasks]
        torch.stack(self._starts, out=self._current)
        if tasks[0].gradients and self._summed is None:
            self._summed = torch.empty_like(self._current)
        self._sums = [self._summed] if tasks[0].gradients and self._summed is not None else []
        torch._foreach_zero_([self._gradient, *self._history, *self._sums])
        self._hooks = {row: self._ready(task.hook) for row, task in enumerate(tasks) if task.hook}

    def _packed(self, values: np.ndarray) -> Tensor:
        return self._packing.pack(upload(values, self._device))

    def _ready(self, hook: Hook) -> Hook:
        return hook.converted(lambda a: upload(a, self._device)) if hook.on_device else hook

    def blobs(self, rows: int | slice) -> Trainable:
        # Through `data`, or autograd would take a moved statistic for a change to every blob.
        params = {key: view.data for key, view in self._packing.views(self._current[rows]).items()}
        learned = [key for key, entry in self._packing.layout.entries.items() if entry.lr_mult]
        return Blobs(
            params,
            [params[key].requires_grad_() for key in learned],
            [self._packing.view(key, self._gradient[rows]) for key in learned],
        )

    def drop_momentum(self, step: int) -> None:
        for row, task in enumerate(self._tasks):
            if task.schedule and step in task.schedule.drops:
                self._history[0][row] *= task.schedule.momentum_factor(step, self._rule)

    def step(self, step: int, passes: Sequence[int], rates: Tensor) -> None:
        """Update the first rows, whose gradients are sums over so many `passes`."""
        rule, active, size = self._rule, len(passes), self._packing.parameters
        gradient, weights = self._gradient[:active], self._current[:active, :size]
        summed = {row: count for row, count in enumerate(passes) if count > 1}
        hooked = [row for row in self._hooks if row < active]
        for row, count in summed.items():
            gradient[row] /= count
        for row in hooked:
            self._call(row, "adjust", gradient[row], weights[row] - self._starts[row][:size])
        for total in self._sums:
            total[:active, :size] += gradient
        if rule.clip_gradients >= 0:
            squares = gradient.square().sum(1, keepdim=True)
            for row, count in summed.items():
                squares[row] *= count**2
            gradient *= clip_factor(rule, squares)
        history = [past[:active] for past in self._history]
        rates = (
            rates
            if isinstance(self._lr_mult, float) and self._lr_mult == 1
            else rates * self._lr_mult
        )
        for span, number in self._parts(step):
            part, past = (slice(None), span), [each[:, span] for each in history]
            if self._in_one_pass:
                for vectors in zip(weights[part], gradient[part], past[0], rates):
                    descend(*vectors, self._decay, rule.momentum)
            else:
                take_step(rule, weights[part], gradient[part], past, number, rates, self._decay)
        for row in hooked:
            start = self._starts[row][:size]
            update = weights[row] - start
            self._call(row, "project", update)
            weights[row] = start + update

    def _parts(self, step: int) -> list[tuple[slice, int]]:
        """The spans of parameters that take this step, each with the steps that it has taken."""
        return [(slice(None), step)]

    def _call(self, row: int, method: str, *packed: Tensor) -> None:
        """Call a hook's method, which changes its first argument, where its code can run."""
        hook = self._hooks[row]
        vectors = list(map(self._packing.unpack, packed))
        if hook.on_device:
            getattr(hook, method)(*vectors)
        else:
            arrays = [vector.cpu().numpy() for vector in vectors]
            getattr(hook, method)(*arrays)
            vectors[0].copy_(torch.from_numpy(arrays[0]))
        packed[0].copy_(self._packing.pack(vectors[0]))

    def results(self) -> tuple[Tensor, Tensor | None]:
        """The updates and any summed gradients, unpacked. They last until the next `begin`."""
        torch._foreach_sub_(list(self._current), self._starts)
        unpack = self._packing.unpack
        return unpack(self._current), unpack(self._sums[0]) if self._sums else None
