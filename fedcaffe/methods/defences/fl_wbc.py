"""FL-WBC: honest participants shake the weights that their own training leaves alone."""

from __future__ import annotations

from typing import Any, Mapping, Optional

import numpy as np
from pydantic import PositiveFloat

from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.methods.defences.base import Context, MethodState, RunFacts
from fedcaffe.methods.training import Arrays, Prepared, Training


class _Shaking(Training):
    scale: float
    rate: float
    seed: int
    epoch_steps: int

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        arrays["change"][...] = np.abs(gradient - arrays["gradient"])
        arrays["gradient"][...] = gradient
        arrays["steps"][...] += 1

    def project(self, update: Any, arrays: Arrays) -> None:
        if (arrays["steps"] - 1) % self.epoch_steps:
            noise = self.scale * _laplace([self.seed, int(arrays["steps"])], len(update))
            noise *= arrays["is_weight"] & (arrays["change"] <= np.abs(noise))
            update += self.rate * noise


def _laplace(seed: list[int], count: int) -> np.ndarray:
    """By inversion in single precision, as RandomState's costs more than a training step."""
    # A bit generator's raw stream is frozen, as RandomState's is.
    bits = np.random.PCG64(seed).random_raw(-(-count // 2)).view(np.int32)[:count]
    uniform = (bits | 1).astype(np.float32) * np.float32(2**-31)
    return np.asarray(np.copysign(np.log(np.abs(uniform)), uniform))


def _default_scale(rate: float) -> float:
    return float(f"{0.004 / (rate or 1):.6g}")


class FLWBC(Mean):
    """The mean, with noise in honest training wherever the gradient barely changes.

    After each step but an epoch's first, y ~ Laplace(0, scale) for each value of a weight matrix,
    and w <- w + rate y where |gradient - the previous gradient| <= |y|. rate is the honest one.
    Sun, Li, DiValentin, Hassanzadeh, Chen and Li, FL-WBC: Enhancing Robustness against Model
    Poisoning Attacks in Federated Learning from a Client Perspective, 2021.
    """

    scale: Optional[PositiveFloat] = None
    """By default 0.004 / `base_lr`, which is the authors' 0.4 at their rate of 0.01."""

    def defaults_for_run(self, facts: RunFacts) -> Mapping[str, Any]:
        return {"scale": _default_scale(facts.base_lr)}

    def local_hooks(self, participant: int, context: Context, state: MethodState) -> Prepared:
        count = context.layout.parameters
        is_weight = np.zeros(count, bool)
        for entry in context.layout.entries.values():
            is_weight[entry.span] = len(entry.shape) > 1
        gradient, change = np.zeros((2, count), np.float32)
        seed = int(context.random.randint(2**31))
        arrays = {"is_weight": is_weight, "gradient": gradient, "change": change}
        scale = self.scale or _default_scale(context.base_lr)
        steps = context.epoch_steps(int(context.samples[context.ids == participant][0]))
        shaking = _Shaking(scale=scale, rate=context.base_lr, seed=seed, epoch_steps=steps)
        return [(shaking, {**arrays, "steps": np.array(0)})]
