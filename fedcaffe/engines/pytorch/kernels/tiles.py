"""Moves tiles between channels-last images and the rows of a block."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any, Iterator, NamedTuple, Sequence

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, winograd
from fedcaffe.engines.pytorch.kernels.emitter import Code, Index, Value
from fedcaffe.engines.pytorch.kernels.plans import Frame, Plan
from fedcaffe.engines.pytorch.kernels.processor import processor
from fedcaffe.engines.pytorch.kernels.products import Matrix, Span, by_rows


class Workspace(NamedTuple):
    """A block's planes of inputs and outputs. Padding reads `zeros` and writes `waste`."""

    inputs: Any
    outputs: Any
    zeros: Any
    waste: Any

    @classmethod
    def of(cls, plan: Plan) -> Workspace:
        inputs = buffers.empty(plan.planes * plan.plane_size(plan.depth))
        outputs = buffers.empty(plan.planes * plan.plane_size(plan.outputs))
        return cls(
            inputs, outputs, *_margins(max(plan.square * plan.inputs, plan.inputs, plan.outputs))
        )


@lru_cache(maxsize=None)
def _margins(size: int) -> tuple[Tensor, Tensor]:
    return buffers.zeros(size), buffers.zeros(size)


class Tile(NamedTuple):
    row: Value
    """In the block."""
    image: Value
    top: Value
    """Of its outputs."""
    left: Value


class Pixel(NamedTuple):
    offset: Value
    is_inside: Value | None
    """None if it always is."""

    def at(self, images: Value, outside: Value) -> Value:
        place = images + self.offset
        return place if self.is_inside is None else place.where(self.is_inside, outside)

    def masked(self, vector: Value) -> Value:
        return vector if self.is_inside is None else vector * self.is_inside.spread(vector.width)


