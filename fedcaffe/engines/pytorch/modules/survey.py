"""Finds out what a module holds and does, by running copies of it on a few random images."""

from __future__ import annotations

import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedcaffe.engines.pytorch.modules.outputs import Reading, described
from fedcaffe.engines.pytorch.modules.recipe import Copies
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.spec import require
from layers.draws import following, keyed_random


class Step(NamedTuple):
    """One call of a submodule. A shape is one image's, or None if it has no row for each."""

    name: str
    module: nn.Module
    taken: Shape | None
    given: Shape | None


class Trial(NamedTuple):
    """One pass of a fresh copy, in one mode."""

    module: nn.Module
    """That copy, after the pass."""
    is_training: bool
    reading: Reading
    classes: int
    steps: list[Step]
    """In the order in which they begin."""
    moved: set[str]
    """The buffers that it changed."""

    def activations(self) -> int:
        leaves = [step for step in self.steps if is_leaf(step.module)]
        return sum(math.prod(step.given or (0,)) for step in leaves)


def is_leaf(module: nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


def in_mode(copies: Copies, training: bool) -> nn.Module:
    module = copies.fresh()
    module.train(training)  # Not chained: an override may return nothing.
    return module


def try_out(copies: Copies, training: bool) -> Trial:
    module, images = in_mode(copies, training), copies.recipe.sample()
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    reading, steps = copies.recipe.reading(), list[Step]()
    with ExitStack() as hooks, following(0), torch.set_grad_enabled(training):
        for name, part in module.named_modules():
            _watch(name, part, len(images), steps, hooks)
        logits = reading.logits(module, images)
    fits = isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == len(images)
    require(
        fits and logits.is_floating_point(),
        f"it must give a row of logits for each of {len(images)} images, not {described(logits)}",
    )
    require(
        logits.requires_grad or not training, "its logits depend on no parameter that is trained"
    )
    after = dict(module.named_buffers())
    moved = {name for name in before if name not in after or not _equal(before[name], after[name])}
    is_normed = _are_probabilities(logits) and _are_probabilities(_elsewhere(copies, training))
    reading = replace(reading, gives_probabilities=is_normed)
    return Trial(module, training, reading, logits.shape[1], steps, moved)


def _equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    one, other = one.to_dense(), other.to_dense()
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def _are_probabilities(rows: Tensor) -> bool:
    return bool((rows >= 0).all() and ((rows.sum(dim=1) - 1).abs() < 1e-4).all())


def _elsewhere(copies: Copies, training: bool, seed: int = 0) -> Tensor:
    """What the module returns at other weights, where no layer of zeros hides the rest."""
    reading, images = copies.recipe.reading(), copies.recipe.sample(1)
    module = in_mode(copies, training)
    perturb(module, 0)
    with suppress(Exception), following(seed), torch.no_grad():
        return reading.logits(module, images)
    module = in_mode(copies, training)  # It may insist on weights that training would give it.
    with following(seed), torch.no_grad():
        return reading.logits(module, images)


def freeze(module: nn.Module) -> nn.Module:
    """As `requires_grad_(False)`, which TorchScript lacks."""
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    return module


def perturb(module: nn.Module, number: int) -> None:
    """Move every parameter at random, in proportion to its size."""
    random = keyed_random(0, "perturbing", number)
    for parameter in filter(Tensor.is_floating_point, module.parameters()):
        size = float(parameter.data.nan_to_num(0, 0, 0).square().mean().sqrt()) or 0.1
        # A short pattern, repeated, as drawing for millions of weights would take seconds.
        pattern = torch.from_numpy(random.standard_normal(4099).astype("f4"))
        noise = pattern.repeat(parameter.numel() // len(pattern) + 1)[: parameter.numel()]
        parameter.data.add_(noise.reshape(parameter.shape), alpha=0.3 * size)


def is_random_in_testing(copies: Copies) -> bool:
    return not _equal(_elsewhere(copies, False, seed=0), _elsewhere(copies, False, seed=1))


def refuses_one_row(copies: Copies, training: bool, reading: Reading) -> bool:
    """Whether a batch of one image fails, as under BatchNorm or after a bare `squeeze()`."""
    module = in_mode(copies, training)
    try:
        with following(0), torch.no_grad():
            return reading.logits(module, copies.recipe.sample()[:1]).shape[:-1] != (1,)
    except (IndexError, RuntimeError, ValueError):
        return True


def passes_gradients_to_inputs(copies: Copies, reading: Reading) -> bool:
    module = freeze(in_mode(copies, False))
    with following(0):
        return reading.logits(module, copies.recipe.sample().requires_grad_()).requires_grad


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
