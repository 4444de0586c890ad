"""Hands the layers that our CPU kernels take to them, joined with the layers that they absorb.

The rule reads the layers' settings and shapes, and never a timing, so a run repeats to the bit.
Such a node has its function under the attribute `kernel`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, Optional, Sequence

import torch
from torch import Tensor

from fedcaffe.engines.pytorch.graph.ops import Tensors
from fedcaffe.engines.pytorch.graph.pairs import is_relu, rewrite_pairs
from fedcaffe.engines.pytorch.kernels.convolution import Layer, convolve
from fedcaffe.engines.pytorch.kernels.filters import filters_of
from fedcaffe.engines.pytorch.kernels.normalization import Norm
from fedcaffe.engines.pytorch.kernels.plans import FEWEST_CHANNELS, Plan
from fedcaffe.engines.pytorch.kernels.pooling import Pool, max_pool
from fedcaffe.nets.graph import Graph, Node

_LARGEST_POOL = 3
_LARGEST_WINDOW = 11
_FEWEST_WEIGHTS = 2**16
"""Of an InnerProduct. A smaller one takes longer to hand to a kernel than to compute."""

Params = Mapping[str, Tensor]


def fused(graph: Graph, kept: Sequence[str]) -> Graph:
    graph = replace(graph, nodes=tuple(_claimed(node, graph) for node in graph.nodes))
    for absorb in (_absorb_norm, _absorb_sum, _absorb_relu):
        graph = rewrite_pairs(graph, kept, absorb)
    return graph


def prepared_filters(graph: Graph, params: Params) -> dict[str, Tensor]:
    """Further params, for weights that will see many batches and no gradient."""
    nodes = [node for node in graph.nodes if "plan" in node.attrs]
    return {_filters_key(n): filters_of(n.attrs["plan"], params[n.params[0]]) for n in nodes}


def _filters_key(node: Node) -> str:
    return f"{node.name}, filters"


def _with(node: Node, **attrs: Any) -> Node:
    return replace(node, attrs={**node.attrs, **attrs})


def _claimed(node: Node, graph: Graph) -> Node:
    if node.type not in ("Convolution", "InnerProduct", "Pooling") or len(node.inputs) > 1:
        return node
    attrs, shape = node.attrs, graph.shapes[node.inputs[0]][1:]
    if node.type == "Pooling":
        is_inside = max(*attrs["pad"], *attrs["pad_after"]) <= 0
        is_small = attrs["method"] == "MAX" and max(attrs["extent"]) <= _LARGEST_POOL
        is_ours = is_inside and is_small and shape[0] >= FEWEST_CHANNELS
        return _with(node, kernel=_pooling, relu=False) if is_ours else node
    outputs = graph.shapes[node.outputs[0]][-1 if node.type == "InnerProduct" else 1]
    if node.type == "Convolution":
        is_dense = attrs["group"] == 1 and attrs["dilation"] == (1, 1)
        plan = Plan.of(shape[0], outputs, attrs["extent"], attrs["stride"])
    else:
        is_dense = attrs["axis"] == 1 and not attrs["transpose"] and len(shape) in (1, 3)
        channels, height, width = (*shape, 1, 1, 1)[:3]
        plan = Plan(channels, outputs, (height, width), (1, 1), is_winograd=False)
    if not is_dense or outputs < FEWEST_CHANNELS or max(plan.window) > _LARGEST_WINDOW:
        return node
    if node.type == "InnerProduct":
        is_large = plan.depth * outputs >= _FEWEST_WEIGHTS
        return _with(node, kernel=_inner_product, plan=plan) if is_large else node
    return _with(node, kernel=_convolution, plan=plan, relu=False, blobs=len(node.params))


def _is_open(node: Node) -> bool:
    """Whether it is our convolution, and has no sum or ReLU yet."""
    is_ours = node.attrs.get("kernel") is _convolution
    return is_ours and len(node.inputs) == 1 and not node.attrs["relu"]


def _absorb_norm(first: Node, second: Node) -> list[Node] | None:
    if not _is_open(first) or "norm" in first.attrs:
        return None
    if second.type != "BatchNorm" or second.attrs["stored"]:
        return None
    joined = replace(first, outputs=second.outputs, params=first.params + second.params)
    return [_with(joined, norm=(1.0 - second.attrs["fraction"], float(second.attrs["eps"])))]


def _absorb_sum(first: Node, second: Node) -> list[Node] | None:
    if not _is_open(first) or second.type != "Eltwise" or second.attrs["operation"] != "SUM":
        return None
    if tuple(second.attrs["coefficients"]) != (1, 1):
        return None
    (shortcut,) = set(second.inputs) - set(first.outputs)
    inputs, flows = (*first.inputs, shortcut), (all(first.propagate_down), True)
    return [replace(first, inputs=inputs, outputs=second.outputs, propagate_down=flows)]


def _absorb_relu(first: Node, second: Node) -> list[Node] | None:
    if "kernel" in first.attrs and "relu" in first.attrs and is_relu(second):
        return [_with(replace(first, outputs=second.outputs), relu=True)]
    return None


def _convolution(node: Node, inputs: Tensors, params: Params) -> Tensors:
    attrs, plan = node.attrs, node.attrs["plan"]
    blobs: list[Optional[Tensor]] = [params[key] for key in node.params]
    weights, bias = params[node.params[0]], blobs[1] if attrs["blobs"] > 1 else None
    norm = None
    if "norm" in attrs:
        norm = Norm(*[*blobs[attrs["blobs"] :], None, None][:4], *attrs["norm"])
    elif torch.is_grad_enabled() and (bias is None or not bias.any()):
        # Blank inputs then give exactly 0, where a ReLU passes no gradient. Winograd gives noise.
        plan = replace(plan, is_winograd=False)
    layer = Layer(plan, attrs["pad"], attrs["relu"], norm, params.get(_filters_key(node)))
    return [convolve(layer, inputs[0], weights, bias, inputs[1] if len(inputs) > 1 else None)]


def _inner_product(node: Node, inputs: Tensors, params: Params) -> Tensors:
    """A convolution whose window is the whole image."""
    plan = node.attrs["plan"]
    weights, *bias = (params[key] for key in node.params)
    images = inputs[0].reshape(len(inputs[0]), plan.inputs, *plan.window)
    weights = weights.reshape(plan.outputs, plan.inputs, *plan.window)
    layer = Layer(plan, (0, 0), relu=False, filters=params.get(_filters_key(node)))
    return [convolve(layer, images, weights, bias[0] if bias else None, None).flatten(1)]


def _pooling(node: Node, inputs: Tensors, params: Params) -> Tensors:
    attrs, channels = node.attrs, inputs[0].shape[1]
    return [max_pool(Pool(channels, attrs["extent"], attrs["stride"], attrs["relu"]), inputs[0])]
