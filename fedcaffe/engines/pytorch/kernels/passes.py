"""A convolution's forward and backward pass, a block of tiles at a time."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.filters import filter_plane
from fedcaffe.engines.pytorch.kernels.normalization import Moments, Statistics, Upstream
from fedcaffe.engines.pytorch.kernels.plans import Frame, Plan
from fedcaffe.engines.pytorch.kernels.processor import processor
from fedcaffe.engines.pytorch.kernels.products import (
    Lookahead,
    Span,
    by_panels,
    flipped,
    multiply,
    transpose,
    turns,
)
from fedcaffe.engines.pytorch.kernels.tiles import Pixel, Tile, Tiles, Workspace


class Ending(NamedTuple):
    """What is done to the outputs while they are in registers, in this order. Any may be absent."""

    bias: Any = None
    moments: Any = None
    shortcut: Any = None
    relu: bool = False


class Gradients(NamedTuple):
    """Where they go. Either may be None. `flipped` is workspace for the filters, transposed."""

    filters: Any
    images: Any
    flipped: Any
    adds: bool = False
    """Whether `images` holds a gradient already, which this one is added to."""


@Kernel
def forward(
    code: Code,
    plan: Plan,
    frame: Frame,
    workspace: Workspace,
    images: Value,
    filters: Value,
    ending: Ending,
    outputs: Value,
) -> None:
    tiles = Tiles(code, plan, frame, workspace)
    for first in code.loop(tiles.count, plan.block):
        count = (tiles.count - first).at_most(plan.block)
        for tile in tiles.walk(first, count):
            tiles.gather(tile, images)
        steps = turns(plan.block, plan.depth, plan.outputs)
        spans = [tiles.read_span(images, first + plan.block), tiles.made_span(outputs, first)]
        spans += [] if ending.shortcut is None else [tiles.made_span(ending.shortcut, first)]
        images_ahead = Lookahead(code, spans, steps * plan.planes)
        for plane in code.loop(plan.planes):
            ahead = [
                images_ahead,
                Lookahead(code, _next_plane(plan, workspace, plane, filters), steps),
            ]
            operands = tiles.inputs(plane), filter_plane(plan, filters, plane)
            shape = count, plan.depth, plan.outputs
            multiply(code, tiles.outputs(plane), *operands, shape, ahead)
        for tile in tiles.walk(first, count):
            pixels = tiles.made(tile)
            for channel, width in code.spans(plan.outputs, processor().width):
                square = tiles.collect(tile, channel, width)
                if ending.bias is not None:
                    bias = (ending.bias + channel).load(width)
                    square = [values + bias for values in square]
                if ending.moments is not None:
                    block = first // plan.block
                    moments = Moments.places(ending.moments + channel, block, plan.outputs)
                    _measure(code, moments, tile, pixels, square)
                for pixel, values in zip(pixels, square):
                    if ending.shortcut is not None:
                        values += (pixel.at(ending.shortcut, workspace.zeros) + channel).load(width)
                    values = values.rectified() if ending.relu else values
                    (pixel.at(outputs, workspace.waste) + channel).store(values)


def _next_plane(
    plan: Plan, workspace: Workspace, plane: Value, *filters: Value | None
) -> list[Span]:
    """Its operands, if they do not stay in the cache."""
    if plan.stays_in_cache or not plan.is_winograd:
        return []
    planes = [
        (workspace.inputs, plan.plane_size(plan.depth)),
        (workspace.outputs, plan.plane_size(plan.outputs)),
        *((start, plan.filter_plane) for start in filters if start is not None),
    ]
    return [(start + (plane + 1) * size, size) for start, size in planes]


def _measure(
    code: Code, moments: Moments, tile: Tile, pixels: Sequence[Pixel], square: Sequence[Value]
) -> None:
    width = square[0].width
    with code.when(tile.row.equals(0)):
        moments.origin.store(square[0])
    origin = moments.origin.load(width)
    count = total = squares = code.vector(0, width)
    for pixel, values in zip(pixels, square):
        distance = pixel.masked(values - origin)
        count += pixel.masked(code.vector(1, width))
        total, squares = total + distance, distance.times_plus(distance, squares)
    moments.pixels.increase(count)
    moments.total.increase(total)
    moments.squares.increase(squares)


@Kernel
def backward(
    code: Code,
    plan: Plan,
    frame: Frame,
    workspace: Workspace,
    images: Value,
    filters: Value,
    upstream: Upstream,
    gradients: Gradients,
) -> None:
    """The transpose of each step of `forward`, so both gradients share the outputs' transform."""
    tiles = Tiles(code, plan, frame, workspace)
    of_filters, of_images = gradients.filters is not None, gradients.images is not None
    steps = of_filters * turns(plan.depth, plan.block, plan.outputs)
    steps += of_images * turns(plan.block, plan.outputs, plan.depth)
    for first in code.loop(tiles.count, plan.block):
        count, after = (tiles.count - first).at_most(plan.block), first + plan.block
        for tile in tiles.walk(first, count):
            _deal(code, plan, workspace, tiles, tile, upstream)
            if of_filters:
                tiles.gather(tile, images)
        spans = [tiles.read_span(images, after), tiles.made_span(upstream.gradient, after)]
        spans += [] if upstream.raw is None else [tiles.made_span(upstream.raw, after)]
        spans += [tiles.read_span(gradients.images, first)] if of_images else []
        images_ahead = Lookahead(code, spans, steps * plan.planes)
        read = gradients.flipped.where(first > 0, filters) if of_images else None
        for plane in code.loop(plan.planes):
            inputs, outputs = tiles.inputs(plane), tiles.outputs(plane)
            spans = _next_plane(plan, workspace, plane, gradients.filters, read)
            ahead = [images_ahead, Lookahead(code, spans, steps)]
            if of_filters:
                target = filter_plane(plan, gradients.filters, plane)
                shape = plan.depth, count, plan.outputs
                multiply(code, target, flipped(inputs), outputs, shape, ahead, adds=first > 0)
            if of_images:
                # A lone block is done with a plane at once, so all can share one place in cache.
                place = (plane * plan.flipped_plane).where(tiles.count > plan.block, 0)
                right = by_panels(gradients.flipped + place, plan.outputs)
                with code.when(first.equals(0)):
                    source = filter_plane(plan, filters, plane)
                    transpose(code, right, source, (plan.depth, plan.outputs))
                multiply(code, inputs, outputs, right, (count, plan.outputs, plan.depth), ahead)
        for tile in tiles.walk(first, count) if of_images else ():
            if not gradients.adds:
                # An image is cleared at its first tile, so that it is in the cache for the rest.
                with code.when((tile.top + tile.left).equals(0)):
                    size = frame.height * frame.width * plan.inputs
                    (gradients.images + tile.image * size).clear(size)
            tiles.scatter(tile, gradients.images)


def _deal(
    code: Code, plan: Plan, workspace: Workspace, tiles: Tiles, tile: Tile, upstream: Upstream
) -> None:
    pixels = tiles.made(tile)
    for channel, width in code.spans(plan.outputs, processor().width):
        square = [(p.at(upstream.gradient, workspace.zeros) + channel).load(width) for p in pixels]
        if upstream.table is not None:
            statistics = Statistics.read(upstream.table + channel, plan.outputs, width)
            for index, pixel in enumerate(pixels):
                raw = (pixel.at(upstream.raw, workspace.zeros) + channel).load(width)
                passed = statistics.passed(square[index], raw) if upstream.relu else square[index]
                square[index] = pixel.masked(statistics.gradient(passed, raw))
        tiles.deal(tile, channel, square)
