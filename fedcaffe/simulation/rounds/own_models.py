"""Scores participants' own models, each on test images that are like its training images."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from fedcaffe.engines.tasks import Answering, Request
from fedcaffe.simulation.prepared.setup import Simulation
from layers.draws import keyed_random

ANY_CLASS = -1
OwnModel = Callable[[np.ndarray, int], np.ndarray]
"""From the global weights and a participant to the model that it uses."""


class OwnAnswers:
    """Answers requests as an engine does, given the class of each of their images."""

    def __init__(
        self,
        simulation: Simulation,
        answer: Answering,
        own_model: OwnModel,
        classes: Sequence[np.ndarray],
    ) -> None:
        self._answer, self._own_model = answer, own_model
        self._holders = [dealt_to(simulation, each) for each in classes]

    def __call__(self, weights: np.ndarray, requests: Sequence[Request]) -> list[np.ndarray]:
        results: list[np.ndarray] = []
        for id in np.unique(np.concatenate(self._holders)).tolist():
            masks = [holders == id for holders in self._holders]
            own = [each.only(mask) for each, mask in zip(requests, masks)]
            found = self._answer(self._own_model(weights, id), own)
            results = results or list(map(_room_for, found, masks))
            for result, mask, answer in zip(results, masks, found):
                result[:, mask] = answer
        return results


def _room_for(answer: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.empty((len(answer), len(mask), *answer.shape[2:]), np.float32)


def dealt_to(simulation: Simulation, classes: np.ndarray) -> np.ndarray:
    """For each test image, the honest participant that is scored on it.

    A class is dealt in proportion to who holds its training images, and one that none of them
    holds in proportion to all their images.
    """
    source, ids = simulation.source, simulation.roster.honest_ids()
    owners = np.repeat(ids, simulation.roster.sizes[ids])
    held = source.labels[np.concatenate([source.shares[id] for id in ids])]
    holders = np.empty(len(classes), int)
    for label in np.unique(classes).tolist():
        candidates = owners[held == label] if label in held else owners
        random = keyed_random(simulation.workload.seed, "test holders", label + 1)
        rows = random.permutation(np.flatnonzero(classes == label))
        evenly = (np.arange(len(rows)) + random.random_sample()) * len(candidates) / len(rows)
        holders[rows] = candidates[evenly.astype(int)]
    return holders
