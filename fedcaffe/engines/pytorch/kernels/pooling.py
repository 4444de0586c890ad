"""Pooling over windows that lie inside the image. Max pooling may take its ReLU with it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Iterator

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.operation import Operation, Slots, Tensors
from fedcaffe.engines.pytorch.kernels.plans import Frame
from fedcaffe.engines.pytorch.kernels.processor import processor


@dataclass(frozen=True)
class Pool:
    channels: int
    window: tuple[int, int]
    stride: tuple[int, int]
    relu: bool
    averages: bool = False
    """Otherwise it takes the largest."""


class Pooling(Operation):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        pool = self._pool
        self._frame = frame = Frame.of(inputs[0].shape, pool.window, pool.stride, (0, 0))
        self._images = buffers.checked_values(inputs[0], frame.input_shape(pool.channels))
        outputs = buffers.empty_images(*frame.output_shape(pool.channels))
        _forward(pool, frame, self._images, outputs)
        return outputs

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        pool, images = self._pool, self._images
        rests = [size % window for size, window in zip(images.shape[2:], pool.window)]
        is_tiled = pool.window == pool.stride and not any(rests)
        _backward(pool, self._frame, is_tiled, images, gradient, of_inputs[0])


def _windows(
    code: Code, pool: Pool, frame: Frame, image: Value
) -> Iterator[tuple[Value, list[Value], int]]:
    """The offset of an output, those of its inputs, and their width."""
    taps = list(itertools.product(*map(range, pool.window)))
    for y in code.loop(frame.out_height):
        for x in code.loop(frame.out_width):
            made = (image * frame.out_height + y) * frame.out_width + x
            corner = (image * frame.height + y * pool.stride[0]) * frame.width + x * pool.stride[1]
            read = [(corner + frame.width * down + across) * pool.channels for down, across in taps]
            for channel, width in code.spans(pool.channels, processor().width):
                yield made * pool.channels + channel, [start + channel for start in read], width


def _largest(values: list[Value]) -> Value:
    """As in PyTorch, it keeps a NaN."""
    largest = values[0]
    for value in values[1:]:
        largest = value.where((value > largest) | value.is_nan(), largest)
    return largest


@Kernel
def _forward(code: Code, pool: Pool, frame: Frame, images: Value, outputs: Value) -> None:
    for image in code.loop(frame.count):
        for made, read, width in _windows(code, pool, frame, image):
            values = [(images + offset).load(width) for offset in read]
            pooled = sum(values[1:], values[0]) / len(read) if pool.averages else _largest(values)
            (outputs + made).store(pooled.rectified() if pool.relu else pooled)


@Kernel
def _backward(
    code: Code,
    pool: Pool,
    frame: Frame,
    is_tiled: bool,
    images: Value,
    gradient: Value,
    found: Value,
) -> None:
    """With `is_tiled`, each input is in exactly one window, so nothing has to be added up."""
    size = frame.height * frame.width * pool.channels
    write = Value.store if is_tiled else Value.increase
    for image in code.loop(frame.count):
        if not is_tiled:
            (found + image * size).clear(size)
        for made, read, width in _windows(code, pool, frame, image):
            whole = (gradient + made).load(width)
            if pool.averages:
                shares = [whole / len(read)] * len(read)
            else:
                shares = _shares(whole, [(images + each).load(width) for each in read], pool.relu)
            for offset, share in zip(read, shares):
                write(found + offset, share)


def _shares(gradient: Value, values: list[Value], relu: bool) -> list[Value]:
    """As in Caffe, the first of equal values gets all of the gradient."""
    largest, shares = _largest(values), []
    unclaimed = gradient.where(largest > 0, 0) if relu else gradient
    for value in values:
        shares.append(unclaimed.where(~(largest > value), 0))
        unclaimed = unclaimed.where(largest > value, 0)
    return shares
