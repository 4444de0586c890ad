"""A round's updates, with what several readers need of them worked out once."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from fedcaffe.methods import matrix as arithmetic
from fedcaffe.methods.matrix import Matrix


class Updates:
    """A row for each participant, on the host or on the device. Its results are read-only."""

    def __init__(self, matrix: Matrix, compared: slice) -> None:
        self.matrix, self._compared = matrix, compared

    def __len__(self) -> int:
        return len(self.matrix)

    def only(self, rows: np.ndarray) -> Updates:
        return Updates(self.matrix[rows], self._compared)

    def holds(self, matrix: Matrix, compared: slice) -> bool:
        return matrix is self.matrix and compared == self._compared

    @cached_property
    def norms(self) -> np.ndarray:
        """Of the compared columns."""
        return _read_only(self._find_norms())

    @cached_property
    def gram(self) -> np.ndarray:
        """The inner product of each pair, over the compared columns, in float64."""
        return _read_only(self._find_gram())

    def _find_norms(self) -> np.ndarray:
        return arithmetic.norms(self.matrix[:, self._compared])

    def _find_gram(self) -> np.ndarray:
        return arithmetic.gram(self.matrix[:, self._compared])

    def combine(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the whole rows."""
        return arithmetic.combine(np.asarray(weights), self.matrix)


def _read_only(values: np.ndarray) -> np.ndarray:
    values.flags.writeable = False
    return values
