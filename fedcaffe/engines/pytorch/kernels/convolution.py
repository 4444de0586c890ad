"""A convolution with the BatchNorm, sum and ReLU that follow it, as one operation."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, normalization, passes, pointwise
from fedcaffe.engines.pytorch.kernels.filters import (
    empty_filters,
    filters_of,
    write_weight_gradient,
)
from fedcaffe.engines.pytorch.kernels.normalization import Moments, Norm, Statistics, Upstream
from fedcaffe.engines.pytorch.kernels.operation import Operation, Slots, Tensors
from fedcaffe.engines.pytorch.kernels.passes import Ending, Gradients
from fedcaffe.engines.pytorch.kernels.plans import Frame, Plan
from fedcaffe.engines.pytorch.kernels.tiles import Workspace


class Layer(NamedTuple):
    plan: Plan
    pad: tuple[int, int]
    relu: bool
    norm: tuple[float, float] | None = None
    """A BatchNorm's momentum and eps."""
    prepared: Mapping[Plan, Tensor] = {}
    """The weights' filters for some plans, if they are at hand."""

    def filters(self, weights: Tensor) -> Tensor:
        filters = self.prepared.get(self.plan)
        return filters_of(self.plan, weights) if filters is None else filters


class Convolution(Operation):
    """Its inputs are the images and any shortcut.

    Its blobs are the weights and the bias, then with a BatchNorm its mean, variance, gain and
    shift. The bias, the gain and the shift may be None.
    """

    can_add = True

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        plan = self._layer.plan.fitted(inputs[0].shape, self._layer.pad)
        layer = self._layer = self._layer._replace(plan=plan)
        weights, bias, *of_norm = blobs
        assert weights is not None
        frame = Frame.of(inputs[0].shape, plan.window, plan.stride, layer.pad, plan.side)
        shape = frame.output_shape(plan.outputs)
        images = buffers.checked_values(inputs[0], frame.input_shape(plan.inputs))
        shortcut = buffers.checked_values(inputs[1], shape) if len(inputs) > 1 else None
        filters = layer.filters(weights)
        operands = plan, frame, Workspace.of(plan), images, filters
        raw = table = None
        outputs = buffers.empty_images(*shape)
        if layer.norm is None:
            passes.forward(*operands, Ending(bias, None, shortcut, layer.relu), outputs)
        else:
            blocks, pixels = plan.blocks(frame), frame.pixels
            raw = buffers.empty_images(*shape)
            table = pointwise.cleared(len(Statistics._fields), plan.outputs)
            moments = pointwise.cleared(blocks, len(Moments._fields), plan.outputs)
            passes.forward(*operands, Ending(bias, moments), raw)
            norm = Norm._make([*of_norm, *layer.norm])
            normalization.summarize(plan, moments, blocks, pixels, norm, table)
            normalization.normalize(plan, pixels, raw, table, shortcut, layer.relu, outputs)
        relu_of_raw = layer.relu and raw is not None and shortcut is None
        self._frame, self._images, self._filters = frame, images, filters
        self._upstream = Upstream(None, raw, table, relu_of_raw)
        self._rectified = outputs.data if layer.relu and not relu_of_raw else None
        return outputs

    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        plan, frame = self._layer.plan, self._frame
        of_images, of_shortcut = (*of_inputs, None)[:2]
        of_weights = of_blobs[0]
        upstream = self._through_ending(gradient, of_shortcut, of_blobs)
        if of_weights is None and of_images is None:
            return
        filters = None if of_weights is None else empty_filters(plan)
        flipped = None if of_images is None else buffers.empty(plan.planes * plan.flipped_plane)
        found = Gradients(filters, of_images, flipped, adds)
        workspace = Workspace.of(plan)
        passes.backward(plan, frame, workspace, self._images, self._filters, upstream, found)
        if filters is not None and of_weights is not None:
            write_weight_gradient(plan, filters, of_weights)

    def _through_ending(
        self, gradient: Tensor, of_shortcut: Tensor | None, of_blobs: Slots
    ) -> Upstream:
        """Write the gradients of all that comes after the products, and give theirs."""
        plan, upstream = self._layer.plan, self._upstream._replace(gradient=gradient)
        _, of_bias, _, _, of_gain, of_shift = (*of_blobs, None, None, None, None)[:6]
        is_normed, passed = upstream.raw is not None, None
        if self._rectified is not None:
            passed = buffers.empty_images(*gradient.shape) if of_shortcut is None else of_shortcut
        elif of_shortcut is not None:
            pointwise.copy(gradient, of_shortcut)
        if of_bias is None and passed is None and not is_normed:
            return upstream
        shift, gain = sums = pointwise.cleared(2, plan.outputs)
        channels, pixels = normalization.Channels(plan.outputs), self._frame.pixels
        normalization.sum_gradient(channels, pixels, upstream, self._rectified, passed, sums)
        # BatchNorm takes away whatever a bias before it adds.
        bias = pointwise.cleared(plan.outputs) if is_normed and of_bias is not None else shift
        for found, place in ((bias, of_bias), (gain, of_gain), (shift, of_shift)):
            if place is not None:
                pointwise.copy(found, place)
        return upstream if passed is None else upstream._replace(gradient=passed)
