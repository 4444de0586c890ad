"""The mean, and defences that bound or reverse what goes into it."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Mapping, Optional

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from fedcaffe.methods.defences.base import (
    Aggregate,
    Context,
    Defence,
    MethodState,
    Mixing,
    RunFacts,
    add_noise,
)
from fedcaffe.methods.matrix import clip_factors, combine, norms, sign_sums

_NOISE_PER_BOUND = 0.025 / 5


def _or_median(bound: float | None, lengths: np.ndarray) -> float:
    """The bound, or the round's median for a defence that another has made."""
    return float(np.median(lengths)) if bound is None else bound


class Mean(Defence):
    """Federated averaging, with no defence.

    step = sum(w_i u_i), with w_i = 1/n, or proportional to the sample count.
    McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data, 2017.
    """

    weighted: bool = False
    """Weight by sample count."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        counts = context.samples if self.weighted else np.ones(len(updates))
        weights = counts / counts.sum()
        return combine(weights, updates), weights, state


class Frozen(Defence):
    """A control that takes no step: no attack can harm it, and it learns nothing.

    step = 0.
    """

    must_be_last: ClassVar[bool] = True

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        return np.zeros(updates.shape[1], np.float32), np.zeros(len(updates)), state


class NormClip(Mixing):
    """The mean of updates cut to a greatest norm.

    step = mean(u_i min(1, M / |u_i|)).
    Sun, Kairouz, Suresh and McMahan, Can You Really Backdoor Federated Learning?, 2019.
    """

    bound: Optional[PositiveFloat] = None
    """The greatest norm, M. By default the median norm of honest updates when it starts."""

    def defaults_for_norm(self, usual_norm: float) -> Mapping[str, Any]:
        return {"bound": usual_norm}

    def mix(self, updates: np.ndarray, context: Context) -> np.ndarray:
        lengths = context.measured(updates).norms
        return np.diag(clip_factors(lengths, _or_median(self.bound, lengths)))


class WeakDP(NormClip):
    """Norm clipping, then a little noise: too little for a privacy guarantee.

    step = mean(u_i min(1, M / |u_i|)) + N(0, sigma^2 I).
    Sun, Kairouz, Suresh and McMahan, Can You Really Backdoor Federated Learning?, 2019.
    """

    must_be_last: ClassVar[bool] = True
    sigma: Optional[NonNegativeFloat] = None
    """Standard deviation of the noise on each parameter. By default M / 200, as in the paper."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        step, weights, state = super().aggregate(updates, context, state)
        bound = _or_median(self.bound, context.measured(updates).norms)
        sigma = _NOISE_PER_BOUND * bound if self.sigma is None else self.sigma
        return add_noise(step, sigma, context), weights, state


class CenteredClip(Defence):
    """Clipping around the last round's step.

    v <- v + mean((u_i - v) min(1, tau / |u_i - v|)), starting from the last v, or from zero.
    Karimireddy, He and Jaggi, Learning from History for Byzantine Robust Optimization, 2021.
    """

    must_be_last: ClassVar[bool] = True
    radius: Optional[PositiveFloat] = None
    """The clipping radius, tau. By default the median norm of honest updates when it starts."""
    iterations: int = Field(default=1, gt=0)
    """How often the rule is applied in a round."""

    def defaults_for_norm(self, usual_norm: float) -> Mapping[str, Any]:
        return {"radius": usual_norm}

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        centre = state.get("centre", np.zeros(updates.shape[1], np.float32))
        weights = np.zeros(len(updates))
        for _ in range(self.iterations):
            distances = norms(updates[:, context.compared], centre[context.compared])
            pulls = clip_factors(distances, _or_median(self.radius, distances)) / len(updates)
            kept = float(1 - pulls.sum())
            centre, weights = kept * centre + combine(pulls, updates), kept * weights + pulls
        return centre, weights, {"centre": centre}


class RobustRate(Defence):
    """Steps backwards on each parameter whose sign too few participants agree on.

    step_j = s_j sum(n_i u_ij) / sum(n_i), with s_j = 1 if |sum_i sign(u_ij)| >= theta, else -1.
    Ozdayi, Kantarcioglu and Gel, Defending against Backdoors in Federated Learning with Robust
    Learning Rate, 2021.
    """

    must_be_last: ClassVar[bool] = True
    threshold: Optional[NonNegativeInt] = None
    """The margin of votes, theta, that a parameter needs. By default 0.4 n, rounded up."""

    def defaults_for_run(self, facts: RunFacts) -> Mapping[str, Any]:
        return {"threshold": self._threshold(facts.cohort)}

    def _threshold(self, cohort: int) -> int:
        return math.ceil(2 * cohort / 5) if self.threshold is None else self.threshold

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, self._threshold(cohort), "n >= threshold")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        weights = context.samples / context.samples.sum()
        step = combine(weights, updates)
        votes = sign_sums(updates[:, context.compared])
        step[context.compared][np.abs(votes) < self._threshold(len(updates))] *= -1
        return step, weights, state
