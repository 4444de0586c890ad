"""Between channels-last images and rows in Caffe's order, channel after channel."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, pointwise
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.operation import Operation, Slots, Tensors
from fedcaffe.engines.pytorch.kernels.products import by_rows, transpose


@dataclass(frozen=True)
class _Matrix:
    rows: int
    columns: int


def is_flat(values: Tensor) -> bool:
    """Whether their memory is in the order of rows already."""
    return values.ndim != 4 or 1 in (values.shape[1], values.shape[2] * values.shape[3])


class Flattening(Operation):
    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        values = buffers.checked_values(inputs[0], inputs[0].shape)
        rows = buffers.empty(len(values), values.shape[1:].numel())
        if is_flat(values):
            pointwise.copy(values, rows)
        else:
            count, channels, height, width = values.shape
            _transpose_each(_Matrix(height * width, channels), count, values, rows)
        return rows

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        (found,) = of_inputs
        assert found is not None
        if is_flat(found):
            pointwise.copy(gradient, found)
        else:
            count, channels, height, width = found.shape
            _transpose_each(_Matrix(channels, height * width), count, gradient, found)


@Kernel
def _transpose_each(
    code: Code, matrix: _Matrix, count: Value, source: Value, target: Value
) -> None:
    rows, columns = matrix.rows, matrix.columns
    for start in code.loop(count * (rows * columns), rows * columns):
        matrices = by_rows(target + start, rows), by_rows(source + start, columns)
        transpose(code, *matrices, (rows, columns), rounds_up=False)
