"""Between Caffe's weights and the planes of filters that the matrix products read."""

from __future__ import annotations

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, winograd
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.plans import Plan
from fedcaffe.engines.pytorch.kernels.processor import processor
from fedcaffe.engines.pytorch.kernels.products import Matrix, by_panels, by_rows, transpose


def empty_filters(plan: Plan) -> Tensor:
    return buffers.empty(plan.planes * plan.filter_plane)


def filters_of(plan: Plan, weights: Tensor) -> Tensor:
    filters = empty_filters(plan)
    _to_filters(plan, weights.contiguous(), filters, _panel(plan))
    return filters


def write_weight_gradient(plan: Plan, filter_gradient: Tensor, gradient: Tensor) -> None:
    _to_weights(plan, filter_gradient, gradient, _panel(plan))


def filter_plane(plan: Plan, filters: Value, plane: Value | int) -> Matrix:
    return by_panels(filters + plane * plan.filter_plane, plan.depth)


def _panel(plan: Plan) -> Tensor | None:
    """Room for one panel of outputs' weights, transposed."""
    return buffers.empty(plan.inputs * plan.taps * processor().panel) if plan.is_winograd else None


def _by_taps(plan: Plan, filters: Value) -> Matrix:
    """A weight's row counts channels and then taps, and a window's taps and then channels."""
    plane = filter_plane(plan, filters, 0)
    return lambda row, column: plane(row % plan.taps * plan.inputs + row // plan.taps, column)


@Kernel
def _to_filters(code: Code, plan: Plan, weights: Value, filters: Value, room: Value) -> None:
    size, panel = plan.inputs * plan.taps, processor().panel
    if not plan.is_winograd:
        transpose(code, _by_taps(plan, filters), by_rows(weights, size), (plan.outputs, size))
        return
    matrix = plan.transforms.filters
    for first, count in code.spans(plan.outputs, panel):
        transpose(code, by_rows(room, panel), by_rows(weights + first * size, size), (count, size))
        for channel in code.loop(plan.inputs):
            for column, width in code.spans(processor().rounded(count), processor().width):
                start = room + channel * plan.taps * panel + column
                taps = [(start + tap * panel).load(width) for tap in range(plan.taps)]
                target = filter_plane(plan, filters, 0)(channel, first + column)
                for plane, values in enumerate(winograd.transformed(matrix, taps)):
                    (target + plane * plan.filter_plane).store(values)


@Kernel
def _to_weights(code: Code, plan: Plan, filters: Value, weights: Value, room: Value) -> None:
    size, panel = plan.inputs * plan.taps, processor().panel
    if not plan.is_winograd:
        by_taps = _by_taps(plan, filters)
        transpose(code, by_rows(weights, size), by_taps, (size, plan.outputs), rounds_up=False)
        return
    matrix = plan.transforms.filters.T
    for first, count in code.spans(plan.outputs, panel):
        for channel in code.loop(plan.inputs):
            for column, width in code.spans(processor().rounded(count), processor().width):
                source = filter_plane(plan, filters, 0)(channel, first + column)
                tile = [(source + p * plan.filter_plane).load(width) for p in range(plan.planes)]
                start = room + channel * plan.taps * panel + column
                for tap, values in enumerate(winograd.transformed(matrix, tile)):
                    (start + tap * panel).store(values)
        target = by_rows(weights + first * size, size)
        transpose(code, target, by_rows(room, panel), (size, count), rounds_up=False)
