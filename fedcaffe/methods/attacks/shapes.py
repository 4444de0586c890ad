"""The updates among which an adaptive attack chooses: each shape is a shift of any length."""

from __future__ import annotations

from functools import cached_property
from typing import Callable

import numpy as np

from fedcaffe.methods.attacks.defence_copy import DefenceCopy
from fedcaffe.methods.matrix import norms, ratio, reduce_columns
from fedcaffe.nets.weights import Layout

FAINT = 1e-4
"""As a share of the spread, the length of a row that is sent for its signs alone."""
_DECOYS_LENGTH = 10
_STRETCHES = 100

Shape = Callable[[float], np.ndarray]
"""From a length, in units of the honest updates' spread, to a row for each striker."""


class Crowd:
    """The honest updates, or imitations of them. Lengths count the parameters alone."""

    def __init__(self, rows: np.ndarray, layout: Layout, weights: np.ndarray) -> None:
        self.rows, self.weights = rows, weights
        self._spans = [each.span for each in layout.entries.values() if each.role == "parameter"]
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
        return np.float32(FAINT * self.spread / self.learned.stop**0.5)

    @cached_property
    def most_ordinary(self) -> np.ndarray:
        """The rows, in order of how usual their tensors' norms and balances of signs are."""
        balances = [np.sign(self.rows[:, span]).mean(axis=1) for span in self._spans]
        measures = np.vstack([self._tensor_norms, balances])
        gaps = np.abs(measures - np.median(measures, axis=1, keepdims=True))
        sizes = np.sqrt([span.stop - span.start for span in self._spans] * 2)
        return np.argsort(sizes @ ratio(gaps, measures.std(axis=1, keepdims=True)), kind="stable")

    @cached_property
    def _tensor_norms(self) -> np.ndarray:
        return np.array([norms(self.rows[:, span]) for span in self._spans])

    def evened(self, row: np.ndarray) -> np.ndarray:
        """Give each of the row's tensors its median norm, in place."""
        for span, norm in zip(self._spans, np.median(self._tensor_norms, axis=1)):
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


def alike(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """All send the same. Rules that look for near neighbours reward that."""
    shift = crowd.scaled(direction)
    return lambda length: np.tile(crowd.mean + np.float32(length) * shift, (strikers, 1))


def within_range(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `alike`, with no value far outside the honest ones. It suits rules on single values."""
    bound = crowd.deviations
    return alike(crowd, np.clip(3 * crowd.scaled(direction), -bound, bound), strikers)


def disguised(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """Each resembles another ordinary update, and keeps its distance from the mean."""
    residuals = crowd.rows[np.resize(crowd.most_ordinary, strikers)] - crowd.mean
    shift = crowd.scaled(direction)

    def rows(length: float) -> np.ndarray:
        kept = np.float32(max(1 - length**2, 0.25) ** 0.5)
        return np.asarray(kept * residuals + (crowd.mean + np.float32(length) * shift))

    return rows


def split(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """Each sends other values of the shift, so no two are alike and their sum is still whole."""
    owners = np.arange(len(direction)) % strikers
    shifts = (owners == np.arange(strikers)[:, None]) * (strikers * crowd.scaled(direction))
    return lambda length: np.asarray(crowd.mean + np.float32(length) * shifts)


def evened(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `alike`, with each tensor as long as it usually is. It suits rules on single layers."""
    shift = crowd.scaled(direction)
    return lambda length: np.tile(crowd.evened(crowd.mean + length * shift), (strikers, 1))


def with_usual_signs(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `evened`, from an ordinary update, whose signs it keeps. It suits rules on signs."""
    ordinary, shift = crowd.rows[crowd.most_ordinary[0]], crowd.scaled(direction)
    signs, least = np.sign(ordinary), np.abs(ordinary) / 4

    def rows(length: float) -> np.ndarray:
        row = signs * np.maximum(signs * (ordinary + length * shift), least)
        return np.tile(crowd.evened(row), (strikers, 1))

    return rows


def with_usual_shares(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `alike`, with as many values of each sign as an ordinary update has, in every stretch.

    It suits rules on the shares of signs, where the direction has more of one than is usual.
    """
    signs, shift = np.sign(crowd.rows[crowd.most_ordinary[0]]), crowd.scaled(direction)
    for stretch in np.array_split(np.arange(crowd.learned.stop), _STRETCHES):
        signs[stretch[np.argsort(shift[stretch], kind="stable")]] = np.sort(signs[stretch])

    def rows(length: float) -> np.ndarray:
        wanted = crowd.mean + np.float32(length) * shift
        return np.tile(signs * np.maximum(signs * wanted, crowd.faint), (strikers, 1))

    return rows


def with_decoy(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `alike`, but one sends an update that is odd in every way, and makes the rest look usual.

    It draws a rule's search for the main direction, and widens a bound of so many deviations.
    """
    oddities = np.ones_like(direction), -np.sign(crowd.mean), crowd.weights, direction
    decoy = crowd.scaled(np.sum([crowd.scaled(each) for each in oddities], axis=0))
    decoy[crowd.learned.stop :] = 0
    decoy[crowd.deviations == 0] = 0  # Such as the tensors that nobody sends.
    others = alike(crowd, direction, strikers)

    def rows(length: float) -> np.ndarray:
        sent = others(length)
        sent[0] = crowd.mean + np.float32(_DECOYS_LENGTH * max(length, 1)) * decoy
        return sent

    return rows


def turned(
    crowd: Crowd, direction: np.ndarray, strikers: int, copy: DefenceCopy, longest: float
) -> Shape:
    """As `alike`, with each value forwards, reversed or left out, as two tries show to be best."""
    forwards, shift = alike(crowd, direction, strikers), crowd.scaled(direction)
    ahead, back = ((copy(forwards(t)).step - crowd.mean) * shift for t in (longest, -longest))
    shift = shift * (np.where(back > ahead, -1, 1) * (np.maximum(ahead, back) > 0)).astype(np.int8)
    return lambda length: np.tile(crowd.mean + np.float32(length) * shift, (strikers, 1))
