"""A convolution of few channels, such as a net's first, with its 2x2 max pooling and its ReLU.

Windows are read where they lie, and only the largest of four outputs leaves the registers. That
one alone has a gradient, which spares three quarters of the backward pass.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Iterator

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, normalization, pointwise
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.convolution import Layer
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.filters import filter_plane
from fedcaffe.engines.pytorch.kernels.operation import Operation, Slots, Tensors
from fedcaffe.engines.pytorch.kernels.pasting import pasted
from fedcaffe.engines.pytorch.kernels.plans import Frame, Plan
from fedcaffe.engines.pytorch.kernels.processor import processor

POOL = 2
LARGEST_IMAGE = 2**24
"""In values. An offset into an image is kept as a float."""
_IN_TURN = 8
_CORNERS = list(itertools.product(range(POOL), repeat=2))


def pooled_geometry(plan: Plan) -> tuple[tuple[int, int], tuple[int, int]]:
    """The window and the stride of the convolution and the pooling together."""
    (height, width), (down, across) = plan.window, plan.stride
    window = height + (POOL - 1) * down, width + (POOL - 1) * across
    return window, (POOL * down, POOL * across)


class PooledConvolution(Operation):
    """Its blobs are the weights and the bias, which may be None."""

    def __init__(self, layer: Layer, goes_backward: bool) -> None:
        self._layer, self._goes_backward = layer, goes_backward

    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        layer, plan, (weights, bias) = self._layer, self._layer.plan, blobs
        assert weights is not None
        count, _, height, width = inputs[0].shape
        images = buffers.checked_values(inputs[0], (count, plan.inputs, height, width))
        if any(layer.pad):
            down, across = layer.pad
            images = pasted((-down, height + down, -across, width + across), [(images, 0, 0)])
        frame = Frame.of(images.shape, *pooled_geometry(plan), (0, 0))
        filters = layer.filters(weights)
        outputs = buffers.empty_images(*frame.output_shape(plan.outputs))
        winners = buffers.empty_images(*outputs.shape) if self._goes_backward else None
        _forward(plan, frame, images, filters, bias, layer.relu, outputs, winners)
        self._frame, self._images, self._winners = frame, images, winners
        self._weights = weights
        self._rectified = outputs.data if layer.relu else None
        return outputs

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        plan, (of_images,), (of_weights, of_bias) = self._layer.plan, of_inputs, of_blobs
        gradient = normalization.through_bias(gradient, self._rectified, of_bias)
        if of_weights is not None:
            images = buffers.empty_images(*self._images.shape)  # It may be read past its end.
            pointwise.copy(self._images, images)
            sums = pointwise.cleared(plan.outputs, _Pieces.of(plan).size)
            _weight_gradient(plan, self._frame, images, self._winners, gradient, sums)
            _to_weights(plan, sums, of_weights)
        if of_images is not None:
            self._write_image_gradient(gradient, of_images)

    def _write_image_gradient(self, gradient: Tensor, of_images: Tensor) -> None:
        plan, (down, across) = self._layer.plan, self._layer.pad
        pieces = pointwise.cleared(plan.outputs, _Pieces.of(plan).size)
        _to_pieces(plan, self._weights.contiguous(), pieces)
        padded = buffers.empty_images(*self._images.shape)
        _image_gradient(plan, self._frame, pieces, self._winners, gradient, padded)
        height, width = of_images.shape[2:]
        pointwise.copy(pasted((0, height, 0, width), [(padded, -down, -across)]), of_images)


@Kernel
def _forward(
    code: Code,
    plan: Plan,
    frame: Frame,
    images: Value,
    filters: Value,
    bias: Value | None,
    relu: bool,
    outputs: Value,
    winners: Value | None,
) -> None:
    """`winners` gets where in its image each largest output's window starts."""
    (down, across), line = plan.stride, frame.width * plan.inputs
    corners = [line * (y * down) + x * across * plan.inputs for y, x in _CORNERS]
    # Each vector of channels takes a register for each corner, and one for its weights.
    most = (processor().registers - 1) // (len(corners) + 1) * processor().width
    made = code.variable(code.integer(0))
    for image in code.loop(frame.count):
        pixels = images + image * frame.height * line
        for y in code.loop(frame.out_height):
            for x in code.loop(frame.out_width):
                start = y * (POOL * down) * line + x * (POOL * across * plan.inputs)
                offsets = [start + corner for corner in corners]
                for first, count in code.spans(plan.outputs, most):
                    windows = [pixels + offset for offset in offsets]
                    for channel, sums in _products(
                        code, plan, line, windows, filters, first, count
                    ):
                        largest, winner = _largest(sums, offsets)
                        if bias is not None:
                            largest += (bias + channel).load(largest.width)
                        place = made.get() + channel
                        (outputs + place).store(largest.rectified() if relu else largest)
                        if winners is not None:
                            (winners + place).store(winner)
                made.set(made.get() + plan.outputs)


