"""A layer of the table behind pycaffe's layer interface."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.graph import ops
from fedcaffe.engines.pytorch.graph.blobs import Blob, BlobVec, Layer
from fedcaffe.engines.pytorch.stand_in import mode
from fedcaffe.nets.schema import Message
from fedcaffe.nets.spec import require
from fedcaffe.nets.table import describe
from layers.loading.settings import InputError

# Caffe's backward pass of these reads the blobs as they are now, and nothing of the forward pass.
_WITHOUT_MEMORY = (
    "Convolution Deconvolution InnerProduct Concat Slice Split Crop Flatten Reshape".split()
)


class BuiltinLayer(Layer):
    def __init__(self, message: Message) -> None:
        self._message = message
        self.type, self.blobs = message.type, BlobVec()
        self.learns: list[bool] = []
        self._outputs: Sequence[Tensor] = []
        self._leaves: list[Tensor] | None = None

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        spec = describe(self._message, [blob.shape for blob in bottom])
        for blob in spec.blobs:
            self.blobs.add_blob(*blob.shape)
            self.blobs[-1].data[...] = blob.draw(
                np.random.RandomState(int(torch.randint(2**31, ())))
            )
        for target, shape, filler in zip(
            top, spec.tops, spec.attrs.get("fillers", [None] * len(top))
        ):
            if not bottom:
                target.reshape(*shape)
                target.data[...] = filler.value if filler else 0
        self._attrs = spec.attrs

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if not bottom:  # The user may have reshaped an input.
            return
        spec = describe(self._message, [blob.shape for blob in bottom])
        wanted, held = [blob.shape for blob in spec.blobs], [blob.shape for blob in self.blobs]
        require(
            wanted == held, f"layer '{self._message.name}' holds {held}, and now needs {wanted}"
        )
        self._attrs = spec.attrs
        for target, shape in zip(top, spec.tops):
            target.reshape(*shape)

    def _trace(self, bottom: Sequence[Blob]) -> None:
        device = mode.device()
        tensors = [torch.tensor(blob.data, device=device) for blob in (*bottom, *self.blobs)]
        self._leaves = tensors[: len(bottom)] if self.type == "BatchNorm" else tensors
        inputs = [tensor.requires_grad_() for tensor in self._leaves][: len(bottom)]
        with torch.enable_grad(), devices.arithmetic(device, "float32"):
            if self.type == "BatchNorm":
                self._outputs = self._batch_norm(inputs, *tensors[len(bottom) :])
            else:
                self._outputs = ops.apply(self.type, self._attrs, inputs, tensors[len(bottom) :])

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._trace(bottom)
        fillers = self._attrs.get("fillers")
        for index, (blob, output) in enumerate(zip(top, self._outputs)):
            if not (fillers and fillers[index].type == "constant"):  # Users write into those.
                blob.data[...] = output.detach().cpu().numpy()

    def _batch_norm(
        self, x: ops.Tensors, sums: Tensor, squares: Tensor, count: Tensor
    ) -> ops.Tensors:
        factor = 1 / count if count else 0
        moments = [sums * factor, squares * factor]
        # With a fraction of 0, the op leaves this batch's own statistics in `moments`.
        outputs = ops.apply(self.type, {**self._attrs, "fraction": 0}, x, moments)
        if not self._attrs["stored"]:
            for blob, added in zip(self.blobs, [*moments, torch.ones(1)]):
                blob.data[...] = self._attrs["fraction"] * blob.data + added.cpu().numpy()
        return outputs

    def _is_traced(self, blobs: Sequence[Blob]) -> bool:
        traced = [leaf.detach().cpu().numpy() for leaf in self._leaves or ()]
        return bool(traced) and all(map(np.array_equal, traced, (blob.data for blob in blobs)))

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        if self.type in _WITHOUT_MEMORY and not self._is_traced([*bottom, *self.blobs]):
            self._trace(bottom)
        if self._leaves is None:
            raise InputError(f"layer '{self._message.name}': call forward() before backward()")
        pairs = [(y, blob) for y, blob in zip(self._outputs, top) if y.requires_grad]
        found: Sequence[Tensor | None] = [None] * (len(bottom) + len(self.blobs))
        if pairs:
            seeds = [torch.tensor(blob.diff, device=y.device) for y, blob in pairs]
            with devices.arithmetic(seeds[0].device, "float32"):
                outputs = [y for y, _ in pairs]
                found = torch.autograd.grad(outputs, self._leaves, seeds, True, allow_unused=True)
        gradients = [0 if values is None else values.cpu().numpy() for values in found]
        for blob, wanted, gradient in zip(bottom, propagate_down, gradients):
            if wanted:
                blob.diff[...] = gradient
        for blob, learns, gradient in zip(self.blobs, self.learns, gradients[len(bottom) :]):
            if learns:
                blob.diff[...] += gradient
