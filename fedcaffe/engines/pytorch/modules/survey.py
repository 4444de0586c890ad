"""Finds out what a module holds and does, by running it on a few random images."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedcaffe.engines.pytorch.modules.recipe import call, owners
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.spec import require
from layers.draws import seeded


class Step(NamedTuple):
    """One call of a submodule. A shape is one image's, or None if it has no row for each."""

    name: str
    module: nn.Module
    taken: Shape | None
    given: Shape | None


class Trial(NamedTuple):
    logits: Tensor
    steps: list[Step]
    """In the order in which they begin."""
    moved: set[str]
    """The buffers that it changed."""
    gradients: dict[str, Tensor]
    """Empty unless it trained."""

    def activations(self) -> int:
        leaves = [step for step in self.steps if is_leaf(step.module)]
        return sum(math.prod(step.given or (0,)) for step in leaves)


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def copied_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in named}


def try_out(module: nn.Module, images: Tensor, training: bool) -> Trial:
    module.train(training)
    tensors, steps = copied_tensors(module), list[Step]()
    with ExitStack() as hooks, seeded(0), torch.set_grad_enabled(training):
        for name, part in module.named_modules():
            _watch(name, part, len(images), steps, hooks)
        logits = call(module, tensors, images)
        fits = logits.ndim == 2 and len(logits) == len(images) and logits.is_floating_point()
        found = f"{logits.dtype} of shape {tuple(logits.shape)}"
        require(fits, f"it must give a row of logits for each of {len(images)} images, not {found}")
        require(
            logits.requires_grad or not training,
            "its logits depend on no parameter that is trained",
        )
        gradients = gradients_of(logits, tensors) if training else {}
    moved = {name for name, own in module.named_buffers() if not own.equal(tensors[name])}
    return Trial(logits.detach(), steps, moved, gradients)


def gradients_of(logits: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of the cross-entropy, if every label were 0."""
    learned = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    loss = -logits.log_softmax(-1)[:, 0].sum()
    found = torch.autograd.grad(loss, [*learned.values()], materialize_grads=True)
    return dict(zip(learned, found))


def _watch(name: str, part: nn.Module, rows: int, steps: list[Step], hooks: ExitStack) -> None:
    begun: list[int] = []

    def shape_of(values: Any) -> Shape | None:
        has_rows = isinstance(values, Tensor) and values.shape[:1] == (rows,)
        return tuple(values.shape[1:]) if has_rows else None

    def before(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        begun.append(len(steps))
        steps.append(Step(name, module, shape_of(inputs[0] if inputs else None), None))

    def after(module: nn.Module, inputs: Any, output: Any) -> None:
        index = begun.pop()
        steps[index] = steps[index]._replace(given=shape_of(output))

    if not isinstance(part, torch.jit.ScriptModule):
        hooks.enter_context(part.register_forward_pre_hook(before))
        hooks.enter_context(part.register_forward_hook(after))


def federated(module: nn.Module, moved: set[str]) -> dict[str, Tensor]:
    """The tensors that go into the weight vector, each under its first name."""
    stored, first_names, chosen = module.state_dict(keep_vars=True), owners(module), {}
    for name, tensor in stored.items():
        is_state = name in moved and not _is_idle_counter(module, name)
        if first_names.get(name) == name and (tensor.is_floating_point() or is_state):
            chosen[name] = tensor
    return chosen


def _is_idle_counter(module: nn.Module, name: str) -> bool:
    """BatchNorm reads its count of batches only where it has no momentum."""
    path, _, field = name.rpartition(".")
    has_momentum = getattr(module.get_submodule(path), "momentum", None) is not None
    return field == "num_batches_tracked" and has_momentum


def refuses_one_row(module: nn.Module, images: Tensor) -> bool:
    """As PyTorch's BatchNorm does, where it would have a single value in each channel."""
    module.train()
    try:
        with seeded(0), torch.no_grad():
            return call(module, copied_tensors(module), images[:1]).shape[:-1] != (1,)
    except ValueError:
        return True
