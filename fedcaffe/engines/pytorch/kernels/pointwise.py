"""Kernels and layers that treat each value alone, on tensors that are laid out alike."""

from __future__ import annotations

from typing import Iterator

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.operation import Operation, Slots, Tensors
from fedcaffe.engines.pytorch.kernels.processor import processor

_DRAW_BITS = 24
"""A float holds so many exactly."""


def vectors(code: Code, size: Value) -> Iterator[tuple[Value, int]]:
    """The start and width of each piece of so many floats: whole vectors, then single floats."""
    width = processor().width
    whole = size // width * width
    with code.when(whole > 0):
        yield from ((start, width) for start in code.loop(whole, width))
    with code.when(size > whole):
        yield from ((whole + start, 1) for start in code.loop(size - whole))


def cleared(*shape: int) -> Tensor:
    """A buffer that a kernel sets to zero, so that a recording does it each time."""
    values = buffers.empty(*shape)
    _clear(values, values.numel())
    return values


def copy(source: Tensor, target: Tensor) -> None:
    _sum((source,), target, target.numel())


def increase(target: Tensor, term: Tensor) -> None:
    _sum((target, term), target, target.numel())


@Kernel
def _clear(code: Code, values: Value, size: Value) -> None:
    values.clear(size)


@Kernel
def _sum(code: Code, terms: tuple[Value, ...], target: Value, size: Value) -> None:
    for start, width in vectors(code, size):
        first, *others = ((term + start).load(width) for term in terms)
        (target + start).store(sum(others, first))


class Sum(Operation):
    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        outputs = buffers.empty_values(*inputs[0].shape)
        _sum(tuple(inputs), outputs, outputs.numel())
        return outputs

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        for place in of_inputs:
            if place is not None:
                copy(gradient, place)


class Rectifier(Operation):
    """A ReLU, which is leaky unless its slope is 0."""

    def __init__(self, slope: float) -> None:
        self._slope = float(slope) or None

    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        self._inputs, outputs = inputs[0], buffers.empty_values(*inputs[0].shape)
        _rectify(self._inputs, self._slope, outputs, outputs.numel())
        return outputs

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        _pass_on(self._inputs, self._slope, gradient, of_inputs[0], gradient.numel())


@Kernel
def _rectify(code: Code, inputs: Value, slope: Value | None, outputs: Value, size: Value) -> None:
    for start, width in vectors(code, size):
        values = (inputs + start).load(width)
        if slope is None:
            (outputs + start).store(values.rectified())
        else:
            (outputs + start).store(values.where(values > 0, values * slope.spread(width)))


@Kernel
def _pass_on(
    code: Code, inputs: Value, slope: Value | None, gradient: Value, found: Value, size: Value
) -> None:
    for start, width in vectors(code, size):
        values = (gradient + start).load(width)
        leaked = 0 if slope is None else values * slope.spread(width)
        (found + start).store(values.where((inputs + start).load(width) > 0, leaked))


class Dropout(Operation):
    """Its mask is a hash of each value's index and of the 64 bits at `seed`, so none is stored."""

    def __init__(self, ratio: float, seed: Tensor) -> None:
        self._ratio, self._seed = float(ratio), seed

    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        outputs = buffers.empty_values(*inputs[0].shape)
        _drop(inputs[0], self._ratio, self._seed, outputs, outputs.numel())
        return outputs

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        _drop(gradient, self._ratio, self._seed, of_inputs[0], gradient.numel())


def _mixed(bits: Value) -> Value:
    """The last steps of MurmurHash3, after which each bit depends on all of them."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@Kernel
def _drop(
    code: Code, inputs: Value, ratio: Value, seed: Value, outputs: Value, size: Value
) -> None:
    bits = seed.load_integer()
    limit = ratio.spread(1) * 2**_DRAW_BITS
    gain = code.vector(1, 1) / (code.vector(1, 1) - ratio.spread(1))
    for start, width in vectors(code, size):
        index = _mixed((start + bits).lane_numbers(width))
        draws = _mixed(index ^ (bits >> 32).lane_numbers(width, step=0)) >> (32 - _DRAW_BITS)
        mask = gain.spread(width).where(~(limit.spread(width) > draws.as_floats()), 0)
        (outputs + start).store((inputs + start).load(width) * mask)
