"""Defences that cluster the cohort with HDBSCAN, then clip what they admit."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import (
    MODEL_NOISE,
    Aggregate,
    Context,
    Defence,
    MethodState,
    add_noise,
    clipped_mean,
    model_products,
)
from fedcaffe.methods.matrix import (
    combine,
    cosines,
    gram,
    ratio,
    squared_distances,
)
from fedcaffe.nets.logits import log_softmax
from fedcaffe.nets.weights import Layout
from layers.loading.settings import InputError

_OUTLIER = -1


def _clusters(distances: np.ndarray, **options: Any) -> np.ndarray:
    from sklearn.cluster import HDBSCAN  # Takes a second to import.

    distances = (distances + distances.T) / 2
    np.fill_diagonal(distances, 0)
    if distances.max() < 1e-12:
        return np.zeros(len(distances), int)
    # HDBSCAN settles ties by position, so give it an order that the participants' does not change.
    order = np.lexsort(np.sort(distances, axis=1).round(12).T)
    clusterer = HDBSCAN(metric="precomputed", allow_single_cluster=True, copy=True, **options)
    labels = np.empty(len(distances), int)
    labels[order] = clusterer.fit_predict(distances[np.ix_(order, order)])
    return labels


class FLAME(Defence):
    """Admits the majority cluster, clips it to the median norm, and adds noise.

    HDBSCAN on the cosine distances of the models G + u_i, with clusters of n/2 + 1 or more.
    S = median |u_i|; step = the mean of the admitted u_i min(1, S / |u_i|), + N(0, (lambda S)^2 I).
    Nguyen et al., FLAME: Taming Backdoors in Federated Learning, 2022.
    """

    noise: float = Field(default=0.001, ge=0)
    """The noise's standard deviation as a share of the median norm, lambda."""
    noise_on: Literal["step", "model"] = "model"
    """The paper has it on the model. On the step, the server's rate and optimizer scale it."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 3, "a majority must be able to leave someone out")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        distances, majority = 1 - cosines(model_products(updates, context)), len(updates) // 2 + 1
        labels = _clusters(distances, min_cluster_size=majority, min_samples=1)
        lengths = np.sqrt(np.diag(context.measured(updates).gram))
        median = float(np.median(lengths))
        weights = clipped_mean(labels != _OUTLIER, lengths, median)
        step, sigma = combine(weights, updates), self.noise * median
        if self.noise_on == "step":
            return add_noise(step, sigma, context), weights, state
        if context.server_optimizer == "sgd":
            return add_noise(step, sigma / context.server_rate, context), weights, state
        return step, weights, {**state, MODEL_NOISE: np.array(sigma)}


class DeepSight(Defence):
    """Drops clusters of models whose output layers look trained on few labels.

    e_ic = the summed |update| of output neuron c; NEUP_i = e_i^2 / sum(e_i^2). A model is suspect
    if its count of NEUPs above max(0.01, 1/classes) max(NEUP_i) is at most half the median count.
    Models are clustered on NEUPs, on the cosines of their output-bias updates, and on their mean
    ratio to the global model's probabilities on random images. A cluster is admitted if less than
    tau of it is suspect, and clipped to the median norm.
    Rieger, Nguyen, Miettinen and Sadeghi, DeepSight: Mitigating Backdoor Attacks in Federated
    Learning Through Deep Model Inspection, 2022.
    """

    reads_on_device: ClassVar[bool] = False
    low_is_suspect: ClassVar[bool] = True
    images: int = Field(default=256, gt=0)
    """Random images in each of three sets. The paper uses 20,000."""
    tau: float = Field(default=1 / 3, gt=0, le=1)
    """The share of suspicious models at which a cluster is dropped."""
    cluster_size: int = Field(default=2, ge=2)
    """The fewest models in a cluster. Public implementations leave HDBSCAN's 5."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, self.cluster_size, "n >= cluster_size")

    def check_net(self, layout: Layout, classes: int) -> None:
        matrix, *bias = layout.output_layer()[:2]
        if classes not in matrix.shape[:2] or any(e.size != classes for e in bias):
            raise InputError(
                f"{type(self).__name__} reads a neuron for each of the {classes} classes from the "
                f"last layer with a weight matrix, and '{matrix.layer}' has shape {matrix.shape}; "
                "end the net with an InnerProduct, or choose another defence"
            )

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        weight, *others = context.layout.output_layer()
        matrix = weight.of(updates)
        bias = [entry.of(updates) for entry in others if len(entry.shape) == 1]
        ratios = [self._probability_ratios(updates, context) for _ in range(3)]
        classes = ratios[0].shape[1]
        matrix = matrix if matrix.shape[1] == classes else matrix.swapaxes(1, 2)
        rows = matrix.reshape(len(updates), classes, -1).astype(np.float64)
        # Without a bias, a neuron's summed weights play its part.
        bias_updates = bias[0] if bias else rows.sum(axis=2)
        energies = (np.abs(rows).sum(axis=2) + (np.abs(bias[0]) if bias else 0)) ** 2
        energies = ratio(energies, energies.sum(axis=1, keepdims=True))
        threshold = max(0.01, 1 / classes) * energies.max(axis=1, keepdims=True)
        exceedings = (energies > threshold).sum(axis=1)
        suspicious = exceedings <= np.median(exceedings) / 2

        apart = [
            np.mean([1 - self._together(_euclidean(values)) for values in ratios], axis=0),
            1 - self._together(_euclidean(energies)),
            1 - self._together(1 - cosines(gram(bias_updates))),
        ]
        together = self._together(np.mean(apart, axis=0))
        admitted = together @ suspicious / together.sum(axis=1) < self.tau
        lengths = np.sqrt(np.diag(context.measured(updates).gram))
        weights = clipped_mean(admitted, lengths, float(np.median(lengths)))
        return combine(weights, updates), weights, {"score": exceedings}

    def _together(self, distances: np.ndarray) -> np.ndarray:
        """1 for the pairs that share a cluster. An outlier is a cluster of its own."""
        labels = _clusters(distances, min_cluster_size=self.cluster_size, min_samples=2)
        return np.maximum((labels[:, None] == labels) & (labels != _OUTLIER), np.eye(len(labels)))

    def _probability_ratios(self, updates: np.ndarray, context: Context) -> np.ndarray:
        images = context.network.random_inputs(context.random, self.images)
        before = log_softmax(context.network.logits(context.weights, images))
        after = [
            log_softmax(context.network.logits(context.weights + row, images)) for row in updates
        ]
        # A scaled model's outputs can overflow; it is then simply far from the others.
        return np.exp(np.nan_to_num(np.stack(after) - before, nan=50).clip(max=50)).mean(axis=1)


def _euclidean(features: np.ndarray) -> np.ndarray:
    return np.sqrt(squared_distances(gram(features)))
