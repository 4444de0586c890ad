"""The honest updates among which an adaptive attack hides, and what is usual for them."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from fedcaffe.methods.matrix import norms, ratio, reduce_columns
from fedcaffe.nets.weights import Layout

_FAINT = 1e-4
"""As a share of the spread, the length of a row that is sent for its signs alone."""


class Crowd:
    """The honest updates, or imitations of them. Lengths count the parameters alone."""

    def __init__(self, rows: np.ndarray, layout: Layout, weights: np.ndarray) -> None:
        self.rows, self.weights = rows, weights
        self.spans = [each.span for each in layout.entries.values() if each.role == "parameter"]
        self.learned = slice(layout.parameters)
        self.mean = rows.mean(axis=0)
        distances = norms(rows[:, self.learned], self.mean[self.learned])
        self.spread = float(np.median(distances)) or self.length(self.mean) or 1.0
        """The usual distance of a row from the mean."""

    @cached_property
    def deviations(self) -> np.ndarray:
        """Each column's standard deviation."""
        return reduce_columns(self.rows, lambda block: block.std(axis=0))

    @property
    def faint(self) -> np.float32:
        """A value that has a sign, and next to no size."""
        return np.float32(_FAINT * self.spread / self.learned.stop**0.5)

    @cached_property
    def most_ordinary(self) -> np.ndarray:
        """The rows, in order of how usual their tensors' norms and balances of signs are."""
        balances = [np.sign(self.rows[:, span]).mean(axis=1) for span in self.spans]
        measures = np.vstack([self._tensor_norms, balances])
        gaps = np.abs(measures - np.median(measures, axis=1, keepdims=True))
        sizes = np.sqrt([span.stop - span.start for span in self.spans] * 2)
        return np.argsort(sizes @ ratio(gaps, measures.std(axis=1, keepdims=True)), kind="stable")

    @cached_property
    def _tensor_norms(self) -> np.ndarray:
        return np.array([norms(self.rows[:, span]) for span in self.spans])

    def evened(self, row: np.ndarray) -> np.ndarray:
        """Give each of the row's tensors its median norm, in place."""
        for span, norm in zip(self.spans, np.median(self._tensor_norms, axis=1)):
            row[span] *= np.float32(ratio(norm, float(np.linalg.norm(row[span]))))
        return row

    def length(self, vector: np.ndarray) -> float:
        return self.product(vector, vector) ** 0.5

    def product(self, one: np.ndarray, other: np.ndarray) -> float:
        return float(one[self.learned] @ other[self.learned])

    def scaled(self, direction: np.ndarray) -> np.ndarray:
        """The direction, as long as the spread."""
        length = self.length(direction)
        return direction * np.float32(self.spread / length if length else 0)
