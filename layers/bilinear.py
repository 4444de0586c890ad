"""Bilinear upsampling, as an operation and as weights for Deconvolution layers."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, Iterable, Sequence, Tuple

import numpy as np
from pydantic import PositiveInt, field_validator

from layers.loading.settings import InputError, Settings


def _tent(size: int) -> np.ndarray:
    factor = (size + 1) // 2
    centre = factor - 1 if size % 2 else factor - 0.5
    return 1 - np.abs(np.arange(size) - centre) / factor


def bilinear_filter(filter_size: Sequence[int] = (4, 4)) -> np.ndarray:
    """The outer product of two tents, of shape (height, width), as float32."""
    if len(filter_size) != 2 or min(filter_size) < 1:
        raise InputError(f"filter_size must be a positive (height, width), not {filter_size}")
    return np.outer(_tent(filter_size[0]), _tent(filter_size[1])).astype(np.float32)


def kernel_initializer(kernels: np.ndarray) -> Callable[[Sequence[int]], np.ndarray]:
    """From fixed (h, w, channels) kernels, a maker of weights of shape (1, channels, h, w)."""
    kernels = np.array(kernels, np.float32)
    if kernels.ndim != 3:
        raise InputError(f"kernels must have shape (h, w, channels), not {kernels.shape}")
    weights = kernels.transpose(2, 0, 1)[None]

    def initialize(shape: Sequence[int]) -> np.ndarray:
        if tuple(shape) != weights.shape:
            raise InputError(f"these kernels fill shape {weights.shape}, not {tuple(shape)}")
        return weights.copy()

    return initialize


def fill_deconvolutions(net: Any, names: Iterable[str] | None = None) -> list[str]:
    """Make a net's Deconvolution layers, or the named ones, upsample each channel by itself."""
    found = [name for name, layer in net.layer_dict.items() if layer.type == "Deconvolution"]
    chosen = found if names is None else list(names)
    for name in chosen:
        if name not in found:
            raise InputError(f"the net has no Deconvolution layer '{name}'")
        inputs, outputs = net.params[name][0].data.shape[0], net.blobs[net.top_names[name][0]]
        if outputs.data.shape[1] != inputs:
            raise InputError(f"'{name}' maps {inputs} channels to {outputs.data.shape[1]}")
    for name in chosen:
        weights, *bias = (blob.data for blob in net.params[name])
        channels = np.arange(len(weights))
        weights[...] = 0
        weights[channels, channels % weights.shape[1]] = bilinear_filter(weights.shape[2:])
        for values in bias:
            values[...] = 0
    return chosen


class UpsampleSettings(Settings):
    factor: Tuple[PositiveInt, PositiveInt] = (2, 2)
    """One whole factor, or one for the height and one for the width."""

    @field_validator("factor", mode="before")
    @classmethod
    def _same_for_both(cls, given: Any) -> Any:
        return given if isinstance(given, (list, tuple)) else (given, given)


@lru_cache(maxsize=64)
def _interpolation(size: int, factor: int) -> np.ndarray:
    """The (size * factor, size) matrix of a tent deconvolution, which fades at the borders."""
    positions = (np.arange(size * factor) + 0.5) / factor - 0.5
    return np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(size))).astype(np.float32)


def upsample(maps: np.ndarray, factor: tuple[int, int]) -> np.ndarray:
    rows, columns = map(_interpolation, maps.shape[-2:], factor)
    return rows @ maps @ columns.T


def upsample_gradient(gradient: np.ndarray, factor: tuple[int, int]) -> np.ndarray:
    rows, columns = (
        _interpolation(size // step, step) for size, step in zip(gradient.shape[-2:], factor)
    )
    return rows.T @ gradient @ columns
