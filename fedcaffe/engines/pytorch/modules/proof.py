"""Lets a trace stand for a module only if it does what the module does, step after step."""

from __future__ import annotations

from typing import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from fedcaffe.engines.pytorch.modules import tracing
from fedcaffe.engines.pytorch.modules.equivalents import Untraceable
from fedcaffe.engines.pytorch.modules.federating import is_idle_counter
from fedcaffe.engines.pytorch.modules.recipe import Copies, tensors_of
from fedcaffe.engines.pytorch.modules.survey import Trial, in_mode, perturb
from fedcaffe.nets.architecture import Body
from layers.draws import following

_STEPS = 3


def proven_trace(copies: Copies, trial: Trial) -> Body:
    """The traced layers for the trial's mode. Raises Untraceable, with the reason, otherwise."""
    module = in_mode(copies, trial.is_training)
    if type(module).load_state_dict is not nn.Module.load_state_dict or _has_loaders(module):
        raise Untraceable("it loads its weights in a way of its own")
    body = tracing.traced(module, copies.recipe.sample(), trial.reading)
    module = in_mode(copies, trial.is_training)
    for step in range(_STEPS):
        perturb(module, step)  # So that no layer of zeros hides a part, and no weight stays put.
        with torch.set_grad_enabled(trial.is_training):
            _compare_step(module, body, trial, copies.recipe.sample(step), step)
    return body


def _has_loaders(module: nn.Module) -> bool:
    hooks = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
    return any(getattr(part, name) for part in module.modules() for name in hooks)


def _compare_step(module: nn.Module, body: Body, trial: Trial, images: Tensor, seed: int) -> None:
    params = {
        name: tensor.detach().clone().requires_grad_(tensor.requires_grad)
        for name, tensor in tensors_of(module).items()
    }
    module.zero_grad()
    try:
        with following(seed), torch.set_grad_enabled(trial.is_training):
            expected = trial.reading.logits(module, images)
    except Exception as error:
        raise Untraceable(f"it raises {type(error).__name__} at other weights") from error
    with following(seed), torch.set_grad_enabled(trial.is_training):
        found = tracing.run(body, params, images)
    if found.shape != expected.shape or _gap(found.log_softmax(1), expected.log_softmax(1)) > 1e-4:
        raise Untraceable("its trace gives other logits, as after a change in place")
    if trial.is_training:
        if any(isinstance(node, BackwardCFunction) for node in _autograd_nodes(expected)):
            raise Untraceable("it has a backward pass of its own")
        labels = torch.arange(len(images)) % trial.classes
        for logits in (found, expected):
            F.cross_entropy(logits, labels).backward()
        _compare_gradients(params, dict(module.named_parameters()))
    for name, tensor in tensors_of(module).items():
        is_compared = name in params and not is_idle_counter(module, name)
        if is_compared and _gap(params[name], tensor) > 1e-4:
            raise Untraceable(f"it changes {name} itself")


def _gap(found: Tensor, expected: Tensor) -> float:
    """The relative distance between them."""
    if torch.equal(found.to_dense(), expected.to_dense()):
        return 0
    found, expected = (each.detach().float().nan_to_num() for each in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _compare_gradients(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Loosely, since rounding can tip a ReLU, and some gradients are rounding alone."""
    pairs = []
    for name, parameter in expected.items():
        if parameter.requires_grad != found[name].requires_grad:
            raise Untraceable(f"it freezes or thaws {name}")
        own, traced = parameter.grad, found[name].grad
        if own is not None and traced is not None:
            pairs.append((own, traced))
        elif parameter.requires_grad:  # Our layers would still decay it.
            raise Untraceable(f"{name} gets no gradient")
    noise = 1e-4 * max(float(own.norm()) for own, _ in pairs)
    if any((traced - own).norm() > own.norm() / 20 + noise for own, traced in pairs):
        raise Untraceable("it stops or changes gradients on the way")


def _autograd_nodes(output: Tensor) -> Iterator[object]:
    waiting, seen = [output.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
