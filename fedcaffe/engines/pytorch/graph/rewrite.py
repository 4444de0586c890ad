"""Rewrites of a graph that make it faster and leave its results as they are."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, Sequence

import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device.devices import Target
from fedcaffe.engines.pytorch.graph import fusion
from fedcaffe.engines.pytorch.graph.pairs import is_relu, rewrite_pairs
from fedcaffe.nets.graph import NORMALIZE, Graph, Node
from fedcaffe.nets.workload import PhaseNet

_FRESH_OUTPUT = ("Convolution", "InnerProduct", "BatchNorm", "Scale", "Bias")


def _fuse_scale(first: Node, second: Node) -> list[Node] | None:
    if (first.type, second.type, len(first.params)) != ("BatchNorm", "Scale", 3):
        return None
    if len(second.inputs) > 1 or (second.attrs["axis"], second.attrs["axes"]) != (1, 1):
        return None
    return [replace(first, outputs=second.outputs, params=first.params + second.params)]


def _before_relu(value: str) -> str:
    return f"{value}, before its ReLU"


def _pool_first(first: Node, second: Node) -> list[Node] | None:
    """max(relu(x)) = relu(max(x)), and the second has fewer values to rectify."""
    if not (is_relu(first) and second.type == "Pooling" and second.attrs["method"] == "MAX"):
        return None
    if any(step > size for step, size in zip(second.attrs["stride"], second.attrs["extent"])):
        return None  # A window may be empty.
    between = (_before_relu(second.outputs[0]),)
    return [
        replace(second, inputs=first.inputs, outputs=between, propagate_down=first.propagate_down),
        replace(first, inputs=between, outputs=second.outputs, propagate_down=()),
    ]


def _overwrite(first: Node, second: Node) -> list[Node] | None:
    is_sum = first.type == "Eltwise" and first.attrs["operation"] == "SUM"
    if is_relu(second) and (first.type in _FRESH_OUTPUT or is_sum):
        return [first, replace(second, attrs={**second.attrs, "overwrite": True})]
    return None


def _fold(first: Node, second: Node) -> list[Node] | None:
    if (first.type, second.type) != ("Convolution", "BatchNorm") or not second.attrs["stored"]:
        return None
    if "folded" in first.attrs:
        return None
    attrs = {**first.attrs, "folded": (first.params, second.params, second.attrs["eps"])}
    params = (f"{first.name}, folded weights", f"{first.name}, folded bias")
    return [replace(first, outputs=second.outputs, attrs=attrs, params=params)]


def optimized(side: PhaseNet, kept: Sequence[str], target: Target, training: bool) -> Graph:
    """The graph that computes the `kept` values, and runs the layers that have side effects."""
    # Caffe runs every layer, so a BatchNorm off the path still moves its statistics.
    moving = [node for node in side.graph.nodes if node.type == "BatchNorm" and training]
    graph = side.graph.leading_to(kept, also=[*side.user_layers(), *moving])
    graph = rewrite_pairs(graph, kept, _fuse_scale)
    pooled = [node.outputs[0] for node in graph.nodes if node.type == "Pooling"]
    shapes = {**graph.shapes, **{_before_relu(value): graph.shapes[value] for value in pooled}}
    nodes = tuple(_lowered(node, target) for node in graph.nodes)
    graph = replace(graph, nodes=nodes, shapes=shapes)
    for rewrite in [*([] if training else [_fold]), _pool_first, _overwrite]:
        graph = rewrite_pairs(graph, kept, rewrite)
    return fusion.fused(graph, kept, training) if target.kernels else graph


def _lowered(node: Node, target: Target) -> Node:
    if node.type == "Convolution":
        return replace(node, attrs={**node.attrs, "planar": target.planar})
    if node.type == "BatchNorm" and node.attrs.get("counted", True):
        # The weight vector has no count: it holds plain averages.
        return replace(node, params=node.params[:2] + node.params[3:])
    if node.type == NORMALIZE:
        mean, std = (torch.tensor(values, device=target.device) for values in node.attrs[NORMALIZE])
        return replace(node, attrs={"mean": mean, "std": std})
    if node.type == "DummyData":
        return replace(node, attrs={**node.attrs, "device": target.device})
    return node


def evaluation_params(graph: Graph, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`params`, with BatchNorm folded in, and convolution weights laid out as they are read."""
    ready = dict(params)
    for node in (node for node in graph.nodes if node.type == "Convolution"):
        if "folded" in node.attrs:
            convolution, norm, eps = node.attrs["folded"]
            weights, *own_bias = (params[key] for key in convolution)
            mean, variance, *affine = (params[key] for key in norm)
            bias = own_bias[0] if own_bias else 0
            gain, shift = affine[0] if affine else 1, affine[1] if len(affine) > 1 else 0
            factor = gain * torch.rsqrt(variance + eps)
            ready[node.params[0]] = weights * factor[:, None, None, None]
            ready[node.params[1]] = (bias - mean) * factor + shift
        is_planar = node.attrs["planar"] or "kernel" in node.attrs
        order = torch.contiguous_format if is_planar else torch.channels_last
        ready[node.params[0]] = ready[node.params[0]].contiguous(memory_format=order)
    return ready
