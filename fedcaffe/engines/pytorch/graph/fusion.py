"""Hands the layers that our CPU kernels take to them, joined with the layers that they absorb.

The rule reads the layers' settings and shapes, and never a timing, so a run repeats to the bit.
Such a node has a function under the attribute `kernel`, which makes its `Operation`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, Mapping, Optional, Sequence

import numpy as np

from fedcaffe.engines.pytorch.graph.pairs import is_relu, rewrite_pairs
from fedcaffe.engines.pytorch.kernels import pooled_convolution
from fedcaffe.engines.pytorch.kernels.convolution import Convolution, Layer
from fedcaffe.engines.pytorch.kernels.dense import Dense, Sizes
from fedcaffe.engines.pytorch.kernels.filters import filters_of
from fedcaffe.engines.pytorch.kernels.operation import Operation
from fedcaffe.engines.pytorch.kernels.plans import FEWEST_CHANNELS, Plan
from fedcaffe.engines.pytorch.kernels.pooling import Pool, Pooling
from fedcaffe.nets.graph import Graph, Node

_LARGEST_POOL = {"MAX": 3, "AVE": 8}
_LARGEST_WINDOW = 11

Params = Mapping[str, Any]
Bound = tuple[Operation, Sequence[Optional[str]]]
"""An operation, and the key of each blob that it takes."""


def fused(graph: Graph, kept: Sequence[str], training: bool) -> Graph:
    graph = rewrite_pairs(graph, kept, partial(_absorb_pool, graph))
    nodes = [_claimed(node, graph, training) for node in graph.nodes]
    graph = replace(graph, nodes=tuple(nodes))
    for absorb in (_absorb_norm, _absorb_sum, _absorb_relu):
        graph = rewrite_pairs(graph, kept, absorb)
    return graph if training else _keeping_ties(graph)


def _keeping_ties(graph: Graph) -> Graph:
    """Mark the convolutions whose outputs a max pool compares, at once or after other layers.

    `tie_cell` is the window of a pool that alone reads them, if no comparison leaves that window.
    """
    pools = [node for node in graph.nodes if _takes_largest(node)]
    before = graph.leading_to(value for pool in pools for value in pool.inputs).nodes
    compared = {value for node in before for value in node.outputs}
    nodes = []
    for node in graph.nodes:
        if "plan" in node.attrs and node.outputs[0] in compared:
            reader, *others = [each for each in graph.nodes if node.outputs[0] in each.inputs]
            is_last = not others and reader.outputs[0] not in compared
            node = _with(node, keeps_ties=True, tie_cell=_cell(reader) if is_last else None)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _cell(node: Node) -> tuple[int, int] | None:
    """The window of a pool that has each input in one window at most."""
    if node.type != "Pooling" or not _is_inside(node):
        return None
    return node.attrs["extent"] if node.attrs["extent"] == node.attrs["stride"] else None


def prepared_filters(graph: Graph, params: Params) -> dict[str, Any]:
    """Further params, for weights that will see many batches and no gradient."""
    prepared = {}
    for node in (node for node in graph.nodes if "plan" in node.attrs):
        weights, plans = params[node.params[0]], node.attrs["plan"].variants
        prepared[_filters_key(node)] = {plan: filters_of(plan, weights) for plan in plans}
    return prepared


def _filters_key(node: Node) -> str:
    return f"{node.name}, filters"


def _with(node: Node, **attrs: Any) -> Node:
    return replace(node, attrs={**node.attrs, **attrs})


def _claimed(node: Node, graph: Graph, training: bool) -> Node:
    if "kernel" in node.attrs or len(node.inputs) != 1:
        return node
    attrs, shape = node.attrs, graph.shapes.get(node.inputs[0], ())[1:]
    if node.type == "Pooling" and _is_inside(node) and shape[0] >= FEWEST_CHANNELS:
        is_small = max(attrs["extent"]) <= _LARGEST_POOL[attrs["method"]]
        absorbing = {"relu": False} if attrs["method"] == "MAX" else {}
        return _with(node, kernel=_pooling, channels=shape[0], **absorbing) if is_small else node
    if node.type == "InnerProduct" and attrs["axis"] == 1 and not attrs["transpose"]:
        sizes = Sizes(math.prod(shape), graph.shapes[node.outputs[0]][1])
        # In scoring it stays linear, so that a trigger's change can be added to its outputs.
        absorbing = {"relu": False} if training else {}
        return _with(node, kernel=_inner_product, sizes=sizes, **absorbing)
    plan = _plan(node, graph)
    if plan is None or plan.outputs < FEWEST_CHANNELS:
        return node
    return _with(node, kernel=_convolution, plan=plan, relu=False, blobs=len(node.params))


def _is_inside(pooling: Node) -> bool:
    return bool(max(*pooling.attrs["pad"], *pooling.attrs["pad_after"]) <= 0)


def _plan(node: Node, graph: Graph) -> Plan | None:
    """That of a convolution which has a form that our kernels know."""
    attrs = node.attrs
    if node.type != "Convolution" or len(node.inputs) > 1:
        return None
    if attrs["group"] > 1 or attrs["dilation"] != (1, 1) or max(attrs["extent"]) > _LARGEST_WINDOW:
        return None
    inputs, outputs = (graph.shapes[value][1] for value in (*node.inputs, *node.outputs))
    return Plan.of(inputs, outputs, attrs["extent"], attrs["stride"])


def _takes_largest(node: Node) -> bool:
    return node.attrs.get("method") == "MAX" or node.attrs.get("kernel") is _pooled_convolution


def _absorb_pool(graph: Graph, first: Node, second: Node) -> list[Node] | None:
    if second.type != "Pooling" or "kernel" in first.attrs or not _is_inside(second):
        return None
    pool, plan = (pooled_convolution.POOL, pooled_convolution.POOL), _plan(first, graph)
    if plan is None or plan.inputs >= FEWEST_CHANNELS:
        return None
    if [second.attrs[key] for key in ("method", "extent", "stride")] != ["MAX", pool, pool]:
        return None
    height, width = np.add(graph.shapes[first.inputs[0]][2:], np.multiply(2, first.attrs["pad"]))
    if plan.inputs * height * width > pooled_convolution.LARGEST_IMAGE:
        return None
    extent, stride = pooled_convolution.pooled_geometry(plan)
    joined = _with(replace(first, outputs=second.outputs), extent=extent, stride=stride)
    return [_with(joined, kernel=_pooled_convolution, plan=plan, relu=False)]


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


def _keys(keys: Sequence[str], count: int) -> list[str | None]:
    """With None for the last blobs, where the layer lacks them."""
    return [*keys, *[None] * (count - len(keys))]


def _may_be_blank(node: Node) -> bool:
    """Whether it should give exactly 0 on blank inputs, while its bias is zero.

    Winograd's method gives noise there, and a ReLU would then pass a gradient.
    """
    is_ours = node.attrs.get("kernel") is _convolution
    return is_ours and node.attrs["plan"].is_winograd and "norm" not in node.attrs


def deciding_biases(nodes: Sequence[Node], params: Params) -> list[np.ndarray]:
    """Views of the biases whose layers train by the direct method while they are all zero."""
    return [params[key].numpy() for n in nodes if _may_be_blank(n) for key in n.params[1:]]


def _convolution(node: Node, params: Params, goes_backward: bool) -> Bound:
    attrs, plan = node.attrs, node.attrs["plan"]
    own, of_norm = node.params[: attrs["blobs"]], node.params[attrs["blobs"] :]
    if goes_backward and _may_be_blank(node) and not any(params[key].any() for key in own[1:]):
        plan = plan.direct
    # Winograd's rounding breaks the ties of a max pool, and a pixel's gradient depends on them.
    if goes_backward and attrs.get("keeps_ties"):
        plan = plan.direct
    filters = params.get(_filters_key(node), {})
    layer = Layer(plan, attrs["pad"], attrs["relu"], attrs.get("norm"), filters)
    return Convolution(layer), _keys(own, 2) + _keys(of_norm, 4 if of_norm else 0)


def _pooled_convolution(node: Node, params: Params, goes_backward: bool) -> Bound:
    attrs, filters = node.attrs, params.get(_filters_key(node), {})
    layer = Layer(attrs["plan"], attrs["pad"], attrs["relu"], None, filters)
    return pooled_convolution.PooledConvolution(layer, goes_backward), _keys(node.params, 2)


def _inner_product(node: Node, params: Params, goes_backward: bool) -> Bound:
    return Dense(node.attrs["sizes"], node.attrs.get("relu", False)), _keys(node.params, 2)


def _pooling(node: Node, params: Params, goes_backward: bool) -> Bound:
    attrs = node.attrs
    geometry = attrs["channels"], attrs["extent"], attrs["stride"]
    return Pooling(Pool(*geometry, attrs.get("relu", False), attrs["method"] == "AVE")), ()