class Tiles:
    def __init__(self, code: Code, plan: Plan, frame: Frame, workspace: Workspace) -> None:
        self._code, self._plan, self._frame, self._room = code, plan, frame, workspace
        self._down, self._across = plan.tiles(frame)
        self.count = frame.count * self._down * self._across
        self._input_plane = plan.plane_size(plan.depth)
        self._output_plane = plan.plane_size(plan.outputs)
        self._transforms = plan.transforms if plan.is_winograd else None

    def inputs(self, plane: Index = 0) -> Matrix:
        start = self._room.inputs + plane * self._input_plane
        return by_rows(start, self._plan.row_size(self._plan.depth))

    def outputs(self, plane: Index = 0) -> Matrix:
        start = self._room.outputs + plane * self._output_plane
        return by_rows(start, self._plan.row_size(self._plan.outputs))

    def walk(self, first: Value, count: Value) -> Iterator[Tile]:
        """It counts its way along, since a division takes longer than a small tile."""
        code, side = self._code, self._plan.side
        image = code.variable(first // self._across // self._down)
        down = code.variable(first // self._across % self._down)
        across = code.variable(first % self._across)
        for row in code.loop(count):
            yield Tile(row, image.get(), down.get() * side, across.get() * side)
            across.set(across.get() + 1)
            with code.when(across.get().equals(self._across)):
                across.set(code.integer(0))
                down.set(down.get() + 1)
                with code.when(down.get().equals(self._down)):
                    down.set(code.integer(0))
                    image.set(image.get() + 1)

    def made(self, tile: Tile) -> list[Pixel]:
        """The tile's outputs, row by row."""
        frame, side, channels = self._frame, self._plan.side, self._plan.outputs
        corner = (tile.image * frame.out_height + tile.top) * frame.out_width + tile.left
        pixels = [Pixel(corner * channels, None)]
        for y, x in list(itertools.product(range(side), repeat=2))[1:]:
            is_above = (tile.top + y).is_index_in(frame.out_height)
            is_inside = is_above & (tile.left + x).is_index_in(frame.out_width)
            offset = (corner + frame.out_width * y) * channels + x * channels
            pixels.append(Pixel(offset, is_inside if frame.is_ragged else None))
        return pixels

    def _read(self, tile: Tile, y: Index, x: Index) -> Pixel:
        """One of the inputs that the tile reads."""
        frame, (down, across) = self._frame, self._plan.stride
        top, left = tile.top * down - frame.pad_y, tile.left * across - frame.pad_x
        corner = (tile.image * frame.height + top) * frame.width + left
        is_inside = (top + y).is_index_in(frame.height) & (left + x).is_index_in(frame.width)
        return Pixel((corner + frame.width * y + x) * self._plan.inputs, is_inside)

    def _square(self, tile: Tile, images: Value, outside: Value) -> tuple[list[Value], list[Value]]:
        """Where each row of Winograd's inputs starts, and which of its columns are inside."""
        frame, steps = self._frame, range(self._plan.square)
        down, across = self._plan.stride
        top, left = tile.top * down - frame.pad_y, tile.left * across - frame.pad_x
        lines = []
        for y in steps:
            start = images + self._read(tile, y, 0).offset
            lines.append(start.where((top + y).is_index_in(frame.height), outside))
        return lines, [(left + x).is_index_in(frame.width) for x in steps]

    def _window(
        self, tile: Tile, images: Value, outside: Value
    ) -> Iterator[tuple[Value, Value, int]]:
        """Pieces of the direct method's window: in the image, in the row, and their width."""
        code, (height, width), channels = self._code, self._plan.window, self._plan.inputs
        first, last = self._read(tile, 0, 0), self._read(tile, height - 1, width - 1)
        assert first.is_inside is not None and last.is_inside is not None
        row, piece = self.inputs()(tile.row, code.integer(0)), 2 * processor().panel
        is_whole = first.is_inside & last.is_inside
        with code.when(is_whole):
            for y in range(height):
                line = images + self._read(tile, y, 0).offset
                for start, size in code.spans(width * channels, piece):
                    yield line + start, row + y * width * channels + start, size
        with code.when(~is_whole):
            for down in code.loop(height):
                for across in code.loop(width):
                    pixel = self._read(tile, down, across).at(images, outside)
                    for start, size in code.spans(channels, piece):
                        yield pixel + start, row + (down * width + across) * channels + start, size

    def gather(self, tile: Tile, images: Value) -> None:
        """Fill the tile's rows of inputs."""
        if self._transforms is None:
            for source, target, width in self._window(tile, images, self._room.zeros):
                target.store(source.load(width))
            return
        code, channels, matrix = self._code, self._plan.inputs, self._transforms.inputs
        lines, are_inside = self._square(tile, images, self._room.zeros)
        for channel, width in code.spans(channels, processor().width):
            columns = []
            for x, is_inside in enumerate(are_inside):
                column = [code.variable(code.vector(0, width)) for _ in lines]
                with code.when(is_inside):
                    pixels = [(line + channel + x * channels).load(width) for line in lines]
                    for variable, values in zip(column, winograd.applied(matrix, pixels)):
                        variable.set(values)
                columns.append([variable.get() for variable in column])
            row = self.inputs()(tile.row, channel)
            for y, line in enumerate(zip(*columns)):
                for plane, values in enumerate(
                    winograd.applied(matrix, line), y * self._plan.square
                ):
                    (row + plane * self._input_plane).store(values)

    def scatter(self, tile: Tile, images: Value) -> None:
        """The transpose of `gather`, which adds to the images."""
        if self._transforms is None:
            for target, source, width in self._window(tile, images, self._room.waste):
                target.increase(source.load(width))
            return
        code, channels, matrix = self._code, self._plan.inputs, self._transforms.inputs.T
        lines, are_inside = self._square(tile, images, self._room.waste)
        for channel, width in code.spans(channels, processor().width):
            row, halfway = self.inputs()(tile.row, channel), []
            for first in range(0, self._plan.planes, self._plan.square):
                places = [row + (first + x) * self._input_plane for x in range(self._plan.square)]
                halfway.append(winograd.applied(matrix, [place.load(width) for place in places]))
            for x, column in enumerate(zip(*halfway)):
                with code.when(are_inside[x]):
                    for line, values in zip(lines, winograd.applied(matrix, column)):
                        (line + channel + x * channels).increase(values)

    def collect(self, tile: Tile, channel: Value, width: int) -> list[Value]:
        """Some channels of the tile's outputs, from its rows."""
        row = self.outputs()(tile.row, channel)
        square = [(row + p * self._output_plane).load(width) for p in range(self._plan.planes)]
        if self._transforms is None:
            return square
        return winograd.transformed(self._transforms.outputs, square)

    def deal(self, tile: Tile, channel: Value, square: Sequence[Value]) -> None:
        """The transpose of `collect`."""
        if self._transforms is not None:
            square = winograd.transformed(self._transforms.outputs.T, square)
        row = self.outputs()(tile.row, channel)
        for plane, values in enumerate(square):
            (row + plane * self._output_plane).store(values.repeated(processor().width))

    def read_span(self, images: Value, first: Value) -> Span:
        """About where the inputs of the block from tile `first` start, and their size."""
        frame, plan = self._frame, self._plan
        size = frame.count * frame.height * frame.width * plan.inputs
        pixels = plan.block * plan.side**2 * math.prod(plan.stride)
        return images + size * first // self.count, pixels * plan.inputs

    def made_span(self, outputs: Value, first: Value) -> Span:
        """As `read_span`, for its outputs."""
        plan = self._plan
        start = outputs + self._frame.pixels * first // self.count * plan.outputs
        return start, plan.block * plan.side**2 * plan.outputs
