"""How our kernels cut a convolution into matrix products.

Each tile of outputs is a row, and a block of rows is multiplied by the filters, plane by plane.
Winograd's method has 36 to 81 planes. The direct method has one, and a tile is a pixel whose row
holds its whole window.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Sequence

from fedcaffe.engines.pytorch.kernels import winograd
from fedcaffe.engines.pytorch.kernels.processor import LINE, processor
from fedcaffe.engines.pytorch.kernels.products import panels_size

FEWEST_CHANNELS = 16
"""With fewer, vectors are part empty, and the transforms cost more than they save."""

_CACHED_FLOATS = 80_000
_SQUARES = {((3, 3), (1, 1)): 6, ((5, 5), (1, 1)): 8, ((3, 3), (2, 2)): 9}
"""By window and stride."""

Pair = tuple[int, int]


class Frame(NamedTuple):
    """The sizes that a kernel learns only when it runs."""

    count: Any
    height: Any
    width: Any
    pad_y: Any
    pad_x: Any
    out_height: Any
    out_width: Any
    is_ragged: bool
    """Whether tiles reach past the outputs. This is known beforehand, and most often false."""

    @classmethod
    def of(
        cls, shape: Sequence[int], window: Pair, stride: Pair, pad: Pair, side: int = 1
    ) -> Frame:
        count, _, height, width = shape
        geometry = zip((height, width), pad, window, stride)
        down, across = ((size + 2 * p - taps) // step + 1 for size, p, taps, step in geometry)
        if min(count, down, across) < 1:  # A kernel's loops run at least once.
            raise RuntimeError(f"a window of {window} leaves nothing of {tuple(shape)}")
        return cls(count, height, width, *pad, down, across, bool(down % side or across % side))

    def input_shape(self, channels: int) -> tuple[int, int, int, int]:
        return self.count, channels, self.height, self.width

    def output_shape(self, channels: int) -> tuple[int, int, int, int]:
        return self.count, channels, self.out_height, self.out_width

    @property
    def pixels(self) -> Any:
        """Of all outputs."""
        return self.count * self.out_height * self.out_width


@dataclass(frozen=True)
class Plan:
    inputs: int
    outputs: int
    window: Pair
    stride: Pair
    square: int
    """The side of Winograd's tile of inputs, or 0 for the direct method."""

    @classmethod
    def of(cls, inputs: int, outputs: int, window: Pair, stride: Pair) -> Plan:
        square = _SQUARES.get((window, stride), 0) if inputs >= FEWEST_CHANNELS else 0
        return cls(inputs, outputs, window, stride, square)

    @cached_property
    def direct(self) -> Plan:
        return replace(self, square=0)

    @cached_property
    def variants(self) -> tuple[Plan, ...]:
        """It, and any with smaller tiles, of which less is wasted on few outputs."""
        return (self, replace(self, square=6)) if self.square == 8 else (self,)

    def fitted(self, shape: Sequence[int], pad: Pair) -> Plan:
        """The variant that takes the fewest products for these images."""
        frame = Frame.of(shape, self.window, self.stride, pad)
        return min(self.variants, key=lambda plan: plan.planes * math.prod(plan.tiles(frame)))

    @property
    def is_winograd(self) -> bool:
        return self.square > 0

    @cached_property
    def transforms(self) -> winograd.Transforms:
        if self.stride != (1, 1):
            return winograd.strided_transforms()
        return winograd.transforms(self.window[0], self.square)

    def tiles(self, frame: Frame) -> tuple[Any, Any]:
        """How many there are down and across an image."""
        down = (frame.out_height + (self.side - 1)) // self.side
        return down, (frame.out_width + (self.side - 1)) // self.side

    def blocks(self, frame: Frame) -> int:
        return math.ceil(frame.count * math.prod(self.tiles(frame)) / self.block)

    @cached_property
    def taps(self) -> int:
        return math.prod(self.window)

    @cached_property
    def side(self) -> int:
        """Of a tile of outputs."""
        return (self.square - self.window[0]) // self.stride[0] + 1 if self.is_winograd else 1

    @cached_property
    def planes(self) -> int:
        return self.square**2 if self.is_winograd else 1

    @cached_property
    def depth(self) -> int:
        """The length of a row of inputs."""
        return self.inputs if self.is_winograd else self.inputs * self.taps

    @cached_property
    def block(self) -> int:
        """Tiles at a time. Few stay in the cache; many make it worth fetching large filters."""
        if not self.is_winograd:
            least = 64
        elif self.outputs >= 128:
            least = 96
        else:
            least = 48 if self.outputs >= 64 else 24
        return math.ceil(least / processor().rows) * processor().rows

    @cached_property
    def stays_in_cache(self) -> bool:
        return self.planes * self.depth * self.outputs <= _CACHED_FLOATS

    def row_size(self, columns: int) -> int:
        """A line more than wide rows need, or they would all compete for the same cache sets."""
        lines = math.ceil(columns / LINE)
        return (lines + (lines % 8 == 0)) * LINE

    def plane_size(self, columns: int) -> int:
        return self.block * self.row_size(columns) + LINE

    @cached_property
    def filter_plane(self) -> int:
        return panels_size(self.depth, self.outputs) + LINE

    @cached_property
    def flipped_plane(self) -> int:
        return panels_size(self.outputs, self.depth) + LINE
