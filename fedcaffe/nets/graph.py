"""A net as plain data: nodes, the shape of each value, and the parameters."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterable, Mapping, Sequence

from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.schema import Message, copy_of
from fedcaffe.nets.spec import BlobSpec, Spec, Unsupported, require
from fedcaffe.nets.table import describe
from layers.loading.settings import InputError, suggest

MODULE = "Module"
"""The type of the layer that stands for a user's PyTorch module."""
NORMALIZE = "Normalize"
"""The type of a NormalizeLayer's node, and the attribute with its mean and deviation."""

Probe = Callable[[Message, Sequence[Shape]], Spec]
"""Describes a layer that the table cannot, by running it."""


@dataclass(frozen=True)
class Node:
    """A layer. Each value is written once: in-place writes make `blob@1`, `blob@2`, ..."""

    name: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    params: tuple[str, ...] = ()
    loss_weights: tuple[float, ...] = ()
    propagate_down: tuple[bool, ...] = ()
    where: str = ""


@dataclass(frozen=True)
class Param:
    """A layer's blob, under the key `<layer>/<index>` of the first layer that has it."""

    spec: BlobSpec
    lr_mult: float = 1
    decay_mult: float = 1


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    shapes: Mapping[str, Shape]
    params: Mapping[str, Param]

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def losses(self) -> dict[str, float]:
        weighted = [zip(node.outputs, node.loss_weights) for node in self.nodes]
        return {value: weight for pairs in weighted for value, weight in pairs if weight}

    def leading_to(self, values: Iterable[str], also: Iterable[Node] = ()) -> Graph:
        """Only the nodes that make these values, those in `also`, and what they all need."""
        needed, names, kept = set(values), {node.name for node in also}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs) or node.name in names:
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))


def blob_name(value: str) -> str:
    return value.rpartition("@")[0]


def with_phase(layer: Message, phase: int) -> Message:
    layer = copy_of(layer)
    if not layer.HasField("phase"):
        layer.phase = phase
    return layer


def loss_weights(layer: Message) -> tuple[float, ...]:
    require(len(layer.loss_weight) in (0, len(layer.top)), "needs a loss_weight for each top")
    default = [float(layer.type.endswith("Loss") and not index) for index in range(len(layer.top))]
    return tuple(layer.loss_weight or default)


class Wiring:
    """Follows which value each blob name stands for, layer by layer."""

    def __init__(self) -> None:
        self._writes: dict[str, int] = {}
        self._read: set[str] = set()

    def connect(self, layer: Message) -> tuple[tuple[str, ...], tuple[str, ...]]:
        for name in layer.bottom:
            require(name in self._writes, f"unknown bottom '{name}'{suggest(name, self._writes)}")
        flags = len(layer.propagate_down)
        require(flags in (0, len(layer.bottom)), "needs a propagate_down for each bottom")
        inputs = tuple(map(self._value, layer.bottom))
        for index, name in enumerate(layer.top):
            if name in self._writes:
                in_place = layer.bottom[index : index + 1] == [name]
                require(in_place, f"top '{name}' is made twice")
                unread = inputs[index] not in self._read
                require(unread, f"works in place on '{name}', which an earlier layer also reads")
            self._writes[name] = self._writes.get(name, -1) + 1
        self._read.update(inputs)
        return inputs, tuple(map(self._value, layer.top))

    def _value(self, name: str) -> str:
        return f"{name}@{self._writes[name]}"


class Params:
    """Collects layers' blobs, once each where `param { name }` shares them."""

    def __init__(self) -> None:
        self.by_key: dict[str, Param] = {}
        self._owners: dict[str, str] = {}
        self._multipliers: dict[str, dict[str, float]] = {}

    def add(self, layer: Message, blobs: Sequence[BlobSpec]) -> tuple[str, ...]:
        count = len(layer.param)
        require(count <= len(blobs), f"has {count} param entries for {len(blobs)} blobs")
        if layer.type == "BatchNorm":
            frozen = count == 3 or not any(spec.lr_mult for spec in layer.param)
            require(frozen, "BatchNorm statistics cannot have an lr_mult")
        return tuple(self._add(layer, index, blob) for index, blob in enumerate(blobs))

    def _add(self, layer: Message, index: int, blob: BlobSpec) -> str:
        fields = layer.param[index].ListFields() if index < len(layer.param) else []
        given = {field.name: value for field, value in fields}
        if layer.type == "BatchNorm":
            given.update(lr_mult=0, decay_mult=0)
        key, name = f"{layer.name}/{index}", given.get("name")
        key = self._owners.setdefault(name, key) if name else key
        owned = self.by_key[key].spec if key in self.by_key else blob
        same = owned.shape == blob.shape
        require(same, f"shares '{name}' of shape {owned.shape}, but needs {blob.shape}")
        multipliers = self._multipliers.setdefault(key, {})
        for kind in ("lr_mult", "decay_mult"):
            if kind in given:
                agreed = multipliers.setdefault(kind, given[kind]) == given[kind]
                require(agreed, f"shares '{name}' with another {kind}")
        self.by_key[key] = Param(owned, **multipliers)
        return key


def build_graph(net: NetFile, probe: Probe) -> Graph:
    """Check a net that is already `in_state`, and work out its shapes."""
    wiring, params = Wiring(), Params()
    nodes: dict[str, Node] = {}
    shapes: dict[str, Shape] = {}
    for index, stored in enumerate(net.message.layer):
        layer = with_phase(stored, net.message.state.phase)
        try:
            require(layer.name, "needs a name")
            require(layer.name not in nodes, "this name is used twice in one phase")
            inputs, outputs = wiring.connect(layer)
            spec = _describe(layer, [shapes[value] for value in inputs], probe)
            nodes[layer.name] = Node(
                layer.name,
                layer.type,
                inputs,
                outputs,
                spec.attrs,
                params.add(layer, spec.blobs),
                loss_weights(layer),
                tuple(layer.propagate_down),
                net.where(index),
            )
        except InputError as error:
            raise InputError(f"{net.where(index)}: {error}") from error.__cause__ or error
        shapes.update(zip(outputs, spec.tops))
    return Graph(tuple(nodes.values()), shapes, params.by_key)


def _describe(layer: Message, bottoms: Sequence[Shape], probe: Probe) -> Spec:
    if layer.type in ("Python", MODULE):
        return probe(layer, bottoms)
    try:
        return describe(layer, bottoms)
    except Unsupported:
        return probe(layer, bottoms)
