"""A model's weights as one float32 vector: parameters first, then BatchNorm statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Collection, Mapping, NamedTuple

import numpy as np

from fedcaffe.nets.caffemodel import Blobs, fits, serialize, with_shared
from fedcaffe.nets.fillers import Filler, Shape
from fedcaffe.nets.graph import Graph
from layers.draws import keyed_random
from layers.loading.settings import InputError, suggest


class Entry(NamedTuple):
    layer: str
    role: str
    """`parameter`, `mean` or `variance`."""
    shape: Shape
    span: slice
    lr_mult: float
    decay_mult: float
    name: str = ""
    """As the user knows it, if that is not its key."""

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
    """Says where each of a net's tensors lies in a weight vector, or in a row of updates."""

    entries: Mapping[str, Entry]
    layers: Mapping[str, LayerBlobs]
    parameters: int
    size: int
    resting: tuple[str, ...] = ()
    """A module's tensors that change only in a round whose training has moved them."""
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
            layer, role = owners[key]
            name = f"{layer}.{_field_name(role, layers[layer].keys.index(key))}"
            mults = param.lr_mult, param.decay_mult
            entries[key] = Entry(layer, role, param.spec.shape, span, *mults, name)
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

    def without(self, keys: Collection[str]) -> Layout:
        """The layout of its other tensors, in the same order."""
        entries, size, parameters = {}, 0, 0
        for key, entry in self.entries.items():
            if key not in keys:
                entries[key] = entry._replace(span=slice(size, size := size + entry.size))
                parameters = size if entry.role == "parameter" else parameters
        layers = {}
        for name, layer in self.layers.items():
            if left := tuple(key for key in layer.keys if key in entries):
                layers[name] = layer._replace(keys=left)
        resting = tuple(key for key in self.resting if key in entries)
        classifier = tuple(key for key in self.classifier if key in entries)
        has_matrix = classifier[:1] == self.classifier[:1]
        return Layout(entries, layers, parameters, size, resting, classifier if has_matrix else ())

    @cached_property
    def by_name(self) -> Mapping[str, Entry]:
        """Its entries, under the names of the user's own state dict or layers."""
        return {entry.name or key: entry for key, entry in self.entries.items()}

    def named(self, row: Any) -> dict[str, Any]:
        """A row as its tensors, by name. They are views, so that changing one changes the row.

        `row` is a weight vector, an update, its parameters alone, or a matrix of such rows.
        For example, `layout.named(updates)["fc.weight"]` has a matrix for each participant.
        """
        width = row.shape[-1] if len(getattr(row, "shape", ())) else None
        if width not in (self.size, self.parameters):
            found = getattr(row, "shape", type(row).__name__)
            raise InputError(f"named needs an array with rows of {self.size} values, not {found}")
        entries = self.by_name.items()
        return {name: entry.of(row) for name, entry in entries if entry.span.stop <= width}

    def vector(self, tensors: Mapping[str, Any]) -> np.ndarray:
        """The float32 row that holds these arrays or PyTorch tensors. It undoes `named`."""
        for name in tensors.keys() - self.by_name.keys():
            raise InputError(f"no tensor '{name}' is in a row{suggest(name, self.by_name)}")
        has_statistics = any(self.by_name[name].role != "parameter" for name in tensors)
        parts: list[np.ndarray] = []
        for name, entry in self.by_name.items():
            if entry.role != "parameter" and not has_statistics:
                break
            if name not in tensors:
                raise InputError(f"vector needs the tensor '{name}' too")
            given = tensors[name]
            values = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
            rows = parts[0].shape[:-1] if parts else values.shape[: values.ndim - len(entry.shape)]
            if values.shape != (*rows, *entry.shape):
                raise InputError(f"'{name}' has shape {values.shape}, not {(*rows, *entry.shape)}")
            parts.append(values.reshape(*rows, entry.size))
        return np.concatenate(parts, axis=-1).astype(np.float32, copy=False)

    def output_layer(self) -> list[Entry]:
        """The last layer with a weight matrix: that, then any bias, then any other parameter."""
        if self.classifier:
            return [self.entries[key] for key in self.classifier]
        for layer in reversed(list(self.layers.values())):
            if len(self.entries[layer.keys[0]].shape) >= 2:
                return [self.entries[key] for key in layer.keys]
        raise InputError("the net has no layer with a weight matrix that is trained and sent")

    def first_values(self, key: str, graph: Graph, seed: int) -> np.ndarray:
        """A tensor before any training."""
        entry, spec = self.entries[key], graph.params[key].spec
        if entry.role == "variance" and isinstance(spec.initial, Filler):
            return np.ones(entry.shape, np.float32)
        drawn = spec.draw(keyed_random(seed, "weights", list(self.entries).index(key)))
        return np.asarray(drawn, np.float32)  # A module's own array, so that workers get it once.

    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Views of a vector's tensors, by key."""
        return {key: entry.of(vector) for key, entry in self.entries.items()}

    def to_blobs(self, tensors: Mapping[str, np.ndarray]) -> Blobs:
        blobs = {}
        for name, layer in self.layers.items():
            blobs[name] = [tensors[key] for key in layer.keys]
            if layer.steady_count is not None:
                count = np.full(1, layer.steady_count, np.float32)
                blobs[name] = [*(values * count for values in blobs[name]), count]
        return blobs

    def to_caffemodel(self, tensors: Mapping[str, np.ndarray]) -> bytes:
        types = {name: layer.type for name, layer in self.layers.items()}
        return serialize(self.to_blobs(tensors), types)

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


def _field_name(role: str, index: int) -> str:
    """What PyTorch would call a layer's blob."""
    if role != "parameter":
        return "running_mean" if role == "mean" else "running_var"
    return ("weight", "bias")[index] if index < 2 else f"blob{index}"


def _statistics(sums: np.ndarray, variances: np.ndarray, count: np.ndarray) -> list[np.ndarray]:
    if count.item() == 0:  # Never trained: start as a new layer does.
        return [np.zeros_like(sums), np.ones_like(variances)]
    return [sums / count.item(), variances / count.item()]
