"""FLARE: models vote for those whose features are most like their own."""

from __future__ import annotations

from itertools import combinations
from typing import ClassVar, Literal, Optional, Sequence

import numpy as np
from pydantic import Field, NonNegativeInt
from scipy.special import softmax

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState
from fedcaffe.methods.matrix import combine, gram, ratio, squared_distances
from fedcaffe.nets.weights import Layout
from layers.loading.settings import InputError


class FLARE(Defence):
    """Weighs each update by how many models have it among their nearest, in feature space.

    Two models' distance is the MMD^2 of their d features on a few root images of one class, with
    the kernel exp(-|a - b|^2 / d), and 0 where that is negative. Each model sorts all n by
    distance, with ties in the order of ids, and votes for those in places 2 to n/2.
    step = sum(softmax(votes / mean(votes))_i u_i).
    Wang, Xiao, Chen, Hu, Lou and Hou, FLARE: Defending Federated Learning against Model Poisoning
    Attacks via Latent Space Representations, 2022.
    """

    reads_on_device: ClassVar[bool] = False
    needs_root_set: ClassVar[bool] = True
    low_is_suspect: ClassVar[bool] = True
    label: Optional[NonNegativeInt] = None
    """The images' class. By default the root set's commonest."""
    images: int = Field(default=10, ge=2)
    """The most that it takes."""
    variant: Literal["authors", "backfed"] = "authors"
    """BackFed's has unit features, d = 2, n/2 votes each, and softmax(votes). It keeps very few."""

    def check(self, cohort: int) -> None:
        if self.variant == "authors":
            self.require_cohort(cohort, 4, "each model needs a vote")

    def check_net(self, layout: Layout, classes: int) -> None:
        layout.output_layer()

    def check_data(self, shape: tuple[int, ...], root_labels: np.ndarray) -> None:
        label = self._label(root_labels)
        if (root_labels == label).sum() < 2:
            raise InputError(f"{self.name} needs two root images of class {label}; raise holdout")

    def _label(self, root_labels: np.ndarray) -> int:
        commonest = int(np.bincount(root_labels, minlength=1).argmax())
        return commonest if self.label is None else self.label

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        images = self._probes(context)
        features = [_features(context, context.weights + row, images) for row in updates]
        votes, weights = _VARIANTS[self.variant](features)
        return combine(weights, updates), weights, {"score": votes}

    def _probes(self, context: Context) -> np.ndarray:
        images, labels = context.root_set()
        return np.asarray(images[labels == self._label(labels)][: self.images])


def _features(context: Context, weights: np.ndarray, images: np.ndarray) -> np.ndarray:
    features = context.network.forward(weights, images, ["features"])["features"]
    return np.nan_to_num(features.reshape(len(images), -1)).astype(np.float64)


def _as_the_authors(features: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each model's votes, and its weight."""
    distances = _distances(features, width=features[0].shape[1]).clip(min=0)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, 1 : len(features) // 2]
    votes = np.bincount(nearest.ravel(), minlength=len(features))
    return votes, softmax(ratio(votes, votes.mean()))


def _as_backfed(features: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    units = [ratio(rows, np.linalg.norm(rows, axis=1, keepdims=True)) for rows in features]
    distances = _distances(units, width=2)
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, : len(features) // 2]
    votes = np.bincount(nearest.ravel(), minlength=len(features))
    return votes, softmax(votes)


_VARIANTS = {"authors": _as_the_authors, "backfed": _as_backfed}


def _distances(features: Sequence[np.ndarray], width: float) -> np.ndarray:
    distances = np.zeros((len(features), len(features)))
    for first, second in combinations(range(len(features)), 2):
        distances[first, second] = squared_mmd(features[first], features[second], width)
    return distances + distances.T


def squared_mmd(first: np.ndarray, second: np.ndarray, width: float) -> float:
    """The unbiased estimate, from as many rows of each, with the kernel exp(-|a - b|^2 / width)."""
    count = len(first)
    kernel = np.exp(-squared_distances(gram(np.vstack([first, second]))) / width)
    within = kernel[:count, :count].sum() + kernel[count:, count:].sum() - 2 * count
    return float(within / (count * (count - 1)) - 2 * kernel[:count, count:].mean())
