"""A small U-Net in NumPy, so that an attack can learn a generator beside either engine's net.

Two 3x3 convolutions at half size lie between two at full size, with a sum as the skip. Each output
pixel has a bias of its own, since so shallow a net cannot tell where it is. The last
convolution is centred in each image: otherwise it can saturate at -1 everywhere, and stop learning.
"""

from __future__ import annotations

from typing import Dict, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Parameters = Dict[str, np.ndarray]

_WIDTH = 8


def initial(shape: tuple[int, ...], random: np.random.RandomState) -> Parameters:
    channels, height, width = shape
    sizes = {
        "first": (channels, _WIDTH),
        "down": (_WIDTH, 2 * _WIDTH),
        "up": (2 * _WIDTH, _WIDTH),
        "last": (_WIDTH, channels),
    }
    parameters = {}
    for name, (inputs, outputs) in sizes.items():
        parameters[name] = random.normal(0, (9 * inputs) ** -0.5, (3, 3, inputs, outputs))
        parameters[f"{name}_bias"] = np.zeros(outputs)
    del parameters["last_bias"]
    parameters["pixel_bias"] = np.zeros((height, width, channels))
    return {name: values.astype(np.float32) for name, values in parameters.items()}


class Pass:
    """A forward pass on (N, C, H, W) images, which can then go backward."""

    def __init__(self, parameters: Mapping[str, np.ndarray], images: np.ndarray) -> None:
        self._parameters = parameters
        self._windows: Parameters = {}
        self._first = np.maximum(self._convolve("first", images.transpose(0, 2, 3, 1)), 0)
        self._down = np.maximum(self._convolve("down", self._first[:, ::2, ::2]), 0)
        self._up = np.maximum(self._convolve("up", self._down), 0)
        height, width = images.shape[2:]
        doubled = self._up.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width]
        last = _centred(self._convolve("last", self._first + doubled))
        self.output = np.tanh(last + parameters["pixel_bias"]).transpose(0, 3, 1, 2)

    def _convolve(self, name: str, values: np.ndarray) -> np.ndarray:
        self._windows[name] = windows = _windows(values)
        convolved = _product(windows, self._parameters[name])
        return np.asarray(convolved + self._parameters.get(f"{name}_bias", 0))

    def backward(self, at_output: np.ndarray) -> Parameters:
        """The gradient at each parameter."""
        at_pixels = (at_output * (1 - self.output**2)).transpose(0, 2, 3, 1)
        at = {"last": _centred(at_pixels)}
        at_sum = self._at_input("last", at["last"])
        at["up"] = _halved(at_sum) * (self._up > 0)
        at["down"] = self._at_input("up", at["up"]) * (self._down > 0)
        at_sum[:, ::2, ::2] += self._at_input("down", at["down"])
        at["first"] = at_sum * (self._first > 0)
        gradients = {"pixel_bias": at_pixels.sum(axis=0)}
        for name, gradient in at.items():
            products = _rows(self._windows[name]).T @ _rows(gradient)
            gradients[name] = products.reshape(self._parameters[name].shape)
            if name != "last":
                gradients[f"{name}_bias"] = _rows(gradient).sum(axis=0)
        return gradients

    def _at_input(self, name: str, gradient: np.ndarray) -> np.ndarray:
        return _product(_windows(gradient), self._parameters[name][::-1, ::-1].swapaxes(2, 3))


def _windows(values: np.ndarray) -> np.ndarray:
    """For each pixel, the channels of its 3x3 neighbours, row by row."""
    padded = np.pad(values, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = sliding_window_view(np.ascontiguousarray(padded), (3, 3), axis=(1, 2))
    return windows.transpose(0, 1, 2, 4, 5, 3).reshape(*values.shape[:3], -1)


def _centred(values: np.ndarray) -> np.ndarray:
    return np.asarray(values - values.mean(axis=(1, 2), keepdims=True))


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


def _product(windows: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return np.reshape(_rows(windows) @ _rows(kernel), (*windows.shape[:3], kernel.shape[-1]))


def _halved(values: np.ndarray) -> np.ndarray:
    """Sums of 2x2 blocks, the last of which may be cut."""
    rows = np.add.reduceat(values, np.arange(0, values.shape[1], 2), axis=1)
    return np.asarray(np.add.reduceat(rows, np.arange(0, values.shape[2], 2), axis=2))
