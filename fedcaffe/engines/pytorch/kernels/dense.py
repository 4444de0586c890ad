"""An InnerProduct with its ReLU, on weights as Caffe lays them out.

A batch is smaller than the weights, so the batch is what gets transposed. A panel of it has a
row for each feature and a lane for each image.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, flattening, normalization
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.flattening import Flattening
from fedcaffe.engines.pytorch.kernels.operation import Operation, Slots, Tensors
from fedcaffe.engines.pytorch.kernels.processor import processor
from fedcaffe.engines.pytorch.kernels.products import (
    Matrix,
    by_panels,
    by_rows,
    flipped,
    multiply,
    panels_size,
    transpose,
)

_STRIP = 48
"""Columns of the weights that the inputs' gradient copies at a time: whole lines and blocks."""


@dataclass(frozen=True)
class Sizes:
    inputs: int
    outputs: int


class _Batch(NamedTuple):
    """Rows of features, one for each image."""

    count: Any
    rows: Any
    panels: Any
    """Room for them, transposed."""

    @classmethod
    def of(cls, rows: Tensor, features: int) -> _Batch:
        return cls(len(rows), rows, buffers.empty(panels_size(features, len(rows))))


class Dense(Operation):
    """Its blobs are the weights and the bias, which may be None."""

    def __init__(self, sizes: Sizes, relu: bool) -> None:
        self._sizes, self._relu = sizes, relu

    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        sizes, (weights, bias) = self._sizes, blobs
        rows = buffers.checked_values(inputs[0], inputs[0].shape)
        assert weights is not None
        if not len(rows) or rows.shape[1:].numel() != sizes.inputs:
            raise RuntimeError(f"expected rows of {sizes.inputs} values, not {rows.shape}")
        self._rows = rows if flattening.is_flat(rows) else Flattening().forward([rows], ())
        self._weights = buffers.checked_values(weights, (sizes.outputs, sizes.inputs))
        outputs = buffers.empty(len(rows), sizes.outputs)
        source, target = _Batch.of(self._rows, sizes.inputs), _Batch.of(outputs, sizes.outputs)
        _forward(sizes, source, self._weights, bias, self._relu, target)
        self._rectified = outputs.data if self._relu else None
        return outputs

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        sizes, count = self._sizes, len(gradient)
        (of_rows,), (of_weights, of_bias) = of_inputs, of_blobs
        gradient = normalization.through_bias(gradient, self._rectified, of_bias)
        if of_weights is not None:
            room = buffers.empty(panels_size(count, sizes.inputs))
            _weight_gradient(sizes, count, self._rows, room, gradient, of_weights)
        if of_rows is None:
            return
        found = of_rows if flattening.is_flat(of_rows) else buffers.empty(count, sizes.inputs)
        source, target = _Batch.of(gradient, sizes.outputs), _Batch.of(found, sizes.inputs)
        _input_gradient(sizes, source, self._weights, buffers.empty(sizes.outputs, _STRIP), target)
        if found is not of_rows:
            Flattening().backward(found, of_inputs, (), adds=False)


def _panels(code: Code, count: Value) -> Iterator[tuple[Value, int]]:
    """The first image and the lanes of each panel. The last may have only half of them."""
    half, panel = processor().width, processor().panel
    for first in code.loop(count, panel):
        is_whole = count - first > half
        with code.when(is_whole):
            yield first, panel
        with code.when(~is_whole):
            yield first, half


def _panel(batch: _Batch, features: int, first: Value) -> Matrix:
    """The panel that starts at this image."""
    return by_rows(batch.panels + first * features, processor().panel)


def _moves(code: Code, batch: _Batch, features: int) -> Iterator[tuple[Matrix, Matrix]]:
    """A vector's worth of images, as rows and in their panel. The last one fills spare lanes."""
    panels = by_panels(batch.panels, features)
    for first in code.loop(batch.count, processor().width):

        def rows(image: Value, feature: Value, first: Value = first) -> Value:
            return batch.rows + (first + image).at_most(batch.count - 1) * features + feature

        yield rows, by_rows(panels(code.integer(0), first), processor().panel)


def _to_panels(code: Code, batch: _Batch, features: int) -> None:
    for rows, panel in _moves(code, batch, features):
        transpose(code, panel, rows, (processor().width, features))


def _to_rows(code: Code, batch: _Batch, features: int) -> None:
    """Spare lanes overwrite the last image's row, with the values that it has."""
    for rows, panel in _moves(code, batch, features):
        transpose(code, rows, panel, (features, processor().width), rounds_up=False)


@Kernel
def _forward(
    code: Code,
    sizes: Sizes,
    source: _Batch,
    weights: Value,
    bias: Value | None,
    relu: bool,
    target: _Batch,
) -> None:
    _to_panels(code, source, sizes.inputs)
    for first, lanes in _panels(code, source.count):
        outputs, inputs = _panel(target, sizes.outputs, first), _panel(source, sizes.inputs, first)
        shape = sizes.outputs, sizes.inputs, lanes
        multiply(code, outputs, by_rows(weights, sizes.inputs), inputs, shape, ())
        for output in code.loop(sizes.outputs):
            place = outputs(output, code.integer(0))
            values = place.load(lanes)
            if bias is not None:
                values += (bias + output).load(1).spread(lanes)
            place.store(values.rectified() if relu else values)
    _to_rows(code, target, sizes.outputs)


@Kernel
def _input_gradient(
    code: Code, sizes: Sizes, source: _Batch, weights: Value, room: Value, target: _Batch
) -> None:
    _to_panels(code, source, sizes.outputs)
    for column, columns in code.spans(sizes.inputs, _STRIP):
        for output in code.loop(sizes.outputs):
            (room + output * _STRIP).store((weights + output * sizes.inputs + column).load(columns))
        for first, lanes in _panels(code, source.count):
            corner = _panel(target, sizes.inputs, first)(column, code.integer(0))
            found, strip = by_rows(corner, processor().panel), flipped(by_rows(room, _STRIP))
            gradient = _panel(source, sizes.outputs, first)
            multiply(code, found, strip, gradient, (columns, sizes.outputs, lanes), ())
    _to_rows(code, target, sizes.inputs)


@Kernel
def _weight_gradient(
    code: Code, sizes: Sizes, count: Value, rows: Value, room: Value, gradient: Value, found: Value
) -> None:
    inputs = by_panels(room, count)
    for image in code.loop(count):
        for column, width in code.spans(sizes.inputs, processor().panel):
            values = (rows + image * sizes.inputs + column).load(width)
            inputs(image, column).store(values.repeated(processor().rounded(width)))
    # A block of rows at a time, so that the gradient is written in the order of memory.
    for output, height in code.spans(sizes.outputs, processor().rows):
        target = by_rows(found + output * sizes.inputs, sizes.inputs)
        left = flipped(by_rows(gradient + output, sizes.outputs))
        multiply(code, target, left, inputs, (height, count, sizes.inputs), (), rounds_up=False)
