"""Caffe's update rules and AdamW, on one blob or on the weight vector."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from fedcaffe.nets.solver import ADAM_W, Rule


def new_history(rule: Rule, like: Tensor) -> list[Tensor]:
    count = 2 if rule.type in ("Adam", ADAM_W, "AdaDelta") else 1
    return [torch.zeros_like(like) for _ in range(count)]


def clip_factor(rule: Rule, squared_norm: Tensor) -> Tensor:
    """What `clip_gradients` scales by, given the squared norm of a step's summed gradient."""
    return (rule.clip_gradients / squared_norm.sqrt().clamp(min=1e-30)).clamp(max=1)


def take_step(
    rule: Rule,
    weights: Tensor,
    gradient: Tensor,
    history: Sequence[Tensor],
    iteration: int,
    rate: Any,
    decay: Any,
) -> Tensor:
    """Move `weights` and return the step. `rate` and `decay` include the multipliers."""
    if rule.type == ADAM_W:
        return _adam_w_step(rule, weights, gradient, history, iteration + 1, rate, decay)
    pull = weights if rule.regularization_type == "L2" else weights.sign()
    if isinstance(decay, Tensor):
        gradient.addcmul_(pull, decay)
    elif decay:
        gradient.add_(pull, alpha=decay)
    if rule.type == "Adam":
        first, second = history
        first.lerp_(gradient, 1 - rule.momentum)
        second.lerp_(gradient.square(), 1 - rule.momentum2)
        time = iteration + 1
        correction = math.sqrt(1 - rule.momentum2**time) / (1 - rule.momentum**time)
        step = first / (second.sqrt() + rule.delta) * (rate * correction)
    elif rule.type == "AdaDelta":
        gradients, steps = history
        gradients.lerp_(gradient.square(), 1 - rule.momentum)
        unscaled = gradient * ((steps + rule.delta) / (gradients + rule.delta)).sqrt()
        steps.lerp_(unscaled.square(), 1 - rule.momentum)
        step = unscaled * rate
    elif rule.type in ("AdaGrad", "RMSProp"):
        (squares,) = history
        if rule.type == "AdaGrad":
            squares.add_(gradient.square())
        else:
            squares.lerp_(gradient.square(), 1 - rule.rms_decay)
        step = gradient / (squares.sqrt() + rule.delta) * rate
    else:
        # The history holds the rate, so old momentum keeps its old rate after a change.
        step = torch.add(gradient.mul_(rate), history[0], alpha=rule.momentum, out=history[0])
        if rule.type == "Nesterov":
            step = gradient.add_(step, alpha=rule.momentum)
    weights.sub_(step)
    return step


def _adam_w_step(
    rule: Rule,
    weights: Tensor,
    gradient: Tensor,
    history: Sequence[Tensor],
    time: int,
    rate: Any,
    decay: Any,
) -> Tensor:
    first, second = history
    first.lerp_(gradient, 1 - rule.momentum)
    second.mul_(rule.momentum2).addcmul_(gradient, gradient, value=1 - rule.momentum2)
    spread = second.sqrt().div_(math.sqrt(1 - rule.momentum2**time)).add_(rule.delta)
    step = (first / spread).div_(1 - rule.momentum**time).add_(weights * decay).mul_(rate)
    weights.sub_(step)
    return step
