"""Federated averaging with differential privacy for each participant."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Literal, Mapping, Optional

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, RunFacts
from fedcaffe.methods.matrix import clip_factors, combine


class DPFedAvg(Defence):
    """Clips each update and adds noise to their sum, for a guarantee of privacy.

    Each participant joins a round by itself, with probability cohort / participants.
    step = (sum(u_i min(1, S / |u_i|)) + N(0, (z S)^2 I)) / cohort. `metrics.csv` gains `epsilon`.
    McMahan, Ramage, Talwar and Zhang, Learning Differentially Private Recurrent Language Models,
    2018.
    """

    must_be_last: ClassVar[bool] = True
    steps_without_updates: ClassVar[bool] = True
    statistics: Literal[True] = True
    """BatchNorm statistics tell of the data too, so they are always clipped, and get noise."""
    bound: PositiveFloat = 0.5
    """The greatest norm, S. It does not follow the updates, as that would tell of them."""
    noise_multiplier: PositiveFloat = 1
    """The noise's standard deviation as a multiple of S, z."""
    delta: float = Field(default=1e-5, gt=0, lt=1)
    """The delta at which epsilon is given. Keep it well under 1 / participants."""
    divisor: Optional[PositiveInt] = None
    """What the sum is divided by. By default the expected cohort."""

    def defaults_for_run(self, facts: RunFacts) -> Mapping[str, Any]:
        return {"divisor": facts.cohort}

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        divisor = self.divisor or max(len(updates), 1)
        context = replace(context, compared=self.compared_columns(context.layout))
        weights = clip_factors(context.measured(updates).norms, self.bound) / divisor
        sigma = self.noise_multiplier * self.bound / divisor
        noise = context.random.normal(0, sigma, context.layout.size)
        return combine(weights, updates) + noise.astype(np.float32), weights, state
