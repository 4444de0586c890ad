"""A user's module as plain data: its layers in each phase, its weights and its state dict."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping, NamedTuple

import numpy as np

from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import MODULE, Graph, Node, Param
from fedcaffe.nets.spec import require
from fedcaffe.nets.weights import Layout
from layers.settings import suggest

IMAGES = "model, its input"

_MOST_NAMED = 5


def value_named(name: str) -> str:
    return f"model.{name}@0"


class Body(NamedTuple):
    """The nodes from IMAGES to `logits`, with the shapes for one image."""

    nodes: tuple[Node, ...]
    shapes: Mapping[str, Shape]
    logits: str


class Stored(NamedTuple):
    """An entry of the state dict."""

    dtype: np.dtype
    source: str | np.ndarray
    """Its key in the layout, or the values of an integer buffer that is not federated."""


@dataclass(frozen=True)
class Architecture:
    name: str
    bodies: tuple[Body, Body]
    """By phase."""
    params: Mapping[str, Param]
    layout: Layout
    stored: Mapping[str, Stored]
    why_not_traced: str | None

    def how_it_runs(self) -> str:
        if self.why_not_traced is None:
            return f"traced into {len(self.bodies[0].nodes)} layers, with the fast paths"
        return f"as it is, without the fast paths, since {self.why_not_traced}"

    def logits_shape(self, phase: int) -> Shape:
        return self.bodies[phase].shapes[self.bodies[phase].logits]

    def put_in(self, graph: Graph, phase: int) -> Graph:
        """`graph` with the body in place of its MODULE node."""
        body = self.bodies[phase]
        index = [node.type for node in graph.nodes].index(MODULE)
        (images,), (logits,) = graph.nodes[index].inputs, graph.nodes[index].outputs
        outer, rows = {IMAGES: images, body.logits: logits}, graph.shapes[images][0]

        def placed(node: Node) -> Node:
            inputs = tuple(outer.get(value, value) for value in node.inputs)
            outputs = tuple(outer.get(value, value) for value in node.outputs)
            return replace(node, inputs=inputs, outputs=outputs, where=f"model {self.name}")

        nodes = (*graph.nodes[:index], *map(placed, body.nodes), *graph.nodes[index + 1 :])
        shapes = {outer.get(value, value): (rows, *shape) for value, shape in body.shapes.items()}
        return Graph(nodes, {**graph.shapes, **shapes}, {**graph.params, **self.params})

    def state_dict(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        state = {}
        for name, (dtype, source) in self.stored.items():
            values = self.layout.entries[source].of(weights) if isinstance(source, str) else source
            state[name] = values if dtype.kind == "f" else np.asarray(np.round(values), dtype)
        return state

    def weights_of(self, state: Mapping[str, np.ndarray], where: object) -> np.ndarray:
        names_of: dict[str, list[str]] = {key: [] for key in self.layout.entries}
        for name, (_, source) in self.stored.items():
            if isinstance(source, str):
                names_of[source] += [name] if name in state else []
            elif name in state and not name.endswith("num_batches_tracked"):
                same = np.array_equal(state[name], source)
                require(same, f"{where}: its '{name}' differs from the model's, and is not loaded")
        if missing := [key for key, names in names_of.items() if not names]:
            listed = ", ".join(missing[:_MOST_NAMED]) + ", ..." * (len(missing) > _MOST_NAMED)
            hint = suggest(missing[0], set(state) - set(self.stored))
            require(False, f"{where}: does not fit model {self.name}. It lacks {listed}{hint}")
        weights = np.empty(self.layout.size, np.float32)
        for key, (name, *_) in names_of.items():
            entry, shape = self.layout.entries[key], state[name].shape
            require(shape == entry.shape, f"{where}: '{name}' has shape {shape}, not {entry.shape}")
            entry.of(weights)[...] = state[name]
        return weights
