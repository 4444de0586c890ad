"""A user's module as plain data: its layers in each phase, its weights and its state dict."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Mapping, NamedTuple

import numpy as np

from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import MODULE, Graph, Node, Param
from fedcaffe.nets.spec import require
from fedcaffe.nets.weights import Layout
from layers.loading.settings import suggest
from layers.text.rows import Tokens

IMAGES = "model, its input"

INTEGERS = "model, its integers"
"""The last layer of a layout: integer buffers that a first pass left alone, but that may move."""
_MOST_NAMED = 5
# Arithmetic on updates needs finite values, and no module holds this one.
_NOT_FINITE = np.float32(2.0**-100)


def value_named(name: str) -> str:
    return f"model.{name}@0"


class ModuleRequest(NamedTuple):
    """Which module a run asks for."""

    name: str
    arguments: Mapping[str, Any]
    output: int | str | None
    """Where its logits are among the things that it returns."""
    image_shape: Shape
    seed: int
    tokens: Tokens | None = None


class Body(NamedTuple):
    """The nodes from IMAGES to `logits`, with the shapes for one image."""

    nodes: tuple[Node, ...]
    shapes: Mapping[str, Shape]
    logits: str


class Stored(NamedTuple):
    """An entry of the state dict, and how the float32 weight vector holds it."""

    key: str | None
    """Its key in the layout. None is for a constant that float32 could not hold."""
    first: np.ndarray
    """Its values as the module was made."""

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """The values as float32, with a stand-in for each that is still as infinite as it began."""
        if self.first.dtype.kind != "f" or np.isfinite(self.first).all():
            return values.astype(np.float32, copy=False)
        is_same = (values == self.first) | (np.isnan(values) & np.isnan(self.first))
        return np.where(is_same & ~np.isfinite(self.first), _NOT_FINITE, values).astype(np.float32)

    def decoded(self, values: np.ndarray) -> np.ndarray:
        if self.first.dtype.kind != "f":
            return np.asarray(np.round(values), self.first.dtype)
        if np.isfinite(self.first).all():
            return values
        return np.where((values == _NOT_FINITE) & ~np.isfinite(self.first), self.first, values)


@dataclass(frozen=True)
class Architecture:
    name: str
    bodies: tuple[Body, Body]
    """By phase."""
    params: Mapping[str, Param]
    layout: Layout
    stored: Mapping[str, Stored]
    why_not_traced: str | None
    gives_probabilities: bool
    is_random_in_testing: bool
    identity: Mapping[str, Any]
    """What it computes, whatever its weights: see `is_same_module`."""
    way: str = ""
    """How a module that reads tokens runs."""
    adapter_files: Mapping[str, str] = field(default_factory=dict)
    """If it is a pretrained model's adapters, the files that go with their weights."""
    outside_bytes: int = 0
    """What a worker needs for that pretrained model."""

    def how_it_runs(self) -> str:
        way = self.way or f"as it is, without the fast paths, since {self.why_not_traced}"
        if self.why_not_traced is None:
            way = f"traced into {len(self.bodies[0].nodes)} layers, with the fast paths"
        if self.gives_probabilities:
            way += ". It gives probabilities, so the loss and the scores take their logits"
        if self.is_random_in_testing:
            way += ". It is random in testing too"
        return way

    def is_same_module(self, identity: Mapping[str, Any]) -> bool:
        """Whether a run's recorded identity is this module's. Processors round differently."""
        own = self.identity
        if identity["versions"] == own["versions"] and identity["steps"] != own["steps"]:
            return False
        found, expected = np.array(own["outputs"]), np.array(identity["outputs"])
        if found.shape != expected.shape:
            return False
        return bool(np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected))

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

    def state_dict(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The module's state dict, from all of the layout's tensors by key."""
        return {
            name: each.first if each.key is None else each.decoded(tensors[each.key])
            for name, each in self.stored.items()
        }

    def weights_of(self, state: Mapping[str, np.ndarray], where: object) -> np.ndarray:
        state = {**self.constant_integers(), **state}
        names_of: dict[str, list[str]] = {key: [] for key in self.layout.entries}
        for name in (name for name in self.stored if name in state):
            key, first = self.stored[name]
            if key is not None:
                names_of[key].append(name)
            elif not name.endswith("num_batches_tracked"):
                same = np.array_equal(state[name], first)
                require(same, f"{where}: its '{name}' differs from the model's, and is not loaded")
        if missing := [key for key, names in names_of.items() if not names]:
            listed = ", ".join(missing[:_MOST_NAMED]) + ", ..." * (len(missing) > _MOST_NAMED)
            hint = suggest(missing[0], set(state) - set(self.stored))
            require(False, f"{where}: does not fit model {self.name}. It lacks {listed}{hint}")
        weights = np.empty(self.layout.size, np.float32)
        for key, (name, *_) in names_of.items():
            entry, shape = self.layout.entries[key], state[name].shape
            require(shape == entry.shape, f"{where}: '{name}' has shape {shape}, not {entry.shape}")
            entry.of(weights)[...] = self.stored[name].encoded(state[name])
        return weights

    def constant_integers(self) -> dict[str, np.ndarray]:
        layer = self.layout.layers.get(INTEGERS)
        return {key: self.stored[key].first for key in layer.keys} if layer else {}
