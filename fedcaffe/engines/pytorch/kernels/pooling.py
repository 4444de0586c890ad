"""Max pooling over windows that lie inside the image, with the ReLU that follows it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Iterator

import torch
from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.plans import Frame
from fedcaffe.engines.pytorch.kernels.processor import processor


@dataclass(frozen=True)
class Pool:
    channels: int
    window: tuple[int, int]
    stride: tuple[int, int]
    relu: bool


def max_pool(pool: Pool, images: Tensor) -> Tensor:
    outputs: Tensor = _MaxPool.apply(pool, images)
    return outputs


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pool: Pool, images: Tensor) -> Tensor:
        frame = Frame.of(images.shape, pool.window, pool.stride, (0, 0))
        images = buffers.checked_images(images, frame.input_shape(pool.channels))
        outputs = buffers.empty_images(*frame.output_shape(pool.channels))
        _forward(pool, frame, images, outputs)
        ctx.pool, ctx.frame = pool, frame
        ctx.save_for_backward(images)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (images,) = ctx.saved_tensors
        gradient = buffers.checked_images(gradient, ctx.frame.output_shape(ctx.pool.channels))
        found = buffers.empty_images(*images.shape)
        pool = ctx.pool
        rests = [size % window for size, window in zip(images.shape[2:], pool.window)]
        is_tiled = pool.window == pool.stride and not any(rests)
        _backward(pool, ctx.frame, is_tiled, images, gradient, found)
        return None, found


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
            largest = _largest([(images + offset).load(width) for offset in read])
            (outputs + made).store(largest.rectified() if pool.relu else largest)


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
    """As in Caffe, the first of equal values gets all of the gradient.

    With `is_tiled`, each input is in exactly one window, so nothing has to be added up.
    """
    size = frame.height * frame.width * pool.channels
    write = Value.store if is_tiled else Value.increase
    for image in code.loop(frame.count):
        if not is_tiled:
            (found + image * size).clear(size)
        for made, read, width in _windows(code, pool, frame, image):
            values = [(images + offset).load(width) for offset in read]
            largest, unclaimed = _largest(values), (gradient + made).load(width)
            unclaimed = unclaimed.where(largest > 0, 0) if pool.relu else unclaimed
            for offset, value in zip(read, values):
                write(found + offset, unclaimed.where(~(largest > value), 0))
                unclaimed = unclaimed.where(largest > value, 0)
