"""The layer-wise poisoning attack: only the tensors that carry the backdoor are poisoned."""

from __future__ import annotations

from functools import partial
from typing import Callable, ClassVar, Sequence

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks.base import AttackContext, Searching, Threat
from fedcaffe.methods.attacks.untargeted import observed
from fedcaffe.methods.matrix import finite_rows
from fedcaffe.methods.network import Network
from fedcaffe.methods.state import MethodState
from fedcaffe.nets.logits import predictions
from layers.data.batches import Examples
from layers.poisoning.triggers import WHOLE

_EPOCHS_A_CHECK, _MOST_CHECKS = 2, 8
_VALIDATED_SHARE = 0.25


class CriticalLayers(Searching):
    """Sends an imitated honest mean, with the poisoned update in the tensors that matter most.

    A clean model is trained on three quarters of the strikers' images, and from it a poisoned one.
    Tensors are ranked by the success that is lost when each is clean again. The critical ones are
    the fewest that bring the clean model to tau of the poisoned one's success. While a copy of the
    defence rejects the update, the least critical is dropped. In the rest, sent = scale (L - G) +
    max(0, 1 - scale) mean.
    Zhuang, Yu, Wang, Hua, Li and Yuan, Backdoor Federated Learning by Poisoning Backdoor-Critical
    Layers, 2024.
    """

    threat: ClassVar[Threat] = "rule"
    tau: float = Field(default=0.95, gt=0, le=1)
    """The share of the backdoor's success that the critical tensors must carry."""
    scale: float = Field(default=1, gt=0)
    """The paper's lambda. The authors take 1 on CIFAR-10, and 0.5 on Fashion-MNIST."""
    accuracy: float = Field(default=0.9, ge=0, le=1)
    """Each of the two models trains until it has this accuracy on its images, or for 16 epochs."""

    def search(
        self, own: np.ndarray, honest: np.ndarray, context: AttackContext, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        others = context.clean_updates(len(own) + len(honest))[len(own) :]
        trained, others = own[finite_rows(own)], others[finite_rows(others)]
        if not len(trained):
            return own, state
        mean = observed(trained, others).mean(axis=0)
        spans, copy = self._critical_spans(context), context.try_defence.among(others)

        def rows(spans: Sequence[slice], scale: float) -> np.ndarray:
            return np.tile(crafted(mean, trained[0], spans, scale), (len(own), 1))

        while len(spans) > 1 and not (copy(rows(spans, 1)).weights[: len(own)] > 0).any():
            spans = spans[:-1]
        return rows(spans, self.scale), state

    def _critical_spans(self, context: AttackContext) -> list[slice]:
        network, (images, labels) = context.network, context.own_data()
        order = context.random.permutation(len(labels))
        held_out = max(int(_VALIDATED_SHARE * len(order)), 1)
        rows = order[held_out:] if len(order) > 1 else order
        training = Examples(images[rows], labels[rows])
        clean = self._fitted(context.weights, training, context)
        backdoor = _backdoored(training.images, context)
        both = Examples(*map(np.concatenate, zip(training, backdoor)))
        poisoned = self._fitted(clean, both, context)
        rows = order[:held_out]
        counted = rows[labels[rows] != context.target]
        test = _backdoored(images[counted if len(counted) else rows], context)
        entries = context.layout.entries.values()
        spans = [entry.span for entry in entries if entry.role == "parameter"]
        return critical(spans, clean, poisoned, partial(_accuracy, network, test), self.tau)

    def _fitted(self, model: np.ndarray, training: Examples, context: AttackContext) -> np.ndarray:
        """The model, trained until it gives enough of these images their labels."""
        network = context.network
        for _ in range(_MOST_CHECKS):
            model = model + network.train(model, training.images, training.labels, _EPOCHS_A_CHECK)
            if _accuracy(network, training, model) >= self.accuracy:
                break
        return model


def _accuracy(network: Network, examples: Examples, weights: np.ndarray) -> float:
    return float(np.mean(predictions(network.logits(weights, examples.images)) == examples.labels))


def _backdoored(images: np.ndarray, context: AttackContext) -> Examples:
    """These images with the trigger and the target, or else the attackers' own extra images."""
    trigger = context.own_trigger or context.trigger
    assert trigger is not None
    if context.extra is not None:
        return context.extra
    return Examples(trigger.draw(images, WHOLE), np.full(len(images), context.target))


def critical(
    spans: Sequence[slice],
    clean: np.ndarray,
    poisoned: np.ndarray,
    success: Callable[[np.ndarray], float],
    tau: float,
) -> list[slice]:
    """The tensors that carry the backdoor, the most critical first."""
    wanted = tau * success(poisoned)
    ranked = sorted(spans, key=lambda span: success(_with(poisoned, clean, [span])))
    for count in range(1, len(ranked)):
        if success(_with(clean, poisoned, ranked[:count])) >= wanted:
            return ranked[:count]
    return ranked


def crafted(
    mean: np.ndarray, poisoned: np.ndarray, spans: Sequence[slice], scale: float
) -> np.ndarray:
    return _with(mean, scale * poisoned + max(0, 1 - scale) * mean, spans)


def _with(vector: np.ndarray, other: np.ndarray, spans: Sequence[slice]) -> np.ndarray:
    """A copy of the vector that has the other's values in these spans."""
    mixed = vector.copy()
    for span in spans:
        mixed[span] = other[span]
    return mixed
