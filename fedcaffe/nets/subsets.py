"""Some of a net's tensors as a shorter vector, such as those that training moves."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Collection, Iterable, Mapping

import numpy as np

from fedcaffe.nets.graph import MODULE, Graph, Node
from fedcaffe.nets.table import LAYER_TYPES
from fedcaffe.nets.weights import Layout


@dataclass(frozen=True)
class Subset:
    """The tensors of `layout`, among those of `whole`."""

    whole: Layout
    layout: Layout

    @classmethod
    def without(cls, whole: Layout, keys: Collection[str]) -> Subset:
        return cls(whole, whole.without(keys))

    @property
    def is_whole(self) -> bool:
        return self.layout.size == self.whole.size

    def taken_from(self, values: np.ndarray) -> np.ndarray:
        """Its columns of a whole vector, or of each row of a matrix. It may give `values` back."""
        if self.is_whole:
            return values
        spans = [self.whole.entries[key].span for key in self.layout.entries]
        return np.concatenate([values[..., span] for span in spans], axis=-1)

    def put_in(self, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """A whole vector that has these values in its columns. It may give `part` back."""
        if self.is_whole:
            return part
        whole = whole.copy()
        for key, entry in self.layout.entries.items():
            whole[self.whole.entries[key].span] = part[entry.span]
        return whole


@dataclass(frozen=True)
class Frozen(Subset):
    """The values of the tensors that never move. The weight vector holds the others."""

    values: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, whole: Layout, values: Mapping[str, np.ndarray]) -> Frozen:
        return cls(whole, whole.without(values), values)

    def completed(self, weights: np.ndarray) -> np.ndarray:
        """The vector of all the net's tensors. It may give `weights` back."""
        if not self.values:
            return weights
        return np.concatenate([values.ravel() for values in self.tensors(weights).values()])

    def tensors(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """All the net's tensors by key, in order, without copying any."""
        found = {**self.layout.tensors(weights), **self.values}
        return {key: found[key] for key in self.whole.entries}

    @property
    def has_parameters(self) -> bool:
        """Whether any parameter is frozen, and not only statistics."""
        return self.layout.parameters < self.whole.parameters

    @cached_property
    def checksum(self) -> int:
        return checksum_of(self.values)


def checksum_of(tensors: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(np.ascontiguousarray(tensors[key]).data, checksum)
    return checksum


def frozen_keys(layout: Layout, graphs: Iterable[Graph]) -> list[str]:
    """The tensors that neither the solver nor a layer of these graphs changes."""
    moved = {key for graph in graphs for node in graph.nodes for key in _moved_by(node)}
    return [key for key, entry in layout.entries.items() if not (entry.lr_mult or key in moved)]


def _moved_by(node: Node) -> Collection[str]:
    """The blobs that a layer may change by itself, as it runs."""
    if node.type == MODULE:
        return tuple(node.attrs["moving"])
    if node.type == "BatchNorm":
        return () if node.attrs["stored"] else node.params[:2]
    is_known = node.type in LAYER_TYPES and node.type != "Python"
    return () if is_known else node.params
