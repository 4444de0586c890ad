"""Cuts a box from images with a patch pasted over them, in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.kernels.compiler import Kernel
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value
from fedcaffe.engines.pytorch.kernels.processor import processor


@dataclass(frozen=True)
class _Pixels:
    channels: int


class _Sheet(NamedTuple):
    """Images, and where they lie."""

    images: Any
    top: Any
    left: Any
    height: Any
    width: Any

    @classmethod
    def of(cls, images: Tensor, like: Tensor, top: int, left: int) -> _Sheet:
        _, _, height, width = images.shape
        images = buffers.checked_values(images, (*like.shape[:2], height, width))
        return cls(images, top, left, height, width)

    def pixel(self, image: Value, y: Value, x: Value) -> Value:
        return (image * self.height + y) * self.width + x


def pasted(box: Sequence[int], layers: Sequence[tuple[Tensor, int, int]]) -> Tensor:
    """`box` is top, bottom, left and right. Each layer is images, with their top and left.

    Later layers cover earlier ones, and what none covers is zero.
    """
    top, bottom, left, right = box
    first = layers[0][0]
    count, channels = first.shape[:2]
    result = buffers.empty_images(count, channels, bottom - top, right - left)
    sheets = tuple(_Sheet.of(images, first, *corner) for images, *corner in layers)
    target = _Sheet.of(result, first, top, left)
    _paste(_Pixels(channels), count, sheets, buffers.zeros(channels), target)
    return result


@Kernel
def _paste(
    code: Code, pixels: _Pixels, count: Value, sheets: Sequence[_Sheet], zeros: Value, box: _Sheet
) -> None:
    for image in code.loop(count):
        for y in code.loop(box.height):
            for x in code.loop(box.width):
                source = zeros
                for sheet in sheets:
                    down, across = box.top + y - sheet.top, box.left + x - sheet.left
                    covers = down.is_index_in(sheet.height) & across.is_index_in(sheet.width)
                    place = sheet.images + sheet.pixel(image, down, across) * pixels.channels
                    source = place.where(covers, source)
                target = box.images + box.pixel(image, y, x) * pixels.channels
                for channel, width in code.spans(pixels.channels, processor().width):
                    (target + channel).store((source + channel).load(width))
