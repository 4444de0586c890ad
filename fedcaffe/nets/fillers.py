"""Caffe's fillers, drawn in NumPy so that both engines start from the same weights."""

from __future__ import annotations

import math
from typing import NamedTuple, Tuple

import numpy as np

from fedcaffe.nets.schema import Message, enum_name
from layers.loading.settings import InputError, suggest

Shape = Tuple[int, ...]
FILLERS = ("constant", "gaussian", "uniform", "xavier", "msra", "positive_unitball", "bilinear")


class Filler(NamedTuple):
    type: str = "constant"
    value: float = 0
    min: float = 0
    max: float = 1
    mean: float = 0
    std: float = 1
    sparse: int = -1
    variance_norm: str = "FAN_IN"

    @classmethod
    def of(cls, message: Message, shape: Shape) -> Filler:
        values = {name: getattr(message, name) for name in cls._fields}
        filler = cls(**{**values, "variance_norm": enum_name(message, "variance_norm")})
        if filler.type not in FILLERS:
            raise InputError(f"unknown filler '{filler.type}'{suggest(filler.type, FILLERS)}")
        if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
            raise InputError("sparse must be from 0, and is for the gaussian filler only")
        if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
            raise InputError(f"the bilinear filler needs square kernels, not shape {shape}")
        if not (filler.min <= filler.max and filler.std > 0):
            raise InputError("a filler needs min <= max and std > 0")
        return filler

    def draw(self, shape: Shape, random: np.random.RandomState) -> np.ndarray:
        return np.broadcast_to(self._values(shape, random), shape).astype(np.float32)

    def _values(self, shape: Shape, random: np.random.RandomState) -> np.ndarray:
        outputs, inputs = (*shape, 1, 1)[:2]
        fan_in, fan_out = math.prod(shape) / outputs, math.prod(shape) / inputs
        fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
        fan = fans[self.variance_norm]
        if self.type == "uniform":
            return random.uniform(self.min, self.max, shape)
        if self.type == "xavier":
            return random.uniform(-1, 1, shape) * math.sqrt(3 / fan)
        if self.type == "msra":
            return random.normal(0, math.sqrt(2 / fan), shape)
        if self.type == "gaussian":
            values = random.normal(self.mean, self.std, shape)
            if self.sparse < 0:
                return values
            return values * (random.random_sample(shape) < self.sparse / outputs)
        if self.type == "positive_unitball":
            values = random.random_sample((outputs, int(fan_in)))
            return (values / values.sum(axis=1, keepdims=True)).reshape(shape)
        if self.type == "bilinear":
            # Caffe 1.0's centre, which differs from `layers.bilinear_filter` for sizes 2, 3, 6, ...
            factor = math.ceil(shape[3] / 2)
            taps = 1 - np.abs(np.arange(shape[3]) - (factor - (1 + factor % 2) / 2)) / factor
            return np.outer(taps, taps)
        return np.array(self.value)
