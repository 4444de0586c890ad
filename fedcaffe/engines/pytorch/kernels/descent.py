"""Caffe's SGD with momentum and L2 decay, in one pass over the weights."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.pointwise import vectors


class Descent(NamedTuple):
    rate_factor: float
    decay: float
    momentum: float


def descend(
    weights: Tensor, gradient: Tensor, history: Tensor, rate: Tensor, descent: Descent
) -> None:
    """Take a step on contiguous tensors of one size. The `rate` is read when the kernel runs."""
    _descend(weights, gradient, history, weights.numel(), rate, tuple(map(float, descent)))


@Kernel
def _descend(
    code: Code,
    weights: Value,
    gradient: Value,
    history: Value,
    size: Value,
    rate: Value,
    descent: tuple[Value, ...],
) -> None:
    factor, decay, momentum = (setting.spread(1) for setting in descent)
    rate = rate.load(1) * factor
    for start, width in vectors(code, size):
        old = (weights + start).load(width)
        pull = old.times_plus(decay.spread(width), (gradient + start).load(width))
        past = (history + start).load(width)
        step = past.times_plus(momentum.spread(width), pull * rate.spread(width))
        (history + start).store(step)
        (weights + start).store(old - step)
