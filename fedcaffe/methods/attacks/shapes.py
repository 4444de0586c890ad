"""The updates among which an adaptive attack chooses: each shape is a shift of any length."""

from __future__ import annotations

from typing import Callable

import numpy as np

from fedcaffe.methods.attacks.crowd import Crowd
from fedcaffe.methods.matrix import norms, products_with, ratio, sort_columns

_DECOYS_LENGTH = 10
_STRETCHES = 100

Shape = Callable[[float], np.ndarray]
"""From a length, in units of the honest updates' spread, to a row for each striker."""


def alike(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """All send the same. Rules that look for near neighbours reward that."""
    return beside(crowd.mean, crowd, direction, strikers)


def within_range(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `alike`, with no value far outside the honest ones. It suits rules on single values."""
    bound = crowd.deviations
    return alike(crowd, np.clip(3 * crowd.scaled(direction), -bound, bound), strikers)


def within_fences(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `alike`, with each value near the honest quartiles. It suits rules on outlying values."""
    ordered, shift = sort_columns(crowd.rows), crowd.scaled(direction)
    quarter = len(ordered) // 4
    low, high = ordered[quarter], ordered[-1 - quarter]
    margin = (high - low) / 2
    low, high = low - margin, high + margin

    def rows(length: float) -> np.ndarray:
        return np.tile(np.clip(crowd.mean + np.float32(length) * shift, low, high), (strikers, 1))

    return rows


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


def rearranged(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """Each tensor has an ordinary update's values, in the order of those that are wanted.

    So its norms and its shares of signs are usual, also after a rule has dropped small values.
    """
    ordered = (np.sort(crowd.rows[:, span], axis=1) for span in crowd.spans)
    usual = [sort_columns(each)[len(each) // 2] for each in ordered]
    shift = crowd.scaled(direction)

    def rows(length: float) -> np.ndarray:
        row = crowd.mean + np.float32(length) * shift
        for span, values in zip(crowd.spans, usual):
            row[span][np.argsort(row[span])] = values
        return np.tile(row, (strikers, 1))

    return rows


def at_usual_angle(crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """As `alike`, at the median angle to the global model. It suits rules on that cosine."""
    learned, shift = crowd.learned, crowd.scaled(direction)
    unit = crowd.weights[learned] / np.float32(crowd.length(crowd.weights) or 1)
    honest = crowd.rows[:, learned]
    cosine = float(np.median(ratio(products_with(honest, unit), norms(honest))))

    def rows(length: float) -> np.ndarray:
        row = crowd.mean + np.float32(length) * shift
        row[learned] += np.float32(cosine * crowd.length(row) - crowd.product(row, unit)) * unit
        return np.tile(row, (strikers, 1))

    return rows


def beside(trusted: np.ndarray, crowd: Crowd, direction: np.ndarray, strikers: int) -> Shape:
    """All send the same shift from an update that the server trusts, such as its own."""
    shift = crowd.scaled(direction)
    return lambda length: np.tile(trusted + np.float32(length) * shift, (strikers, 1))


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
