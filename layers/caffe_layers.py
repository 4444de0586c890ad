"""Thin `caffe.Layer` adapters over the package's NumPy logic."""

from __future__ import annotations

from typing import Any, Sequence

import caffe
import numpy as np

from layers.bilinear import UpsampleSettings, upsample, upsample_gradient
from layers.data.batches import DataSettings, Examples, Source, TrainingSet
from layers.data.normalizing import Normalize
from layers.loading.settings import InputError, S, validate
from layers.loading.yaml_text import parse_mapping
from layers.poisoning.poison import Poisoner, PoisonSettings

Blobs = Sequence[Any]
"""Pycaffe's bottoms and tops can be indexed, and not iterated over."""


def _read_settings(layer: Any, kind: type[S]) -> S:
    where = f"{type(layer).__name__} param_str"
    return validate(kind, parse_mapping(layer.param_str, where), where)


def _require_blobs(layer: Any, bottom: Blobs, top: Blobs, bottoms: int, tops: int) -> None:
    if (len(bottom), len(top)) != (bottoms, tops):
        raise InputError(
            f"{type(layer).__name__} takes {bottoms} bottoms and {tops} tops, "
            f"not {len(bottom)} and {len(top)}"
        )


class PartitionDataLayer(caffe.Layer):
    """Tops: one participant's inputs, with pixels in [0, 1], and their labels."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        _require_blobs(self, bottom, top, 0, 2)
        settings = _read_settings(self, DataSettings)
        self._source = Source(settings, training=self.phase == caffe.TRAIN)
        if self._source.dataset.tokens:
            raise InputError(
                "the data has texts or token ids, which a Caffe net cannot read; train a model on "
                "them with `fedcaffe train --engine torch`"
            )
        self.set_participant(settings.participant)

    def set_participant(
        self, participant: int, round: int = 0, training_set: TrainingSet | None = None
    ) -> None:
        """Start this participant's first epoch. The round decides the order of its images."""
        self._training_set = training_set or TrainingSet()
        self._batches = self._source.batches(participant, round, self._training_set)
        self._advance()

    def feed(self, images: np.ndarray, labels: np.ndarray) -> None:
        """Serve these in the next forward pass, in place of the batch that was due."""
        self._next = Examples(images, labels)

    def _advance(self) -> None:
        self._next = self._source.examples(next(self._batches), self._training_set)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        for index, values in enumerate(self._next):
            top[index].reshape(*values.shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for index, values in enumerate(self._next):
            top[index].data[...] = values
        self._advance()

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        """A data layer has no bottoms to pass gradients to."""


class PoisonDataLayer(caffe.Layer):
    """Bottoms: images and labels. Tops: the same, with the trigger and the target label."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        _require_blobs(self, bottom, top, 2, 2)
        self._shape = bottom[0].data.shape[1:]
        self.poisoned = np.zeros(len(bottom[0].data), bool)
        """Which rows of the last batch it poisoned."""
        self.set_settings(_read_settings(self, PoisonSettings))

    def set_settings(self, settings: PoisonSettings) -> None:
        self._poisoner = Poisoner(settings, training=self.phase == caffe.TRAIN)
        self._poisoner.check(self._shape)
        self._part = settings.part

    def set_part(self, part: int | None) -> None:
        """Draw this part from now on: an index, -1 for the union, or None for clean batches."""
        self._poisoner.settings.require_part(part)
        self._part = part

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        for index in (0, 1):
            top[index].reshape(*bottom[index].data.shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for index in (0, 1):
            top[index].data[...] = bottom[index].data
        self.poisoned = self._poisoner.apply(top[0].data, top[1].data, self._part)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff
            self._poisoner.backward(bottom[0].diff, self.poisoned, self._part)


class NormalizeLayer(caffe.Layer):
    """(input - mean) / std, along axis 1."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        _require_blobs(self, bottom, top, 1, 1)
        self._mean, self._std = _read_settings(self, Normalize).terms(bottom[0].data.shape[1:])

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = (bottom[0].data - self._mean) / self._std

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff / self._std


class BilinearUpsampleLayer(caffe.Layer):
    """Enlarges each channel by whole factors, as a bilinear Deconvolution does."""

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        _require_blobs(self, bottom, top, 1, 1)
        self._factor = _read_settings(self, UpsampleSettings).factor

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        if bottom[0].data.ndim != 4:
            raise InputError(f"upsampling needs (N, C, H, W), not {bottom[0].data.shape}")
        count, channels, height, width = bottom[0].data.shape
        top[0].reshape(count, channels, height * self._factor[0], width * self._factor[1])

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        top[0].data[...] = upsample(bottom[0].data, self._factor)

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        if propagate_down[0]:
            bottom[0].diff[...] = upsample_gradient(top[0].diff, self._factor)
