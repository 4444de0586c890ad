"""Matrix products and transposes, in blocks that fit the registers."""

from __future__ import annotations

import math
from typing import Callable, Iterator, Sequence

from fedcaffe.engines.pytorch.kernels.emitter import Code, Index, Value
from fedcaffe.engines.pytorch.kernels.processor import LINE, processor

_UNROLLED = 4
_MOST_LINES = 3

Matrix = Callable[[Value, Value], Value]
"""The address of a row and a column."""
Span = tuple[Value, int]
"""An address, and a count of floats."""


def by_rows(start: Value, stride: int) -> Matrix:
    return lambda row, column: start + row * stride + column


def by_panels(start: Value, rows: Index) -> Matrix:
    """Each panel of columns lies in one piece, in the order in which `multiply` reads it."""
    panel = processor().panel
    return lambda row, column: start + column // panel * panel * rows + row * panel + column % panel


def panels_size(rows: int, columns: int) -> int:
    panel = processor().panel
    return rows * panel * -(-columns // panel)


def flipped(matrix: Matrix) -> Matrix:
    return lambda row, column: matrix(column, row)


class Lookahead:
    """Asks for the memory that is needed next, a little at a time, while the core multiplies.

    Asked for in bursts, it would fill the core's few miss buffers and stall the product.
    """

    def __init__(self, code: Code, spans: Sequence[Span], steps: int) -> None:
        self._places = [code.variable(start) for start, _ in spans]
        self._strides = [min(math.ceil(size / steps), _MOST_LINES * LINE) for _, size in spans]

    def step(self) -> None:
        for place, stride in zip(self._places, self._strides):
            for offset in range(0, stride, LINE):
                (place.get() + offset).prefetch()
            place.set(place.get() + stride)


def turns(rows: int, depth: int, columns: int) -> int:
    """How often a product of this size calls `Lookahead.step`."""
    blocks = math.ceil(rows / processor().rows) * math.ceil(columns / processor().panel)
    return blocks * math.ceil(depth / _UNROLLED)


def _depths(code: Code, depth: Index, ahead: Sequence[Lookahead]) -> Iterator[Value]:
    """Each step of a product's innermost loop, which is unrolled."""
    whole, rest = code.integer(depth // _UNROLLED * _UNROLLED), code.integer(depth % _UNROLLED)
    with code.when(whole > 0):
        for first in code.loop(whole, _UNROLLED):
            for lookahead in ahead:
                lookahead.step()
            yield from (first + step for step in range(_UNROLLED))
    with code.when(rest > 0):
        yield from (whole + step for step in code.loop(rest))


def multiply(
    code: Code,
    target: Matrix,
    left: Matrix,
    right: Matrix,
    shape: tuple[Index, Index, int],
    ahead: Sequence[Lookahead],
    adds: Value | None = None,
    rounds_up: bool = True,
) -> None:
    """`target = left @ right`, or `+=` where `adds` holds. `shape` is rows, depth and columns.

    Rows that are a `Value` are rounded up to whole blocks. Columns are rounded up to whole vectors
    in `right`, and with `rounds_up` in `target` too.
    """
    rows, depth, columns = shape
    block = processor().rows
    stored = processor().rounded(columns) if rounds_up else columns
    for column, kept in code.spans(stored, processor().panel):
        width = processor().rounded(kept)
        whole_blocks = ((row, block) for row in code.loop(rows, block))
        for row, height in code.spans(rows, block) if isinstance(rows, int) else whole_blocks:
            sums = [code.variable(code.vector(0, width)) for _ in range(height)]
            for step in _depths(code, depth, ahead):
                factors = right(step, column).load(width)
                for offset, total in enumerate(sums):
                    number = left(row + offset, step).load(1).spread(width)
                    total.set(number.times_plus(factors, total.get()))
            places = [target(row + offset, column) for offset in range(height)]
            if adds is not None:
                with code.when(adds):
                    for place, total in zip(places, sums):
                        total.set(total.get() + place.load(width))
            for place, total in zip(places, sums):
                place.store(total.get().repeated(kept))


def transpose(
    code: Code, target: Matrix, source: Matrix, shape: tuple[int, int], rounds_up: bool = True
) -> None:
    """`shape` is that of `source`. For `multiply`, copies round the rows up to whole vectors."""
    size = processor().width
    for row, height in code.spans(shape[0], size):
        for column, width in code.spans(shape[1], size):
            block = [source(row + i, column).load(width).repeated(size) for i in range(height)]
            block = _transposed(block + block[:1] * (size - height))
            for offset, vector in enumerate(block[:width]):
                target(column + offset, row).store(vector.repeated(size if rounds_up else height))


def _transposed(block: list[Value]) -> list[Value]:
    """A square, by as many perfect shuffles as its side has bits."""
    size, half = len(block), len(block) // 2
    low = [lane // 2 + lane % 2 * size for lane in range(size)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        pairs = zip(block[:half], block[half:])
        block = [upper.shuffled(lanes, lower) for upper, lower in pairs for lanes in (low, high)]
    return block
