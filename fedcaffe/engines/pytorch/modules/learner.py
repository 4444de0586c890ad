"""Trains a user's module as a plain PyTorch loop does: its own parameters, and `backward()`."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device.devices import Target
from fedcaffe.engines.pytorch.device.packing import Packing
from fedcaffe.engines.pytorch.modules.running import Runner
from fedcaffe.engines.pytorch.training.learner import Learner
from fedcaffe.engines.tasks import Task
from fedcaffe.nets.solver import Rule


class ModuleLearner(Learner):
    """A learner whose module holds the weights. The vector is only where a step is taken.

    As under `torch.optim`, a parameter that has no gradient is left out of that step.
    """

    def __init__(self, rule: Rule, packing: Packing, target: Target, runner: Runner) -> None:
        super().__init__(rule, packing, (1.0, 1.0), target)
        self._runner = runner

    def begin(self, task: Task, weights: Tensor) -> None:
        super().begin(task, weights)
        self._views = self._packing.views(self._current)
        self._runner.begin(self._views)
        entries = self._packing.layout.entries
        self._parameters = {
            name: parameter
            for name, parameter in self._runner.module.named_parameters()
            if name in entries and entries[name].role == "parameter"
        }
        named = self._runner.module.named_parameters()
        self._frozen = {name: each for name, each in named if name in self._packing.frozen}
        self._gradients = {key: self._packing.view(key, self.gradient) for key in self._parameters}
        self._steps_taken: Counter[str] = Counter()
        self._stepping: list[str] = []

    def blobs(self) -> ModuleBlobs:
        return ModuleBlobs(self._runner)

    @torch.no_grad()
    def step(self, step: int, passes: int, rate: Tensor) -> None:
        self.gradient.zero_()
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise self._runner.moved_frozen(name)
        self._stepping = [key for key, each in self._parameters.items() if each.grad is not None]
        # A hook sees, and may move, all that can be trained.
        shown = [key for key, each in self._parameters.items() if each.requires_grad and self._hook]
        shown = list(dict.fromkeys(self._stepping + shown))
        for key in shown:
            parameter = self._parameters[key]
            self._views[key].copy_(parameter)  # `forward` may have changed it.
            if parameter.grad is not None:
                self._gradients[key].copy_(parameter.grad.to_dense())
        self._shown = shown
        super().step(step, passes, rate)
        for key in shown:
            self._parameters[key].copy_(self._views[key])
        self._runner.module.zero_grad()

    def _parts(self, step: int) -> list[tuple[slice, int]]:
        adjusted = [key for key in self._shown if key not in self._stepping]
        self._stepping += [key for key in adjusted if self._gradients[key].any()]
        parts = [(self._packing.span(key), self._steps_taken[key]) for key in self._stepping]
        self._steps_taken.update(self._stepping)
        is_whole = len(parts) == len(self._parameters) and all(taken == step for _, taken in parts)
        return super()._parts(step) if is_whole else parts

    def results(self) -> tuple[Tensor, Tensor | None]:
        self._runner.read_into(self._views, self._packing.frozen)
        return super().results()


class ModuleBlobs:
    """Stands where `Blobs` do. Gradients gather in the module itself, until the step."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.params: dict[str, Tensor] = {}

    def add_gradients(self, loss: Tensor, first: bool) -> None:
        if loss.requires_grad:
            with self._runner.blamed():
                loss.backward()
