"""Refuses the nets on which Caffe's backward pass goes wrong or aborts."""

from __future__ import annotations

from typing import Sequence

from fedcaffe.nets.graph import Graph, blob_name
from fedcaffe.nets.table import LAYER_TYPES
from layers.loading.settings import InputError

_WITHOUT_BACKWARD = ("Threshold", "ArgMax", "Accuracy")


def refuse_corrupted_gradients(graph: Graph) -> None:
    """Caffe trains such nets without a word, on gradients that are wrong."""
    makers = {value: node for node in graph.nodes for value in node.outputs}
    for node in graph.nodes:
        if not (node.inputs and node.outputs):
            continue
        overhangs = zip(node.attrs.get("pad_after", ()), node.attrs.get("extent", ()))
        if any(overhang >= size for overhang, size in overhangs):
            raise InputError(
                f"{node.where}: its last window is outside the image; lower the stride"
            )
        if blob_name(node.inputs[0]) != blob_name(node.outputs[0]):
            continue
        maker = makers[node.inputs[0]]
        if node.type == "Power" and node.attrs["power"] != 1:
            raise InputError(f"{node.where}: in place, its gradient is wrong; rename its top")
        if maker.type in LAYER_TYPES and LAYER_TYPES[maker.type].reads_top:
            raise InputError(
                f"{node.where}: works in place on the top of {maker.type} layer '{maker.name}', "
                "which corrupts that layer's gradient; rename its top"
            )


def refuse_missing_gradients(graph: Graph) -> None:
    """Caffe aborts when a gradient is asked of a layer, or of a label, that has none."""
    learning: set[str] = set()
    for node in graph.leading_to(graph.losses()).nodes:
        flowing = node.propagate_down or [value in learning for value in node.inputs]
        if node.type in _WITHOUT_BACKWARD and any(flowing):
            raise InputError(f"{node.where}: {node.type} has no gradient to pass back")
        if node.type == "SoftmaxWithLoss" and flowing[1]:
            raise InputError(f"{node.where}: labels have no gradient; set propagate_down false")
        if any(flowing) or any(graph.params[key].lr_mult for key in node.params):
            learning.update(node.outputs)


def refuse_gradients_below(graph: Graph, logits: str, values: Sequence[str]) -> None:
    """Caffe aborts if a backward pass to these values crosses a layer that has no gradient."""
    nodes = graph.leading_to([logits]).nodes
    first = min(index for index, node in enumerate(nodes) if set(values) & set(node.outputs))
    for node in nodes[first + 1 :]:
        if node.type in _WITHOUT_BACKWARD:
            raise InputError(f"{node.where}: {node.type} has no gradient to pass back")
        if node.attrs.get("stops_gradients"):
            raise InputError(
                f"{node.where}: passes no gradient back to its inputs, which this method needs. "
                "Freeze a backbone with requires_grad_(False), in place of no_grad or detach"
            )
