"""CRFL, which acts on the model that is sent out, and not on the updates."""

from __future__ import annotations

import math
from typing import Iterable, Optional

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.methods.defences.base import Context, add_noise
from fedcaffe.methods.matrix import clip_factors, norms
from fedcaffe.methods.state import MethodState

# The authors add noise of 0.01 to 7,850 parameters, which they hold to a norm of 15.
_NOISE_SHARE = 0.01 * math.sqrt(7850) / 15


class CRFL(Mean):
    """Clips the global model itself, and sends it out with noise.

    G <- G min(1, r / |G|), which is scored; participants get G + N(0, sigma^2 I). With `start`,
    r = min(bound, start + growth round). With `votes`, that many noisy copies vote on each test
    image. It gives no certificate.
    Xie, Chen, Chen and Li, CRFL: Certifiably Robust Federated Learning against Backdoor
    Attacks, 2021.
    """

    bound: Optional[PositiveFloat] = None
    """The greatest norm of the parameters, r. By default, our choice: G's when it starts."""
    start: Optional[float] = Field(default=None, gt=0)
    """r in round 0, if it is to grow. The authors' is 2, for logistic regression on MNIST."""
    growth: float = Field(default=0.1, ge=0)
    """What r gains in a round, after `start`."""
    sigma: Optional[NonNegativeFloat] = None
    """Of the noise. By default its norm is 6% of `bound`, as on the authors' MNIST model."""
    votes: Optional[PositiveInt] = None
    """How many copies of G + N(0, sigma^2 I) vote. The authors take 1,000."""

    def broadcast(self, context: Context, state: MethodState) -> tuple[np.ndarray, MethodState]:
        if self.bound is None and not state:
            state = {"bound": _norm(context)[0]}
        clipped = self._clipped(context, state, context.round - 1)
        return add_noise(clipped, self._sigma(context, state), context), state

    def finalize(self, context: Context, state: MethodState) -> np.ndarray:
        return self._clipped(context, state, context.round)

    def voters(self, context: Context, state: MethodState) -> Iterable[np.ndarray]:
        for _ in range(self.votes or 0):
            yield add_noise(context.weights.copy(), self._sigma(context, state), context)

    def _bound(self, state: MethodState) -> float:
        return self.bound or float(state["bound"])

    def _sigma(self, context: Context, state: MethodState) -> float:
        if self.sigma is not None:
            return self.sigma
        return _NOISE_SHARE * self._bound(state) / math.sqrt(context.layout.parameters)

    def _clipped(self, context: Context, state: MethodState, round: int) -> np.ndarray:
        grown = np.inf if self.start is None else self.start + self.growth * round
        factor = clip_factors(_norm(context), min(self._bound(state), grown))[0]
        weights = context.weights.copy()
        weights[context.compared] *= np.float32(factor)
        return weights


def _norm(context: Context) -> np.ndarray:
    return norms(context.weights[None, context.compared])
