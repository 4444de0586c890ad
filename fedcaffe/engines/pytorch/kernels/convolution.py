"""A convolution with the BatchNorm, sum and ReLU that follow it, as one operation of autograd."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers, normalization, passes
from fedcaffe.engines.pytorch.kernels.filters import empty_filters, filters_of, weight_gradient
from fedcaffe.engines.pytorch.kernels.normalization import Moments, Norm, Statistics, Upstream
from fedcaffe.engines.pytorch.kernels.passes import Ending, Gradients
from fedcaffe.engines.pytorch.kernels.plans import Frame, Plan
from fedcaffe.engines.pytorch.kernels.tiles import Workspace


class Layer(NamedTuple):
    plan: Plan
    pad: tuple[int, int]
    relu: bool
    norm: Norm | None = None
    filters: Tensor | None = None
    """Those of the weights, if they are at hand."""


def convolve(
    layer: Layer, images: Tensor, weights: Tensor, bias: Tensor | None, shortcut: Tensor | None
) -> Tensor:
    affine = (layer.norm.gain, layer.norm.shift) if layer.norm else (None, None)
    outputs: Tensor = _Convolution.apply(layer, images, weights, bias, shortcut, *affine)
    return outputs


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: Layer,
        images: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        shortcut: Tensor | None,
        *affine: Tensor | None,
    ) -> Tensor:
        plan = layer.plan
        frame = Frame.of(images.shape, plan.window, plan.stride, layer.pad, plan.side)
        shape = frame.output_shape(plan.outputs)
        images = buffers.checked_images(images, frame.input_shape(plan.inputs))
        shortcut = None if shortcut is None else buffers.checked_images(shortcut, shape)
        filters = filters_of(plan, weights) if layer.filters is None else layer.filters
        operands = plan, frame, Workspace.of(plan), images, filters
        raw = table = None
        outputs = buffers.empty_images(*shape)
        if layer.norm is None:
            passes.forward(*operands, Ending(bias, None, shortcut, layer.relu), outputs)
        else:
            blocks, pixels = plan.blocks(frame), frame.pixels
            raw = buffers.empty_images(*shape)
            table = buffers.zeros(len(Statistics._fields), plan.outputs)
            moments = buffers.zeros(blocks, len(Moments._fields), plan.outputs)
            passes.forward(*operands, Ending(bias, moments), raw)
            normalization.summarize(plan, moments, blocks, pixels, layer.norm, table)
            normalization.normalize(plan, pixels, raw, table, shortcut, layer.relu, outputs)
        ctx.plan, ctx.frame = plan, frame
        ctx.relu_of_raw = layer.relu and raw is not None and shortcut is None
        rectified = outputs if layer.relu and not ctx.relu_of_raw else None
        ctx.save_for_backward(images, filters, raw, table, rectified)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        plan, frame = ctx.plan, ctx.frame
        images, filters, raw, table, rectified = ctx.saved_tensors
        _, of_images, of_weights, of_bias, *_ = needed = ctx.needs_input_grad
        gradient = buffers.checked_images(gradient, frame.output_shape(plan.outputs))
        upstream = Upstream(gradient, raw, table, ctx.relu_of_raw)
        passed = None if rectified is None else buffers.empty_images(*gradient.shape)
        shift, gain = sums = buffers.zeros(2, plan.outputs)
        if of_bias or raw is not None or passed is not None:
            normalization.sum_gradient(plan, frame.pixels, upstream, rectified, passed, sums)
        if passed is not None:
            upstream = upstream._replace(gradient=passed)
        found = Gradients(
            empty_filters(plan) if of_weights else None,
            buffers.empty_images(*images.shape) if of_images else None,
            buffers.empty(plan.planes * plan.flipped_plane) if of_images else None,
        )
        if of_weights or of_images:
            passes.backward(plan, frame, Workspace.of(plan), images, filters, upstream, found)
        weights = weight_gradient(plan, found.filters) if of_weights else None
        # BatchNorm takes away whatever a bias before it adds.
        bias = shift if raw is None else torch.zeros_like(shift)
        gradients = None, found.images, weights, bias, upstream.gradient, gain, shift
        return tuple(each if wanted else None for each, wanted in zip(gradients, needed))
