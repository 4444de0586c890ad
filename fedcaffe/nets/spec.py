"""What is known of one layer once its bottoms' shapes are."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence, Union

import numpy as np

from fedcaffe.nets.fillers import Filler, Shape
from fedcaffe.nets.schema import Message
from layers.loading.settings import InputError


class Unsupported(InputError):
    """Caffe can do this, and the layer table cannot."""


class BlobSpec(NamedTuple):
    shape: Shape
    initial: Union[Filler, np.ndarray]

    @classmethod
    def filled(cls, shape: Shape, filler: Message) -> BlobSpec:
        return cls(shape, Filler.of(filler, shape))

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        if isinstance(self.initial, Filler):
            return self.initial.draw(self.shape, random)
        return self.initial


class Spec(NamedTuple):
    tops: Sequence[Shape]
    attrs: Mapping[str, Any] = {}
    blobs: Sequence[BlobSpec] = ()


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def canonical_axis(axis: int, shape: Shape) -> int:
    require(-len(shape) <= axis < len(shape), f"axis {axis} is outside its bottom's shape {shape}")
    return axis % len(shape)
