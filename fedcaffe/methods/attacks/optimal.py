"""ALIE and IPM, with the factor that does most to a copy of the defence."""

from __future__ import annotations

from abc import abstractmethod
from typing import Callable, ClassVar

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.base import AttackContext, Searching
from fedcaffe.methods.attacks.untargeted import observed
from fedcaffe.methods.state import MethodState


class _Optimal(Searching):
    poisons: ClassVar[bool] = False
    tries: int = Field(default=20, gt=0)
    """How many factors are tried in a round, 0 among them."""
    first_step: float = Field(default=10, gt=0)
    """The first distance between two factors."""
    shrinking: float = Field(default=0.8, gt=0.5, lt=1)
    """What each try leaves of the step, once a factor has done no better."""

    @abstractmethod
    def _line(self, honest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameters that are sent at a factor of 0, and what each unit of it adds."""

    def search(
        self, own: np.ndarray, honest: np.ndarray, context: AttackContext, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        learned = slice(context.layout.parameters)
        seen = observed(own, honest)[:, learned]
        (start, slope), mean = self._line(seen), seen.mean(axis=0)

        def rows(factor: float) -> np.ndarray:
            sent = own.copy()
            sent[:, learned] = start + np.float32(factor) * slope
            return sent

        def distance(factor: float) -> float:
            step = context.try_defence(rows(factor)).step
            return float(np.linalg.norm(step[learned] - mean))

        return rows(self._best_factor(distance)), state

    def _best_factor(self, distance: Callable[[float], float]) -> float:
        best, furthest = 0.0, distance(0)
        step, is_growing = self.first_step, True
        for _ in range(self.tries - 1):
            found = distance(best + step)
            if found > furthest:
                best, furthest = best + step, found
            else:
                is_growing = False
            step *= 2 if is_growing else self.shrinking
        return best


class OptimalALIE(_Optimal):
    """ALIE, with the shift that puts the server's step furthest from the honest mean.

    sent = mean + z std, with the sample deviation. From z = 0, a step is taken wherever it does
    better. It doubles until one fails, and then shrinks at every try.
    Gonzalez, Guerraoui, Pinot, Rizk, Stephan and Taiani, ByzFL, 2025.
    """

    def _line(self, honest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return honest.mean(axis=0), honest.std(axis=0, ddof=min(len(honest) - 1, 1))


class OptimalIPM(_Optimal):
    """IPM, with the multiple that puts the server's step furthest from the honest mean.

    sent = -epsilon mean(honest updates), where epsilon is searched as `optimal_alie` searches z.
    Gonzalez, Guerraoui, Pinot, Rizk, Stephan and Taiani, ByzFL, 2025.
    """

    def _line(self, honest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros_like(honest[0]), -honest.mean(axis=0)
