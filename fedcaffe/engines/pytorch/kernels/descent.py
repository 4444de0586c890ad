"""Caffe's SGD with momentum and L2 decay, in one pass over the weights."""

from __future__ import annotations

from torch import Tensor

from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.processor import processor


def descend(
    weights: Tensor, gradient: Tensor, history: Tensor, rate: Tensor, decay: float, momentum: float
) -> None:
    """On contiguous vectors of one length."""
    size, width = len(weights), processor().width
    settings = float(rate), float(decay), float(momentum)
    whole = size - size % width
    if whole:
        _descend(weights, gradient, history, whole, True, *settings)
    if whole < size:
        _descend(weights[whole:], gradient[whole:], history[whole:], size - whole, False, *settings)


@Kernel
def _descend(
    code: Code,
    weights: Value,
    gradient: Value,
    history: Value,
    size: Value,
    in_vectors: bool,
    *settings: Value,
) -> None:
    width = processor().width if in_vectors else 1
    rate, decay, momentum = (setting.spread(width) for setting in settings)
    for start in code.loop(size, width):
        old = (weights + start).load(width)
        pull = old.times_plus(decay, (gradient + start).load(width))
        step = (history + start).load(width).times_plus(momentum, pull * rate)
        (history + start).store(step)
        (weights + start).store(old - step)
