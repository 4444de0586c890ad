"""BatchNorm on a batch's own statistics, with the Scale, the sum and the ReLU that follow it.

A convolution gathers the moments of its raw outputs as it writes them, and applies the last step of
the gradient as it reads it. The passes here are the two that must see the whole batch in between.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, pointwise
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.plans import Plan
from fedcaffe.engines.pytorch.kernels.processor import processor

_CHUNK_FLOATS = 2048


class Moments(NamedTuple):
    """Some channels of one block's rows, in a table that has these for every block."""

    origin: Value
    """The block's first value. Sums are taken around it, or a large mean would drown them."""
    pixels: Value
    total: Value
    squares: Value

    @classmethod
    def places(cls, table: Value, block: Value, channels: int) -> Moments:
        rows = len(cls._fields)
        return cls(*(table + (block * rows + row) * channels for row in range(rows)))


class Norm(NamedTuple):
    """The layer's blobs and settings. `gain` and `shift` may be None."""

    mean: Any
    variance: Any
    gain: Any
    shift: Any
    momentum: Any
    eps: Any


class Upstream(NamedTuple):
    """The gradient that reaches a convolution, through any BatchNorm and the ReLU after that."""

    gradient: Any
    raw: Any = None
    table: Any = None
    relu: bool = False


class Statistics(NamedTuple):
    """Some channels of a table that has these rows. The backward pass fills the last two."""

    mean: Value
    precision: Value
    """One over the deviation."""
    factor: Value
    shift: Value
    pull: Value
    slope: Value

    @classmethod
    def places(cls, table: Value, channels: int) -> Statistics:
        return cls(*(table + row * channels for row in range(len(cls._fields))))

    @classmethod
    def read(cls, table: Value, channels: int, width: int) -> Statistics:
        return cls(*(place.load(width) for place in cls.places(table, channels)))

    def output(self, raw: Value) -> Value:
        return (raw - self.mean).times_plus(self.factor, self.shift)

    def passed(self, gradient: Value, raw: Value) -> Value:
        """Through a ReLU on the output, which is cheaper to compute again than to read."""
        return gradient.where(self.output(raw) > 0, 0)

    def gradient(self, gradient: Value, raw: Value) -> Value:
        return (raw - self.mean).times_plus(self.slope, gradient.times_plus(self.factor, self.pull))