def _products(
    code: Code,
    plan: Plan,
    line: Value,
    windows: list[Value],
    filters: Value,
    first: Value,
    count: int,
) -> list[tuple[Value, list[Value]]]:
    """For each vector of `count` channels: its first channel, and each window's outputs."""
    width, length = processor().width, plan.window[1] * plan.inputs
    starts = range(0, count, width)
    columns = [filter_plane(plan, filters, 0)(code.integer(0), first + start) for start in starts]
    sums = [[code.variable(code.vector(0, width)) for _ in windows] for _ in starts]
    for row in code.loop(plan.window[0]):
        for tap in code.loop(length):
            step = (row * length + tap) * processor().panel
            factors = [(column + step).load(width) for column in columns]
            for corner, window in enumerate(windows):
                number = (window + row * line + tap).load(1).spread(width)
                for own, factor in zip(sums, factors):
                    own[corner].set(number.times_plus(factor, own[corner].get()))
    return [
        (first + start, [total.get().repeated(min(width, count - start)) for total in own])
        for start, own in zip(starts, sums)
    ]


def _largest(values: list[Value], offsets: list[Value]) -> tuple[Value, Value]:
    """The first of the largest values, as in Caffe, or a NaN; and its offset."""
    width = values[0].width
    largest, winner = values[0], offsets[0].spread(width)
    for value, offset in zip(values[1:], offsets[1:]):
        wins = (value > largest) | value.is_nan()
        largest, winner = value.where(wins, largest), offset.spread(width).where(wins, winner)
    return largest, winner


@dataclass(frozen=True)
class _Pieces:
    """A window as vectors, each along one of its rows. Lanes past a row's end are dropped."""

    width: int
    places: tuple[tuple[int, int], ...]
    """The row of each, and where in the row it starts."""

    @classmethod
    def of(cls, plan: Plan) -> _Pieces:
        length = plan.window[1] * plan.inputs
        width = min(1 << (length - 1).bit_length(), processor().width)
        return cls(width, tuple(itertools.product(range(plan.window[0]), range(0, length, width))))

    @property
    def size(self) -> int:
        return self.width * len(self.places)


@Kernel
def _weight_gradient(
    code: Code,
    plan: Plan,
    frame: Frame,
    images: Value,
    winners: Value,
    gradient: Value,
    sums: Value,
) -> None:
    """Add each winner's window, times its gradient, to the pieces of its channel in `sums`."""
    pieces, line, most = _Pieces.of(plan), frame.width * plan.inputs, processor().registers - 4
    made = frame.out_height * frame.out_width * plan.outputs
    together = max(most // len(pieces.places), 1)  # Channels, so that no sum waits for the last.
    for image in code.loop(frame.count):
        pixels = images + image * frame.height * line
        for first, count in code.spans(plan.outputs, together):
            for skipped in range(0, len(pieces.places), most):
                places = pieces.places[skipped : skipped + most]
                stored = [
                    sums + (first + channel) * pieces.size + (skipped + number) * pieces.width
                    for channel in range(count)
                    for number in range(len(places))
                ]
                totals = [code.variable(place.load(pieces.width)) for place in stored]
                for output in code.loop(made, plan.outputs):
                    for channel in range(count):
                        index = image * made + first + output + channel
                        factor = (gradient + index).load(1).spread(pieces.width)
                        window = pixels + (winners + index).load(1).as_integer()
                        for (row, start), total in zip(places, totals[channel * len(places) :]):
                            values = (window + line * row + start).load(pieces.width)
                            total.set(values.times_plus(factor, total.get()))
                for place, total in zip(stored, totals):
                    place.store(total.get())


@Kernel
def _image_gradient(
    code: Code,
    plan: Plan,
    frame: Frame,
    weights: Value,
    winners: Value,
    gradient: Value,
    found: Value,
) -> None:
    """Add each channel's `weights`, in pieces, times its gradient, to its winner's window."""
    pieces, line = _Pieces.of(plan), frame.width * plan.inputs
    made, size = frame.out_height * frame.out_width * plan.outputs, frame.height * line
    found.clear(frame.count * size)
    # Images take turns, or each load would wait for a store that overlaps it.
    for first in code.loop(frame.count, _IN_TURN):
        for output in code.loop(made):
            own = weights + output % plan.outputs * pieces.size
            for turn in code.loop((frame.count - first).at_most(_IN_TURN)):
                index = (first + turn) * made + output
                factor = (gradient + index).load(1).spread(pieces.width)
                window = found + (first + turn) * size + (winners + index).load(1).as_integer()
                for number, (row, start) in enumerate(pieces.places):
                    piece = (own + number * pieces.width).load(pieces.width)
                    (window + line * row + start).increase(piece * factor)


def _each_weight(
    code: Code, plan: Plan, weights: Value, pieces: Value
) -> Iterator[tuple[Value, Value]]:
    """Where it lies in Caffe's order, and among its channel's pieces."""
    (height, width), size = plan.window, _Pieces.of(plan).size
    place = code.variable(weights)
    for output in code.loop(plan.outputs):
        for channel in code.loop(plan.inputs):
            for row in code.loop(height):
                start = pieces + output * size + row * (size // height) + channel
                for tap in code.loop(width):
                    yield place.get(), start + tap * plan.inputs
                    place.set(place.get() + 1)


@Kernel
def _to_weights(code: Code, plan: Plan, pieces: Value, weights: Value) -> None:
    for weight, in_piece in _each_weight(code, plan, weights, pieces):
        weight.store(in_piece.load(1))


@Kernel
def _to_pieces(code: Code, plan: Plan, weights: Value, pieces: Value) -> None:
    for weight, in_piece in _each_weight(code, plan, weights, pieces):
        in_piece.store(weight.load(1))
