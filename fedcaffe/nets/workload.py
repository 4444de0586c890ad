"""A checked net with its data: all that a worker needs, in values that can be pickled."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Sequence

import numpy as np

from fedcaffe.nets.architecture import Architecture
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import MODULE, Graph, Node, blob_name
from fedcaffe.nets.prototxt import parse
from fedcaffe.nets.schema import Message, pb
from fedcaffe.nets.solver import Rule
from fedcaffe.nets.subsets import Frozen
from fedcaffe.nets.weights import Layout
from layers.data.batches import DataSettings
from layers.loading.settings import InputError, suggest
from layers.poisoning.poison import PoisonSettings
from layers.text.rows import Tokens
from layers.user_code.study import UserCode


@dataclass(frozen=True)
class PhaseNet:
    """The net in one phase."""

    text: str
    graph: Graph
    data: DataSettings
    data_layer: Node
    poison_layer: Node | None
    logits: str
    labels: str
    rowwise: bool
    """Whether rows of a batch stay apart, BatchNorm and the loss aside, so that padding is safe."""
    tokens: Tokens | None = None
    """None unless its inputs are tokens."""

    @property
    def image_shape(self) -> Shape:
        return self.graph.shapes[self.data_layer.outputs[0]][1:]

    @property
    def classes(self) -> int:
        return self.graph.shapes[self.logits][1]

    def user_layers(self) -> list[Node]:
        ours = (self.data_layer, self.poison_layer)
        return [node for node in self.graph.nodes if node.type == "Python" and node not in ours]

    def observers(self) -> list[Node]:
        """Users' layers that the logits do not need, such as one that counts confusions."""
        needed = {node.name for node in self.graph.leading_to([self.logits]).nodes}
        return [node for node in self.user_layers() if node.name not in needed]

    def acting_layers(self) -> list[Node]:
        """Users' layers that bear on a result. The others may count whatever they like."""
        needed = {
            node.name for node in self.graph.leading_to([self.logits, *self.graph.losses()]).nodes
        }
        return [node for node in self.user_layers() if node.name in needed]

    def net_to_logits(self, also: Sequence[Node] = ()) -> Message:
        """The net with only the layers that the logits, and those in `also`, need."""
        needed = {node.name for node in self.graph.leading_to([self.logits], also).nodes}
        whole = parse(self.text, pb.NetParameter(), "the net")
        kept = [layer for layer in whole.layer if layer.name in needed]
        return pb.NetParameter(name=whole.name, layer=kept)

    def value_of(self, tap: str) -> str:
        """A blob's last value on the way to the logits. A blob's own name wins over ours."""
        nodes = self.graph.leading_to([self.logits]).nodes
        values = {"images": self.data_layer.outputs[0], "logits": self.logits}
        for node in (node for node in nodes if node.type != MODULE):
            if node.params and len(self.graph.params[node.params[0]].spec.shape) >= 2:
                values["features"] = node.inputs[0]
        values.update({blob_name(value): value for node in nodes for value in node.outputs})
        if tap not in values:
            raise InputError(f"no blob '{tap}' leads to the logits{suggest(tap, values)}")
        return values[tap]

    @cached_property
    def layer_taps(self) -> tuple[str, ...]:
        """The blobs of the layers with a weight matrix, or all that an untraced module shows."""
        names: list[str] = []
        for node in self.graph.leading_to([self.logits]).nodes:
            has_matrix = node.params and len(self.graph.params[node.params[0]].spec.shape) >= 2
            if has_matrix or node.type == MODULE:
                names += map(blob_name, node.outputs)
        return tuple(dict.fromkeys(names))

    def activation_bytes(self) -> int:
        return 4 * sum(math.prod(shape) for shape in self.graph.shapes.values())


@dataclass(frozen=True)
class Workload:
    train: PhaseNet
    test: PhaseNet
    frozen: Frozen
    rule: Rule
    solver_text: str
    poison: PoisonSettings | None
    precision: str
    seed: int
    code: UserCode
    kernels: bool = True
    architecture: Architecture | None = None
    """The user's module, if one takes the place of the net's layers."""

    @property
    def layout(self) -> Layout:
        """That of the weight vector, which holds only what moves."""
        return self.frozen.layout

    def first_weights(self) -> np.ndarray:
        """The weight vector before any training."""
        whole, graph = self.frozen.whole, self.train.graph
        tensors = [whole.first_values(key, graph, self.seed) for key in self.layout.entries]
        return np.concatenate([values.ravel() for values in tensors])

    def state_dict(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """That of the user's module, with these weights and its frozen tensors."""
        assert self.architecture is not None
        return self.architecture.state_dict(self.frozen.tensors(weights))

    def caffemodel(self, weights: np.ndarray) -> bytes:
        return self.frozen.whole.to_caffemodel(self.frozen.tensors(weights))
