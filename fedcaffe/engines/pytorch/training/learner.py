"""The weights, gradients and momentum of one participant in training."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device.devices import Target, upload
from fedcaffe.engines.pytorch.device.packing import Packing
from fedcaffe.engines.pytorch.kernels.descent import Descent, descend
from fedcaffe.engines.pytorch.training.update import clip_factor, new_history, take_step
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.training import Hook
from fedcaffe.nets.solver import Rule


class Finished(NamedTuple):
    """What training gave, with a row for each task."""

    updates: Tensor
    gradients: Tensor | None
    traces: Tensor  # (tasks, steps, 3)


class Trainable(Protocol):
    """What a pass runs on, and adds its gradients to."""

    @property
    def params(self) -> dict[str, Tensor]: ...

    def add_gradients(self, loss: Tensor, first: bool) -> None: ...


class Blobs(NamedTuple):
    """Views of the weight vector and of its gradient."""

    params: dict[str, Tensor]
    learned: list[Tensor]
    gradients: list[Tensor]

    def add_gradients(self, loss: Tensor, first: bool) -> None:
        """The `first` pass of a step overwrites what the last step left."""
        if loss.requires_grad:
            found = torch.autograd.grad(loss, self.learned, materialize_grads=True)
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


class Learner:
    """Takes the solver's steps. Its tensors never move, so a CUDA graph can be replayed on them."""

    def __init__(
        self, rule: Rule, packing: Packing, mults: tuple[Any, Any], target: Target
    ) -> None:
        device = target.device
        self._rule, self._packing, self._device = rule, packing, device
        self._lr_mult, self._decay = mults[0], rule.weight_decay * mults[1]
        self._scales_rate = isinstance(self._lr_mult, Tensor) or self._lr_mult != 1
        self._is_sgd = (rule.type, rule.regularization_type) == ("SGD", "L2")
        is_even = not any(isinstance(mult, Tensor) for mult in mults)
        self._in_one_pass = target.kernels and self._is_sgd and is_even
        self._current = torch.empty(packing.size, device=device)
        self.gradient = torch.empty(packing.parameters, device=device)
        self._history = new_history(rule, self.gradient)
        self._summed: Tensor | None = None

    def begin(self, task: Task, weights: Tensor) -> None:
        """Start from the packed global `weights`, or from the task's own."""
        self._task, self._start = task, weights
        if task.start is not None:
            self._start = self._packing.pack(upload(task.start, self._device))
        self._current.copy_(self._start)
        torch._foreach_zero_([self.gradient, *self._history])
        if task.gradients:
            if self._summed is None:
                self._summed = torch.empty_like(self._current)
            self._summed.zero_()
        self._hook = task.hook
        if task.hook and task.hook.on_device:
            self._hook = task.hook.converted(lambda values: upload(values, self._device))

    def blobs(self) -> Trainable:
        # Through `data`, or autograd would take a moved statistic for a change to every blob.
        params = {key: view.data for key, view in self._packing.views(self._current).items()}
        learned = self._packing.learned
        return Blobs(
            params,
            [params[key].requires_grad_() for key in learned],
            [self._packing.view(key, self.gradient) for key in learned],
        )

    def views(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Every tensor of the net, and the gradient of each that is learned."""
        params = self._packing.views(self._current)
        gradients = {key: self._packing.view(key, self.gradient) for key in self._packing.learned}
        return {key: tensor.contiguous() for key, tensor in params.items()}, gradients

    def takes_plain_steps(self) -> bool:
        """Whether `descend` is all that this task's steps on one pass do."""
        has_extras = self._hook or self._task.gradients or self._rule.clip_gradients >= 0
        return self._is_sgd and not has_extras

    def descend(self, rate: Tensor) -> None:
        """Take a plain step, through kernels alone."""
        rule, packing = self._rule, self._packing
        for key in packing.learned:
            entry, vectors = packing.layout.entries[key], (self._current, self.gradient)
            descent = Descent(entry.lr_mult, rule.weight_decay * entry.decay_mult, rule.momentum)
            weights, gradient, past = (v[packing.span(key)] for v in (*vectors, *self._history))
            descend(weights, gradient, past, rate, descent)

    def drop_momentum(self, step: int) -> None:
        schedule = self._task.schedule
        if schedule and step in schedule.drops:
            self._history[0] *= schedule.momentum_factor(step, self._rule)

    def step(self, step: int, passes: int, rate: Tensor) -> None:
        """Update the weights by a gradient that is the sum over so many `passes`."""
        rule, hook, size = self._rule, self._hook, self._packing.parameters
        gradient, weights, start = self.gradient, self._current[:size], self._start[:size]
        if passes > 1:
            gradient /= passes
        if hook:
            self._call(hook, "adjust", gradient, weights - start)
        if self._task.gradients and self._summed is not None:
            self._summed[:size] += gradient
        if rule.clip_gradients >= 0:
            gradient *= clip_factor(rule, gradient.square().sum() * passes**2)
        if self._scales_rate:
            rate = rate * self._lr_mult
        for span, number in self._parts(step):
            past = [each[span] for each in self._history]
            if self._in_one_pass:
                descent = Descent(1, self._decay, rule.momentum)
                descend(weights[span], gradient[span], past[0], rate, descent)
            else:
                take_step(rule, weights[span], gradient[span], past, number, rate, self._decay)
        if hook:
            update = weights - start
            self._call(hook, "project", update)
            torch.add(start, update, out=weights)

    def _parts(self, step: int) -> list[tuple[slice, int]]:
        """The spans of parameters that take this step, each with the steps that it has taken."""
        return [(slice(None), step)]

    def _call(self, hook: Hook, method: str, *packed: Tensor) -> None:
        """Call a hook's method, which changes its first argument, where its code can run."""
        vectors = list(map(self._packing.unpack, packed))
        if hook.on_device:
            getattr(hook, method)(*vectors)
        else:
            arrays = [vector.cpu().numpy() for vector in vectors]
            getattr(hook, method)(*arrays)
            vectors[0].copy_(torch.from_numpy(arrays[0]))
        packed[0].copy_(self._packing.pack(vectors[0]))

    def copied_results(self) -> tuple[Tensor, Tensor | None]:
        """As `results`, in tensors of their own."""
        update = self._packing.unpack(self._current - self._start)
        if self._task.gradients and self._summed is not None:
            return update, self._packing.unpack(self._summed.clone())
        return update, None

    def results(self) -> tuple[Tensor, Tensor | None]:
        """The update and any summed gradient, unpacked. They last until the next `begin`."""
        self._current -= self._start
        update = self._packing.unpack(self._current)
        if self._task.gradients and self._summed is not None:
            return update, self._packing.unpack(self._summed)
        return update, None
