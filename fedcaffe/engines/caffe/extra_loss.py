"""The Python layer through which a `Training.loss` reaches Caffe's backward pass."""

from __future__ import annotations

from typing import Any, Sequence

import caffe
import numpy as np

from fedcaffe.methods.training import Batch, Hook


class ExtraLoss(caffe.Layer):
    """Bottoms: the hook's taps, then the labels."""

    def use(self, hook: Hook, poison_layer: Any) -> None:
        self._hook, self._poison_layer = hook, poison_layer

    def setup(self, bottom: Sequence[Any], top: Sequence[Any]) -> None:
        top[0].reshape(1)

    def reshape(self, bottom: Sequence[Any], top: Sequence[Any]) -> None:
        """Its top stays one number."""

    def forward(self, bottom: Sequence[Any], top: Sequence[Any]) -> None:
        outputs = {name: bottom[index].data for index, name in enumerate(self._hook.taps)}
        labels = bottom[len(outputs)].data.ravel().astype(np.int64)
        poisoned = (
            self._poison_layer.poisoned if self._poison_layer else np.zeros(len(labels), bool)
        )
        top[0].data[...], self._gradients = self._hook.loss(Batch(outputs, labels, poisoned))

    def backward(
        self, top: Sequence[Any], propagate: Sequence[bool], bottom: Sequence[Any]
    ) -> None:
        for index, name in enumerate(self._hook.taps):
            if propagate[index]:
                bottom[index].diff[...] = self._gradients[name]
