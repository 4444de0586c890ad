"""The attackers' copy of the server's defences, on which they try updates before they send any."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np


class Tried(NamedTuple):
    """What the server would make of some rows."""

    step: np.ndarray
    """The aggregate, before the server's rate and optimizer."""
    weights: np.ndarray
    """Each row's coefficient in it: the strikers' first, and then the others'."""


class DefenceCopy(ABC):
    """The server's clipping, stages and rule, with a copy of their state.

    It draws other random numbers than the server will, and nothing that it does reaches the run.
    """

    @abstractmethod
    def __call__(self, rows: np.ndarray, draw: int = 0) -> Tried:
        """Aggregate a row for each striker, followed by rows for the other participants.

        In `Sending.send`, the strikers' rows alone will do, and the honest updates follow them.
        Calls with the same `draw` have the same random numbers.
        For example: `step, weights = context.try_defence(2 * own)`.
        """

    @abstractmethod
    def among(self, others: np.ndarray) -> DefenceCopy:
        """A copy that puts these rows after the strikers'. It measures them only once."""

    @abstractmethod
    def root_update(self, imitations: int = 0) -> np.ndarray | None:
        """The server's update from training on its root set, or None if no defence has one.

        With `imitations`, it is the mean of so many, each trained on the images in another order.
        """


class Averaged(DefenceCopy):
    """A copy that gives the mean outcome of several draws of the defence's random numbers."""

    def __init__(self, copy: DefenceCopy, draws: int) -> None:
        self._copy, self._draws = copy, draws

    def __call__(self, rows: np.ndarray, draw: int = 0) -> Tried:
        first = draw * self._draws
        steps, weights = zip(*(self._copy(rows, first + each) for each in range(self._draws)))
        return Tried(np.mean(steps, axis=0), np.mean(weights, axis=0))

    def among(self, others: np.ndarray) -> DefenceCopy:
        return Averaged(self._copy.among(others), self._draws)

    def root_update(self, imitations: int = 0) -> np.ndarray | None:
        return self._copy.root_update(imitations)


def following(
    gradients: np.ndarray, trained: np.ndarray, sent: np.ndarray, parameters: int
) -> np.ndarray:
    """The summed gradients that go with updates which were changed after training."""
    changed, learned = gradients.copy(), np.s_[:, :parameters]
    ratio = gradient_ratio(gradients[learned], trained[learned])
    changed[learned] -= ratio * (sent[learned] - trained[learned])
    return changed


def gradient_ratio(gradients: np.ndarray, updates: np.ndarray) -> float:
    """How many times as long as these updates their summed gradients are."""
    length = float(np.linalg.norm(updates))
    return float(np.linalg.norm(gradients)) / length if 0 < length < np.inf else 1
