"""CrowdGuard: participants inspect each other's models on their own data, and vote."""

from __future__ import annotations

import warnings
from collections import Counter
from functools import lru_cache, partial
from typing import Callable, ClassVar, Optional, Sequence

import numpy as np
from pydantic import PositiveInt

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, equal_weights
from fedcaffe.methods.matrix import combine, ratio
from layers.data.batches import Examples

_IMAGES_AT_ONCE = 256
_SIGNIFICANCE, _WHISKERS, _SIGMAS = 0.01, 5.5, 3


class CrowdGuard(Defence):
    """Keeps the models that the commonest vote of the participants finds ordinary.

    Each participant measures how far every model's hidden outputs on its data are from the global
    model's, as a multiple of its own model's distance, by class and layer. While tests find
    outliers on the first principal component, it votes against them, up to half. The server takes
    the commonest vote in the larger of two clusters. Strikers vote honestly, as in an enclave.
    Rieger, Krauss, Miettinen, Dmitrienko and Sadeghi, CrowdGuard: Federated Backdoor Detection in
    Federated Learning, 2024.
    """

    reads_on_device: ClassVar[bool] = False
    follows_participants: ClassVar[bool] = True
    images: Optional[PositiveInt] = None
    """The most that a participant inspects on. By default all of its own, which is slow."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, 3, "a voter compares the others")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        held = [self._inspected(context.data_of(id), context) for id in context.ids.tolist()]
        distances = _drifts(np.concatenate([images for images, _ in held]), updates, context)
        ends = np.cumsum([len(labels) for _, labels in held])
        by_voter = np.split(distances, ends[:-1], axis=-1)
        votes = np.array(
            [suspects(by_voter[voter], held[voter].labels, voter) for voter in range(len(held))]
        )
        weights = equal_weights(~common_vote(votes), len(updates))
        return combine(weights, updates), weights, {"score": votes.mean(axis=0)}

    def _inspected(self, own: Examples, context: Context) -> Examples:
        if self.images is None:
            return own
        rows = context.random.permutation(len(own.labels))[: self.images]
        return Examples(own.images[rows], own.labels[rows])


def _drifts(images: np.ndarray, updates: np.ndarray, context: Context) -> np.ndarray:
    """Distances from the global model's outputs, by measure, model, layer and image."""
    parts = []
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        batch = images[start : start + _IMAGES_AT_ONCE]
        of_global = lru_cache(1)(partial(_outputs, context.weights, batch, context))
        works = (partial(_drift, update, batch, of_global, context) for update in updates)
        found = [context.once("CrowdGuard", *pair, batch) for pair in zip(works, updates)]
        parts.append(np.stack(found, axis=1))
    return np.concatenate(parts, axis=-1)


def _outputs(weights: np.ndarray, images: np.ndarray, context: Context) -> list[np.ndarray]:
    found = context.network.forward(weights, images, context.network.layer_taps)
    return [values.reshape(len(images), -1) for values in found.values()]


def _drift(
    update: np.ndarray,
    images: np.ndarray,
    of_global: Callable[[], Sequence[np.ndarray]],
    context: Context,
) -> np.ndarray:
    """One model's cosine and Euclidean distances, by layer and image."""
    angles, lengths = [], []
    for before, after in zip(of_global(), _outputs(context.weights + update, images, context)):
        first, second, apart = (_lengths(rows) for rows in (before, after, after - before))
        # 1 - cosine, in a form that does not take a small difference of large numbers.
        angles.append(ratio(apart**2 - (first - second) ** 2, 2 * first * second, if_zero=1))
        lengths.append(apart)
    return np.array([angles, lengths])


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt((rows[:, None] @ rows[:, :, None])[:, 0, 0].astype(np.float64))


def suspects(distances: np.ndarray, labels: np.ndarray, voter: int) -> np.ndarray:
    """A mask of the models that one participant votes against, from `_drifts` on its images."""
    relative = ratio(distances, distances[:, voter : voter + 1])
    means = [relative[..., labels == label].mean(axis=-1) for label in np.unique(labels)]
    # A model whose outputs overflow is simply very far from the others.
    excess = np.nan_to_num(np.concatenate(means, axis=-1) - 1, nan=1e30).clip(max=1e30)
    return np.any([_pruned(rows, voter) for rows in excess * np.abs(excess)], axis=0)


def _pruned(features: np.ndarray, voter: int) -> np.ndarray:
    pruned = np.zeros(len(features), bool)
    while len(left := np.setdiff1d(np.flatnonzero(~pruned), [voter])) > 1:
        points = _first_component(np.vstack([features[left], np.median(features[left], axis=0)]))
        ordered = np.sort(points)
        is_above = points > ordered[np.diff(ordered).argmax()]
        outside = left[is_above[:-1] != is_above[-1]]
        is_allowed = 0 < len(outside) <= (len(features) - 1) // 2 - pruned.sum()
        if not (is_allowed and _has_outliers(points)):
            break
        pruned[outside] = True
    return pruned


def _first_component(rows: np.ndarray) -> np.ndarray:
    scaled = ratio(rows - rows.mean(axis=0), rows.std(axis=0))
    axis = np.linalg.svd(scaled, full_matrices=False)[2][0]
    return np.asarray(scaled @ axis * np.sign(axis[np.abs(axis).argmax()]))


def _has_outliers(points: np.ndarray) -> bool:
    from scipy import stats  # Slow to import.

    low, median, high = np.percentile(points, [25, 50, 75])
    reach = _WHISKERS * (high - low)
    if points.min() < low - reach or points.max() > high + reach:
        return True
    if np.abs(points - points.mean()).max() >= _SIGMAS * points.std():
        return True
    halves = points[points >= median] - median, median - points[points < median]
    if not len(halves[1]):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # On a few points, a test may have no answer.
        tests = stats.ttest_ind, stats.levene, stats.ks_2samp
        return any(test(*halves).pvalue < _SIGNIFICANCE for test in tests)


def common_vote(votes: np.ndarray) -> np.ndarray:
    """The commonest row, in the larger of two clusters of them. Ties go to the first."""
    from sklearn.cluster import AgglomerativeClustering  # Takes a second to import.

    labels = AgglomerativeClustering(2, linkage="single").fit_predict(votes.astype(float))
    larger = Counter(labels.tolist()).most_common(1)[0][0]
    return np.array(Counter(map(tuple, votes[labels == larger].tolist())).most_common(1)[0][0])
