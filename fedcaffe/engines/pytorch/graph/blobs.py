"""Blobs, and the base class of layers."""

from __future__ import annotations

import math
import operator
from typing import Any, List, Sequence

import numpy as np

from layers.loading.plugins import load_class
from layers.loading.settings import InputError


class Blob:
    """`data` and `diff` are live float32 views, which last until the blob has to grow."""

    def __init__(self, *shape: int) -> None:
        self._data = np.zeros(0, np.float32)
        self._diff = np.zeros(0, np.float32)
        self.reshape(*shape)

    def reshape(self, *shape: int) -> None:
        self.shape = tuple(map(operator.index, shape))
        if min(self.shape, default=0) < 0:
            raise InputError(f"a blob cannot have shape {self.shape}")
        self.count = math.prod(self.shape)
        if self.count > min(len(self._data), len(self._diff)):
            self._data, self._diff = np.zeros((2, self.count), np.float32)

    @property
    def data(self) -> np.ndarray:
        return self._data[: self.count].reshape(self.shape)

    @property
    def diff(self) -> np.ndarray:
        return self._diff[: self.count].reshape(self.shape)

    def share_data(self, other: Blob) -> None:
        self._data = other._data

    def share_diff(self, other: Blob) -> None:
        self._diff = other._diff

    def _axis(self, index: int) -> int:
        return self.shape[index] if index < len(self.shape) else 1

    num = property(lambda self: self._axis(0))
    channels = property(lambda self: self._axis(1))
    height = property(lambda self: self._axis(2))
    width = property(lambda self: self._axis(3))


class BlobVec(List[Blob]):
    def add_blob(self, *shape: int) -> None:
        self.append(Blob(*shape))


class Layer:
    """Subclass this as you would `caffe.Layer`: `setup`, `reshape`, `forward` and `backward`."""

    type = "Python"
    blobs: BlobVec
    param_str: str
    phase: int

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called once, before the first `reshape`."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called before every forward pass."""


def python_layer(module: str, layer: str, param_str: str, phase: int) -> Any:
    kind = load_class(module, layer)
    if not issubclass(kind, Layer):
        raise InputError(f"{module}.{layer} must subclass the stand-in's caffe.Layer")
    instance = kind.__new__(kind)  # Caffe passes __init__ an argument that Python cannot make.
    instance.blobs, instance.param_str, instance.phase = BlobVec(), param_str, phase
    return instance
