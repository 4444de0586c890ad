"""MARS: a backdoor shows as a few channels that amplify their input unusually much."""

from __future__ import annotations

import math
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState
from fedcaffe.methods.matrix import combine
from fedcaffe.nets.weights import Entry, Layout
from layers.loading.settings import InputError

_EPSILON = 1e-5


class _Normalized(NamedTuple):
    """A convolution, with the variances and any scales of the BatchNorm that follows it."""

    filters: Entry
    variances: Entry
    scales: Entry | None


class MARS(Defence):
    """Drops the cluster of models whose most amplifying channels are the stronger.

    A channel's energy is its filter's largest singular value, times |BatchNorm scale| / deviation.
    2-means clusters the models by the Wasserstein distances of each layer's largest energies. If
    the centres are over `threshold` apart, the larger is dropped. step = sum(the kept u_i) / n.
    Wan et al., MARS: A Malignity-Aware Backdoor Defense in Federated Learning, 2025.
    """

    reads_on_device: ClassVar[bool] = False
    share: float = Field(default=0.05, gt=0, le=1)
    """Of each layer's channels, whose energies count."""
    threshold: float = Field(default=0.03, ge=0)
    """The distance between the centres up to which all are kept."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 2, "there are two clusters")

    def check_net(self, layout: Layout, classes: int) -> None:
        if not _normalized_layers(layout):
            raise InputError(
                f"{self.name} reads convolutions that are followed by BatchNorm, and participants "
                "send none of this net; use a net that has them, such as a ResNet"
            )

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        self.check_net(context.layout, context.network.classes)
        models = (context.weights + update for update in updates)
        name, layout = f"MARS {self.share}", context.layout
        energies = [context.once(name, partial(self._energies, m, layout), m) for m in models]
        weights = ~self._suspects(np.array(energies)) / len(updates)
        return combine(weights, updates), weights, {"score": np.mean(energies, axis=1)}

    def _energies(self, model: np.ndarray, layout: Layout) -> np.ndarray:
        """Each layer's largest, in the order of its channels."""
        largest = []
        for filters, variances, scales in _normalized_layers(layout):
            matrices = filters.of(model).reshape(*filters.shape[:2], -1).astype(np.float64)
            squares = np.linalg.eigvalsh(np.nan_to_num(matrices.swapaxes(1, 2) @ matrices))[:, -1]
            energies = np.sqrt(squares.clip(min=0) / (variances.of(model).clip(min=0) + _EPSILON))
            energies *= np.abs(scales.of(model)) if scales else 1
            lowest = math.ceil(round((1 - self.share) * (len(energies) - 1), 9))
            largest.append(energies[np.sort(np.argsort(energies, kind="stable")[lowest:])])
        return np.concatenate(largest)

    def _suspects(self, energies: np.ndarray) -> np.ndarray:
        from sklearn.cluster import KMeans  # Takes a second to import.

        distances, nobody = _wasserstein(energies), np.zeros(len(energies), bool)
        if not distances.any():
            return nobody
        labels = KMeans(2, n_init=10, random_state=0).fit_predict(distances / distances.max())
        centres = np.array([energies[labels == label].mean(axis=0) for label in (0, 1)])
        if _wasserstein(centres)[0, 1] <= self.threshold:
            return nobody
        return np.asarray(labels == centres.sum(axis=1).argmax())


def _wasserstein(rows: np.ndarray) -> np.ndarray:
    """The distance of each pair, as samples of one size."""
    ordered = np.sort(rows, axis=1)
    return np.array([np.abs(ordered - row).mean(axis=1) for row in ordered])


def _normalized_layers(layout: Layout) -> list[_Normalized]:
    layers = [
        (layer.type, [layout.entries[key] for key in layer.keys])
        for layer in layout.layers.values()
    ]
    found, filters = [], None
    for (_, entries), (next_type, next_entries) in zip(layers, [*layers[1:], ("", [])]):
        variances = next((entry for entry in entries if entry.role == "variance"), None)
        if len(entries[0].shape) > 1:
            filters = entries[0] if len(entries[0].shape) > 2 else None
        elif variances and filters and variances.size == filters.shape[0]:
            # In Caffe, the scales are a layer of their own.
            near = [*entries, *(next_entries if next_type == "Scale" else ())]
            scales = next((entry for entry in near if entry.role == "parameter"), None)
            found.append(_Normalized(filters, variances, scales))
    return found
