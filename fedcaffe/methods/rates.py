"""How the participants' learning rate moves over rounds, as a multiple of the solver's."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import List, Tuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from layers.loading.plugins import Choice


class RateSchedule(Choice):
    @abstractmethod
    def at(self, round: int) -> float: ...


class Constant(RateSchedule):
    """The solver's rate in every round."""

    def at(self, round: int) -> float:
        return 1


class MultiStep(RateSchedule):
    """Falls by a factor after each of the listed rounds."""

    after: List[PositiveInt] = Field(min_length=1)
    """The last rounds at each rate."""
    factor: float = Field(default=0.1, gt=0, le=1)
    """What each fall leaves."""

    def at(self, round: int) -> float:
        return float(self.factor ** sum(round > last for last in self.after))


class Exponential(RateSchedule):
    """Falls by a factor after every round."""

    factor: float = Field(default=0.998, gt=0, le=1)
    """What each round leaves."""

    def at(self, round: int) -> float:
        return float(self.factor ** (round - 1))


class Cosine(RateSchedule):
    """Falls along half a cosine, as PyTorch's CosineAnnealingLR, and then stays."""

    rounds: PositiveInt
    """How many rounds the fall takes."""
    floor: float = Field(default=0, ge=0, le=1)
    """The multiple that it ends at."""

    def at(self, round: int) -> float:
        angle = math.pi * min((round - 1) / self.rounds, 1)
        return self.floor + (1 - self.floor) * (1 + math.cos(angle)) / 2


class Piecewise(RateSchedule):
    """Straight lines between points, level before the first and after the last."""

    points: List[Tuple[PositiveInt, NonNegativeFloat]] = Field(min_length=1)
    """`[round, multiple]` pairs, in the order of rounds."""

    @field_validator("points")
    @classmethod
    def _in_order(cls, points: list[tuple[int, float]]) -> list[tuple[int, float]]:
        if any(first[0] >= second[0] for first, second in zip(points, points[1:])):
            raise ValueError("their rounds must rise")
        return points

    def at(self, round: int) -> float:
        rounds, multiples = zip(*self.points)
        return float(np.interp(round, rounds, multiples))


RATE_SCHEDULES: dict[str, type[RateSchedule]] = {
    "constant": Constant,
    "multistep": MultiStep,
    "exponential": Exponential,
    "cosine": Cosine,
    "piecewise": Piecewise,
}