def _chunks(code: Code, channels: int, pixels: Value) -> Iterator[tuple[Value, Value, Value, int]]:
    """A first offset, a count of pixels, a channel and a width, nearly in the order of memory."""
    size = max(_CHUNK_FLOATS // channels, 1)
    for first in code.loop(pixels, size):
        for channel, width in code.spans(channels, processor().panel):
            yield first * channels + channel, (pixels - first).at_most(size), channel, width


def _merged(
    code: Code, moments: Value, blocks: Value, channels: int, width: int
) -> tuple[Value, Value]:
    """The mean and the variance of all blocks, by Chan, Golub and LeVeque's rule."""
    seen, mean, spread = (code.variable(code.vector(0, width)) for _ in range(3))
    for block in code.loop(blocks):
        own = Moments(*(place.load(width) for place in Moments.places(moments, block, channels)))
        distance = own.total / own.pixels
        gap = own.origin - mean.get() + distance
        move = gap * (own.pixels / (seen.get() + own.pixels))
        spread.set(spread.get() + (own.squares - own.total * distance) + gap * move * seen.get())
        mean.set(mean.get() + move)
        seen.set(seen.get() + own.pixels)
    return mean.get(), (spread.get() / seen.get()).rectified()


@Kernel
def summarize(
    code: Code, plan: Plan, moments: Value, blocks: Value, pixels: Value, norm: Norm, table: Value
) -> None:
    """Fill the table, and move the stored statistics."""
    channels = plan.outputs
    for channel, width in code.spans(channels, processor().width):
        mean, variance = _merged(code, moments + channel, blocks, channels, width)
        count = pixels.spread(width)
        precision = code.vector(1, width) / (variance + norm.eps.spread(width)).sqrt()
        gain = 1 if norm.gain is None else (norm.gain + channel).load(width)
        shift = code.vector(0, width) if norm.shift is None else (norm.shift + channel).load(width)
        rows = mean, precision, precision * gain, shift
        for place, values in zip(Statistics.places(table + channel, channels), rows):
            place.store(values)
        unbiased = variance * count / (pixels - 1).where(pixels > 1, 1).spread(width)
        for stored, found in ((norm.mean + channel, mean), (norm.variance + channel, unbiased)):
            stored.increase((found - stored.load(width)) * norm.momentum.spread(width))


@Kernel
def normalize(
    code: Code,
    plan: Plan,
    pixels: Value,
    raw: Value,
    table: Value,
    shortcut: Value | None,
    relu: bool,
    outputs: Value,
) -> None:
    for start, count, channel, width in _chunks(code, plan.outputs, pixels):
        statistics = Statistics.read(table + channel, plan.outputs, width)
        for pixel in code.loop(count):
            offset = start + pixel * plan.outputs
            values = statistics.output((raw + offset).load(width))
            if shortcut is not None:
                values += (shortcut + offset).load(width)
            (outputs + offset).store(values.rectified() if relu else values)


@dataclass(frozen=True)
class Channels:
    count: int


def through_bias(gradient: Tensor, rectified: Tensor | None, of_bias: Tensor | None) -> Tensor:
    """The gradient before a bias and the ReLU that gave `rectified`. It writes the bias's own."""
    if rectified is None and of_bias is None:
        return gradient
    channels = gradient.shape[1]
    passed = None if rectified is None else buffers.empty_values(*gradient.shape)
    sums, pixels = pointwise.cleared(channels), gradient.numel() // channels
    sum_gradient(Channels(channels), pixels, Upstream(gradient), rectified, passed, sums)
    if of_bias is not None:
        pointwise.copy(sums, of_bias)
    return gradient if passed is None else passed


@Kernel
def sum_gradient(
    code: Code,
    of_outputs: Channels,
    pixels: Value,
    upstream: Upstream,
    outputs: Value | None,
    passed: Value | None,
    sums: Value,
) -> None:
    """Add the gradients of a shift and of a gain to the rows of `sums`, and complete any table.

    With a ReLU's `outputs`, the gradient goes through that first, and is then stored in `passed`.
    """
    channels, table = of_outputs.count, upstream.table
    for start, count, channel, width in _chunks(code, channels, pixels):
        statistics = None if table is None else Statistics.read(table + channel, channels, width)
        total, product = (code.variable(code.vector(0, width)) for _ in range(2))
        for pixel in code.loop(count):
            offset = start + pixel * channels
            gradient = (upstream.gradient + offset).load(width)
            if outputs is not None and passed is not None:
                gradient = gradient.where((outputs + offset).load(width) > 0, 0)
                (passed + offset).store(gradient)
            if statistics:
                raw = (upstream.raw + offset).load(width)
                gradient = statistics.passed(gradient, raw) if upstream.relu else gradient
                product.set(gradient.times_plus(raw - statistics.mean, product.get()))
            total.set(total.get() + gradient)
        (sums + channel).increase(total.get())
        if statistics:
            (sums + channels + channel).increase(product.get() * statistics.precision)
    if table is not None:
        _complete(code, channels, pixels, table, sums)


def _complete(code: Code, channels: int, pixels: Value, table: Value, sums: Value) -> None:
    for channel, width in code.spans(channels, processor().width):
        statistics = Statistics.read(table + channel, channels, width)
        places = Statistics.places(table + channel, channels)
        share = statistics.factor * -1 / pixels.spread(width)
        places.pull.store(share * (sums + channel).load(width))
        places.slope.store(share * (sums + channels + channel).load(width) * statistics.precision)
