"""A model's weights as one float32 vector: parameters first, then BatchNorm statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple

import numpy as np

from fedcaffe.nets.caffemodel import Blobs, fits, serialize, with_shared
from fedcaffe.nets.fillers import Filler, Shape
from fedcaffe.nets.graph import Graph
from layers.draws import keyed_random
from layers.settings import InputError, suggest


class Entry(NamedTuple):
    layer: str
    role: str
    """`parameter`, `mean` or `variance`."""
    shape: Shape
    span: slice
    lr_mult: float
    decay_mult: float

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, vector: Any) -> Any:
        """This entry's values, as a view of a vector or of each row of a matrix."""
        return vector[..., self.span].reshape((*vector.shape[:-1], *self.shape))


class LayerBlobs(NamedTuple):
    type: str
    keys: tuple[str, ...]
    steady_count: float | None
    """BatchNorm's third blob, 1 / (1 - fraction), at which it is a plain moving average."""


@dataclass(frozen=True)
class Layout:
    entries: Mapping[str, Entry]
    layers: Mapping[str, LayerBlobs]
    parameters: int
    size: int
    fixed: tuple[slice, ...] = ()
    """A traced module's frozen parameters and constant buffers, which no round changes."""
    resting: tuple[slice, ...] = ()
    """Those of any other module, which change only in a round whose training has moved them."""
    classifier: tuple[str, ...] = ()
    """The keys for `output_layer`, where a module's order does not tell."""

    @classmethod
    def of(cls, graph: Graph) -> Layout:
        layers: dict[str, LayerBlobs] = {}
        owners: dict[str, tuple[str, str]] = {}
        for node in (node for node in graph.nodes if node.params):
            roles, count = ["parameter"] * len(node.params), None
            if node.type == "BatchNorm":
                if not 0 <= node.attrs["fraction"] < 1:
                    raise InputError(f"{node.where}: moving_average_fraction must be under 1")
                roles, count = ["mean", "variance"], 1 / (1 - node.attrs["fraction"])
            layers[node.name] = LayerBlobs(node.type, node.params[: len(roles)], count)
            for key, role in zip(node.params, roles):
                owners.setdefault(key, (node.name, role))
        entries, size, parameters = {}, 0, 0
        for key in sorted(owners, key=lambda key: owners[key][1] != "parameter"):
            param = graph.params[key]
            span = slice(size, size := size + math.prod(param.spec.shape))
            entries[key] = Entry(
                *owners[key], param.spec.shape, span, param.lr_mult, param.decay_mult
            )
            parameters = size if owners[key][1] == "parameter" else parameters
        return cls(entries, layers, parameters, size)

    @classmethod
    def of_blobs(cls, blobs: Blobs, types: Mapping[str, str]) -> Layout:
        """One that holds a stored model's layers in turn, where the net itself is not at hand."""
        entries, layers, size = {}, {}, 0
        for name, arrays in blobs.items():
            is_norm = types.get(name) == "BatchNorm"
            shapes = {f"{name}/{index}": each.shape for index, each in enumerate(arrays)}
            keys = tuple(shapes)[: 2 if is_norm else None]
            layers[name] = LayerBlobs(types.get(name, ""), keys, 1 if is_norm else None)
            for key in keys:
                span = slice(size, size := size + math.prod(shapes[key]))
                entries[key] = Entry(name, "parameter", shapes[key], span, 1, 1)
        return cls(entries, layers, size, size)

    def output_layer(self) -> list[Entry]:
        """The last layer with a weight matrix: that, then any bias, then any other parameter."""
        if self.classifier:
            return [self.entries[key] for key in self.classifier]
        for layer in reversed(list(self.layers.values())):
            if len(self.entries[layer.keys[0]].shape) >= 2:
                return [self.entries[key] for key in layer.keys]
        raise InputError("the net has no layer with a weight matrix")

    def initial(self, graph: Graph, seed: int) -> np.ndarray:
        vector = np.zeros(self.size, np.float32)
        for index, (key, entry) in enumerate(self.entries.items()):
            spec = graph.params[key].spec
            is_new = entry.role == "variance" and isinstance(spec.initial, Filler)
            entry.of(vector)[...] = 1 if is_new else spec.draw(keyed_random(seed, "weights", index))
        return vector

    def to_blobs(self, vector: np.ndarray) -> Blobs:
        blobs = {}
        for name, layer in self.layers.items():
            blobs[name] = [self.entries[key].of(vector) for key in layer.keys]
            if layer.steady_count is not None:
                count = np.full(1, layer.steady_count, np.float32)
                blobs[name] = [*(values * count for values in blobs[name]), count]
        return blobs

    def to_caffemodel(self, vector: np.ndarray) -> bytes:
        types = {name: layer.type for name, layer in self.layers.items()}
        return serialize(self.to_blobs(vector), types)

    def from_blobs(self, blobs: Blobs, where: object) -> np.ndarray:
        """The vector for these blobs. Unlike `copy_from`, it skips no layer of the net."""
        owners = {entry.layer for entry in self.entries.values()}
        missing = [name for name in self.layers if name in owners and name not in blobs]
        if missing:
            unused = [name for name in blobs if name not in self.layers]
            raise InputError(
                f"{where}: does not fit the net. Missing layers: {', '.join(missing)}. "
                f"Unused layers: {', '.join(unused) or 'none'}{suggest(missing[0], unused)}"
            )
        vector = np.empty(self.size, np.float32)
        for name, layer in (item for item in self.layers.items() if item[0] in owners):
            entries = [self.entries[key] for key in layer.keys]
            shared = {i: entry.of(vector) for i, entry in enumerate(entries) if entry.layer != name}
            arrays = with_shared(blobs[name], shared)
            wanted = [entry.shape for entry in entries] + [(1,)] * (layer.steady_count is not None)
            stored = [values.shape for values in arrays]
            if len(stored) != len(wanted) or not all(map(fits, stored, wanted)):
                raise InputError(f"{where}: layer '{name}' has shapes {stored}, the net {wanted}")
            if layer.steady_count is not None:
                arrays = _statistics(*arrays)
            for entry, values in zip(entries, arrays):
                vector[entry.span] = values.ravel()
        return vector


def _statistics(sums: np.ndarray, variances: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
    if count.item() == 0:  # Never trained: start as a new layer does.
        return [np.zeros_like(sums), np.ones_like(variances)]
    return [sums / count.item(), variances / count.item()]
