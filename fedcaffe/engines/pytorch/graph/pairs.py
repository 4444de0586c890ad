"""Rewrites a graph a pair of neighbouring nodes at a time."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Callable, Iterable, Optional, Sequence

from fedcaffe.nets.graph import Graph, Node

Pair = Callable[[Node, Node], Optional[Sequence[Node]]]


def rewrite_pairs(graph: Graph, kept: Iterable[str], rewrite: Pair) -> Graph:
    """Offer `rewrite` each node together with the only reader of its only output."""
    reads = Counter([*kept, *(value for node in graph.nodes for value in node.inputs)])
    nodes: list[Node] = []
    makers: dict[str, Node] = {}
    for node in graph.nodes:
        is_plain = len(node.outputs) == 1 and all(node.propagate_down)
        firsts = [makers[value] for value in node.inputs if is_plain and reads[value] == 1]
        replacement: Sequence[Node] = [node]
        for first in firsts:
            if _can_move(first, nodes) and (rewritten := rewrite(first, node)):
                nodes.remove(first)
                replacement = rewritten
                break
        for new in replacement:
            nodes.append(new)
            makers.update(dict.fromkeys(new.outputs, new))
    return replace(graph, nodes=tuple(nodes))


def _can_move(node: Node, nodes: list[Node]) -> bool:
    """To the end. Layers that share running statistics must move them in the order written."""
    passed = nodes[nodes.index(node) + 1 :]
    shares = any(set(node.params) & set(other.params) for other in passed)
    return len(node.outputs) == 1 and not shares


def is_relu(node: Node) -> bool:
    return node.type == "ReLU" and not node.attrs["negative_slope"]
