"""An adaptive attack's shape for rules that count signs, where the least value has a whole vote."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedcaffe.methods.attacks.crowd import Crowd
from fedcaffe.methods.attacks.defence_copy import DefenceCopy, Tried
from fedcaffe.methods.attacks.shapes import Shape
from fedcaffe.methods.matrix import combine


class _Outcome(NamedTuple):
    """What follows if the strikers vote for one sign on every parameter."""

    tried: Tried
    weighted_sum: np.ndarray
    """Of the rows, by the weights that the defence gave them."""

    @property
    def is_reversed(self) -> np.ndarray:
        return np.asarray(self.tried.step * self.weighted_sum < 0)


class Votes:
    """Tries rows of next to no length, all positive and all negative. Filters let those pass."""

    def __init__(self, crowd: Crowd, strikers: int, copy: DefenceCopy) -> None:
        self._crowd, self._strikers, self._copy = crowd, strikers, copy

    @cached_property
    def _outcomes(self) -> tuple[_Outcome, _Outcome]:
        return self._outcome(1), self._outcome(-1)

    def _outcome(self, sign: int) -> _Outcome:
        crowd = self._crowd
        rows = np.tile(crowd.mean, (self._strikers, 1))
        rows[:, crowd.learned] = sign * crowd.faint
        tried = self._copy(rows)
        # A copy may have room for fewer rows than the attackers have imitated.
        weights = tried.weights[self._strikers :]
        weighted = combine(weights, crowd.rows[: len(weights)])
        weighted += tried.weights[: self._strikers].sum() * rows[0]
        return _Outcome(tried, weighted)

    def shape(self, direction: np.ndarray, parts: int) -> Shape:
        """Each value has the sign that does most good, and a size only where size helps too.

        The strikers all vote alike, and share the sizes out in so many parts.
        """
        crowd, strikers = self._crowd, self._strikers
        shift = crowd.scaled(direction)
        up, down = self._outcomes
        size_up = np.maximum(np.where(up.is_reversed, -shift, shift), 0)
        size_down = np.maximum(np.where(down.is_reversed, shift, -shift), 0)
        lead_by_sign = shift * (up.tried.step - down.tried.step)
        lead_by_size = (size_up**2 - size_down**2) * (strikers / (strikers + len(crowd.rows)))
        is_owner = np.arange(len(shift)) % parts == np.arange(strikers)[:, None] % parts

        def rows(length: float) -> np.ndarray:
            is_up = lead_by_sign + np.float32(length) * lead_by_size > 0
            sizes = np.where(is_up, size_up, size_down) * np.float32(length * parts)
            sent = crowd.faint + is_owner * sizes
            sent[:, ~is_up] *= -1
            sent[:, crowd.learned.stop :] = crowd.mean[crowd.learned.stop :]
            return np.asarray(sent)

        return rows
