"""Keeps what a defence works out for one try, so that the next pays only for the changed rows."""

from __future__ import annotations

import hashlib
from functools import cached_property
from typing import Any, Callable, Hashable

import numpy as np

from fedcaffe.methods.matrix import column_blocks, gram
from fedcaffe.methods.updates import Updates
from fedcaffe.simulation.rounds.network import EngineNetwork

_MOST_BYTES = 2**27


class Results:
    """Arrays, each under the name of the work that gave it and the contents of its inputs."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, np.ndarray] = {}
        self._bytes = 0

    def __call__(self, name: str, work: Callable[[], np.ndarray], *inputs: Any) -> np.ndarray:
        key = (name, *map(_digest, inputs))
        if key in self._kept:
            return self._kept[key].copy()
        result = work()
        if self._bytes + result.nbytes <= _MOST_BYTES:
            self._kept[key] = result.copy()
            self._bytes += result.nbytes
        return result


def _digest(given: Any) -> Hashable:
    values = np.ascontiguousarray(given)
    return values.shape, values.dtype.str, hashlib.sha1(values.data).digest()


class RememberingNetwork(EngineNetwork):
    """Scores a model on some images, or trains it plainly on them, only once."""

    @cached_property
    def results(self) -> Results:
        return Results()

    def logits(self, weights: np.ndarray, images: np.ndarray) -> np.ndarray:
        logits = super().logits
        return self.results("logits", lambda: logits(weights, images), weights, images)

    def train(self, weights: np.ndarray, *given: Any, **named: Any) -> np.ndarray:
        train = super().train
        if named or len(given) != 2:
            return train(weights, *given, **named)
        return self.results("train", lambda: train(weights, *given), weights, *given)


class SharedProducts:
    """The Gram matrix of updates of which only some rows change."""

    def __init__(self, matrix: np.ndarray, changing: np.ndarray) -> None:
        self._matrix, self._changing = matrix, changing
        self._products: np.ndarray | None = None

    def now(self) -> np.ndarray:
        matrix, changing = self._matrix, self._changing
        if self._products is None:
            self._products = gram(matrix)
        rows, crossed = matrix[changing], np.zeros((len(matrix), len(changing)))
        for columns in column_blocks(matrix):
            crossed += matrix[:, columns] @ rows[:, columns].T
        if not np.isfinite(crossed).all():  # Past float32.
            return gram(matrix)
        products = self._products.copy()
        products[:, changing], products[changing] = crossed, crossed.T
        # Strikers may be equal, and their distances are then differences of these.
        products[np.ix_(changing, changing)] = gram(rows)
        return products


class TriedUpdates(Updates):
    """Updates whose Gram matrix comes from `products`, when it is first asked for."""

    def __init__(
        self, matrix: np.ndarray, compared: slice, products: Callable[[], np.ndarray]
    ) -> None:
        super().__init__(matrix, compared)
        self._products = products

    def only(self, rows: np.ndarray) -> Updates:
        return TriedUpdates(
            self.matrix[rows], self._compared, lambda: self.gram[np.ix_(rows, rows)]
        )

    def _find_gram(self) -> np.ndarray:
        return self._products()

    def _find_norms(self) -> np.ndarray:
        return np.sqrt(np.diag(self.gram))
