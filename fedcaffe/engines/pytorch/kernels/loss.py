"""SoftmaxWithLoss on a row of logits for each image, with its gradient."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value

LOSS_CAP = -math.log(np.finfo(np.float32).tiny)
"""Caffe caps each image's loss, and not its gradient."""


class Scored(NamedTuple):
    count: Any
    classes: Any
    logits: Any
    labels: Any


@Kernel
def softmax_loss(code: Code, batch: Scored, scale: Value, gradient: Value, trace: Value) -> None:
    """The loss is `scale` times the images' sum. `trace` gets it, and how many are right."""
    zero, one, scale = code.vector(0, 1), code.vector(1, 1), scale.spread(1)
    loss, right = code.variable(zero), code.variable(zero)
    for image in code.loop(batch.count):
        logits, found = batch.logits + image * batch.classes, gradient + image * batch.classes
        label = (batch.labels + image).load(1).as_integer()
        largest, predicted = _first_largest(code, logits, batch.classes)
        total, own = code.variable(zero), code.variable(zero)
        for index in code.loop(batch.classes):
            shifted = (logits + index).load(1) - largest
            own.set(shifted.where(index.equals(label), own.get()))
            power = shifted.exp()
            (found + index).store(power)
            total.set(total.get() + power)
        for index in code.loop(batch.classes):
            share = (found + index).load(1) / total.get()
            (found + index).store((share - one.where(index.equals(label), 0)) * scale)
        own_loss = total.get().log() - own.get()
        loss.set(loss.get() + own_loss.where(~(own_loss > LOSS_CAP), LOSS_CAP))
        right.set(right.get() + one.where(predicted.equals(label), 0))
    trace.store(loss.get() * scale)
    (trace + 1).store(right.get())


def _first_largest(code: Code, logits: Value, classes: Value) -> tuple[Value, Value]:
    largest, place = code.variable(logits.load(1)), code.variable(code.integer(0))
    for index in code.loop(classes):
        value = (logits + index).load(1)
        is_larger = (value > largest.get()).in_first_lane()
        largest.set(value.where(is_larger, largest.get()))
        place.set(index.where(is_larger, place.get()))
    return largest.get(), place.get()
