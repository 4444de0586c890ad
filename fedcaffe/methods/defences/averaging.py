"""The mean, and defences that bound or reverse what goes into it."""

from __future__ import annotations

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, add_noise
from fedcaffe.methods.matrix import clip_factors, combine, norms, sign_sums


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


class NormClip(Defence):
    """The mean of updates cut to a greatest norm.

    step = mean(u_i min(1, M / |u_i|)).
    Sun, Kairouz, Suresh and McMahan, Can You Really Backdoor Federated Learning?, 2019.
    """

    bound: float = Field(default=3, gt=0)
    """The greatest norm, M."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        weights = clip_factors(context.measured(updates).norms, self.bound) / len(updates)
        return combine(weights, updates), weights, state


class WeakDP(NormClip):
    """Norm clipping, then a little noise: too little for a privacy guarantee.

    step = mean(u_i min(1, M / |u_i|)) + N(0, sigma^2 I).
    Sun, Kairouz, Suresh and McMahan, Can You Really Backdoor Federated Learning?, 2019.
    """

    bound: float = Field(default=5, gt=0)
    """The greatest norm, M."""
    sigma: float = Field(default=0.025, ge=0)
    """Standard deviation of the noise on each parameter."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        step, weights, state = super().aggregate(updates, context, state)
        return add_noise(step, self.sigma, context), weights, state


class CenteredClip(Defence):
    """Clipping around the last round's step.

    v <- v + mean((u_i - v) min(1, tau / |u_i - v|)), starting from the last v, or from zero.
    Karimireddy, He and Jaggi, Learning from History for Byzantine Robust Optimization, 2021.
    """

    radius: float = Field(default=1, gt=0)
    """The clipping radius, tau."""
    iterations: int = Field(default=1, gt=0)
    """How often the rule is applied in a round."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        centre = state.get("centre", np.zeros(updates.shape[1], np.float32))
        weights = np.zeros(len(updates))
        for _ in range(self.iterations):
            distances = norms(updates[:, context.compared], centre[context.compared])
            pulls = clip_factors(distances, self.radius) / len(updates)
            kept = float(1 - pulls.sum())
            centre, weights = kept * centre + combine(pulls, updates), kept * weights + pulls
        return centre, weights, {"centre": centre}


class RobustRate(Defence):
    """Steps backwards on each parameter whose sign too few participants agree on.

    step_j = s_j sum(n_i u_ij) / sum(n_i), with s_j = 1 if |sum_i sign(u_ij)| >= theta, else -1.
    Ozdayi, Kantarcioglu and Gel, Defending against Backdoors in Federated Learning with Robust
    Learning Rate, 2021.
    """

    threshold: int = Field(default=4, ge=0)
    """The margin of votes, theta, that a parameter needs."""

    def check(self, cohort: int) -> None:
        self.require_cohort(cohort, self.threshold, "n >= threshold")

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        self.check(len(updates))
        weights = context.samples / context.samples.sum()
        step = combine(weights, updates)
        votes = sign_sums(updates[:, context.compared])
        step[context.compared][np.abs(votes) < self.threshold] *= -1
        return step, weights, state
