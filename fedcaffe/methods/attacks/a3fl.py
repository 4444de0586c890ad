"""A3FL: a trigger that is tuned to survive being unlearned."""

from __future__ import annotations

from typing import Literal

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.base import POISONING, AttackContext, Strike
from fedcaffe.methods.attacks.learned_stamps import LearnedStamp, drawn, shuffled, slopes, whole
from fedcaffe.methods.matrix import cosines, gram
from fedcaffe.methods.state import MethodState
from fedcaffe.nets.weights import Layout
from layers.data.batches import Examples
from layers.poisoning.triggers import Stamp


class A3FL(LearnedStamp):
    """Tunes a patch against the global model, and against a copy that has unlearned it.

    Before each pass but the first, G' is G trained on triggered images with their true labels.
    For each batch, t <- clip(t - step sign(d/dt (CE(G) + weight s CE(G')))), both towards the
    target. s is the mean cosine of the two models' convolution layers. t starts midway.
    Zhang, Jia, Chen, Lin and Wu, A3FL: Adversarially Adaptive Backdoor Attacks to Federated
    Learning, 2023.
    """

    defaults = {
        **POISONING,
        "attack.epochs": 2,
        "attack.rate": None,
        "attack.rate_drops": False,
        "layers.poison.per_batch": 16,
        "layers.poison.trigger": {"name": "patch", "origin": [2, 2], "size": [5, 5]},
    }

    passes: int = Field(default=200, gt=0)
    """Over one attacker's number of images, before each strike."""
    step: float = Field(default=0.002, gt=0)
    """The authors' 0.01 is on normalised images, which have five times the range."""
    weight: float = Field(default=0.01, ge=0)
    """Of the loss on the model that has unlearned the trigger."""
    unlearning_epochs: int = Field(default=5, gt=0)
    """How long that model trains."""
    unlearning_rate: float = Field(default=0.01, gt=0)
    """Its learning rate."""
    similarity: Literal["gradients", "weights"] = "gradients"
    """What s compares. The authors' code takes gradients."""

    def plan(self, context: AttackContext, state: MethodState) -> tuple[Strike, MethodState]:
        network, (images, labels) = context.network, context.own_data()
        assert context.target is not None
        chosen = context.random.permutation(len(images))[: len(images) // len(context.strikers)]
        own = Examples(images[chosen], labels[chosen])
        opacity = whole(context.trigger, images.shape[1:]).opacity
        stamp = self.trigger(state) or Stamp(opacity, np.full_like(opacity, np.mean(self.bounds)))
        for number in range(self.passes):
            models, shares = [context.weights], [1.0]
            if number and self.weight:
                unlearned, share = self._unlearned(context, stamp, own)
                models.append(unlearned)
                shares.append(share)
            for batch in shuffled(own.images, self.batch_size, context):
                found = slopes(network, models, stamp, batch, context.target)
                slope = sum(share * each for share, each in zip(shares, found))
                pattern = stamp.pattern - np.float32(self.step) * np.sign(slope)
                stamp = Stamp(opacity, pattern.clip(*self.bounds))
        return Strike(), stamp._asdict()

    def _unlearned(
        self, context: AttackContext, stamp: Stamp, own: Examples
    ) -> tuple[np.ndarray, float]:
        """G', and the weight of its loss."""
        network, weights, target = context.network, context.weights, context.target
        assert target is not None
        images = drawn(stamp, own.images)
        schedule = self.unlearning_epochs, self.unlearning_rate
        unlearned = weights + network.train(weights, images, own.labels, *schedule)
        compared = [weights, unlearned]
        if self.similarity == "gradients":
            last = slice(-self.batch_size, None)
            compared[0] = network.gradient(weights, images[last], target)
            compared[1] = network.gradient(unlearned, images[last], own.labels[last])
        return unlearned, self.weight * _mean_cosine(context.layout, np.stack(compared))


def _mean_cosine(layout: Layout, pair: np.ndarray) -> float:
    """Over the convolutions or, in a net without any, the weight matrices."""
    entries = [entry for entry in layout.entries.values() if entry.role == "parameter"]
    most = max(len(entry.shape) for entry in entries)
    spans = [entry.span for entry in entries if len(entry.shape) == most]
    return float(np.nan_to_num(np.mean([cosines(gram(pair[:, span]))[0, 1] for span in spans])))
