"""A model in the hand: NumPy in and out, on either engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Mapping, Protocol, Sequence

import numpy as np

from fedcaffe.methods.training import Prepared
from layers.data.batches import Examples
from layers.loading.settings import InputError
from layers.text.rows import Tokens, are_well_formed, random_rows

_RANDOM_TOKENS = 16


class Network(ABC):
    """The run's net, on whatever `weights` it is given.

    Images are float32 inputs, as the data layer gives them. A tap is a blob's name, or
    `images`, `logits` or `features`: the input of the last layer that has a weight matrix.
    All but `train` and `gradient` use the TEST net.
    """

    image_shape: tuple[int, ...]
    classes: int
    layer_taps: Sequence[str]
    """The outputs of the layers that have a weight matrix or filters."""
    tokens: Tokens | None = None
    """For text, its vocabulary's size and its kind of labels. Images are then rows of tokens."""

    def random_inputs(self, random: np.random.RandomState, count: int) -> np.ndarray:
        """Uniform noise or, for text, rows of 16 random tokens."""
        if self.tokens:
            return random_rows(random, [_RANDOM_TOKENS] * count, self.image_shape, self.tokens)
        return random.random_sample((count, *self.image_shape)).astype(np.float32)

    @abstractmethod
    def logits(self, weights: np.ndarray, images: np.ndarray) -> np.ndarray:
        """A row of scores for each image."""

    @abstractmethod
    def forward(
        self, weights: np.ndarray, images: np.ndarray, taps: Sequence[str] = ("logits", "features")
    ) -> Mapping[str, np.ndarray]:
        """Each tap's values."""

    @abstractmethod
    def backward(
        self,
        weights: np.ndarray,
        images: np.ndarray,
        logit_gradient: np.ndarray,
        taps: Sequence[str] = ("images",),
    ) -> Mapping[str, np.ndarray]:
        """The gradient at each tap, of a loss whose gradient at the logits is given."""

    @abstractmethod
    def input_gradient(
        self, weights: np.ndarray, images: np.ndarray, labels: np.ndarray | int
    ) -> np.ndarray:
        """The gradient at each image of its own cross-entropy."""

    def patch_gradients(
        self,
        models: Sequence[np.ndarray],
        images: np.ndarray,
        labels: np.ndarray | int,
        patch: np.ndarray,
    ) -> list[np.ndarray]:
        """The `input_gradient` under each model's weights, but 0 outside `patch`.

        `patch` is a mask in the shape of one image. A small one makes this faster.
        """
        found = (self.input_gradient(weights, images, labels) for weights in models)
        return [np.where(patch, gradient, 0) for gradient in found]

    @abstractmethod
    def train(
        self,
        weights: np.ndarray,
        images: np.ndarray,
        labels: np.ndarray | int,
        epochs: int | None = None,
        rate: float | None = None,
        training: Prepared = (),
        augment: bool = True,
    ) -> np.ndarray:
        """The update from training as an honest participant does in this round.

        Without `epochs`, it takes as many steps as a participant of mean size. A `rate` is
        constant. With `augment`, the data layer's flips and crops apply.
        """

    @abstractmethod
    def gradient(
        self, weights: np.ndarray, images: np.ndarray, labels: np.ndarray | int
    ) -> np.ndarray:
        """The training loss's gradient at the parameters: its mean over one pass's batches."""


class Inputs(Protocol):
    """What a net takes, and how many classes it gives."""

    @property
    def image_shape(self) -> tuple[int, ...]: ...

    @property
    def classes(self) -> int: ...

    @property
    def tokens(self) -> Tokens | None: ...


def as_images(given: Any, net: Inputs) -> np.ndarray:
    images, shape = np.asarray(given), net.image_shape
    if net.tokens:
        return _as_tokens(images, shape, net.tokens)
    if images.dtype.kind != "f" or images.shape[1:] != shape:
        raise InputError(
            f"images must be floats of shape (N, {', '.join(map(str, shape))}), with 1 for white, "
            f"not {images.dtype} of shape {images.shape}"
        )
    return np.ascontiguousarray(images, np.float32)


def _as_tokens(rows: np.ndarray, shape: tuple[int, ...], tokens: Tokens) -> np.ndarray:
    is_whole = rows.dtype.kind in "iuf" and bool((rows % 1 == 0).all())
    if not (is_whole and rows.shape[1:] == shape and are_well_formed(rows, tokens)):
        raise InputError(
            f"inputs must be rows of tokens, of shape (N, {', '.join(map(str, shape))}) with "
            f"ids under {tokens.vocabulary} and then -1 for padding, not these "
            f"{rows.dtype} of shape {rows.shape}"
        )
    return np.ascontiguousarray(rows, np.int32)


def as_examples(images: Any, labels: Any, net: Inputs) -> Examples:
    """One label will do for all."""
    images, labels, classes = as_images(images, net), np.asarray(labels), net.classes
    if not (len(images) and np.isfinite(images).all()):
        raise InputError("there must be at least one image, and only finite pixels")
    if labels.shape not in ((), (len(images),)) or not np.isin(labels, np.arange(classes)).all():
        raise InputError(f"labels must be one for each image, from 0 to {classes - 1}")
    return Examples(images, np.broadcast_to(labels, len(images)).astype(np.int64))
