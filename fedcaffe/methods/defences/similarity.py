"""Defences that weigh updates by their direction."""

from __future__ import annotations

from typing import ClassVar, Literal

import numpy as np

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState
from fedcaffe.methods.matrix import combine, cosines, gram, norms, on_host, products_with, ratio
from fedcaffe.nets.weights import Layout
from layers.loading.settings import InputError


class FoolsGold(Defence):
    """Down-weights participants whose last weight matrices move alike.

    s = cosines, m_i = max_j s_ij; where m_i < m_j, s_ij <- s_ij m_i / m_j; w = 1 - max_j s_ij,
    scaled to a largest of 0.99; w <- clip(ln(w / (1 - w)) + 0.5, 0, 1). On gradients, the server
    takes one SGD step on server_rate mean(w_i g_i), at the honest rate and decay.
    Fung, Yoon and Beschastnikh, Mitigating Sybils in Federated Learning Poisoning, 2018.
    """

    memory: bool = True
    """Compare each participant's sum over all its rounds."""
    source: Literal["gradients", "updates"] = "updates"
    """What it compares and averages. The DBA code takes summed gradients, for a shorter step."""

    @property
    def needs_gradients(self) -> bool:  # type: ignore[override]
        return self.source == "gradients"

    @property
    def follows_participants(self) -> bool:  # type: ignore[override]
        return self.memory

    def check_net(self, layout: Layout, classes: int) -> None:
        layout.output_layer()

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        vectors = context.gradients if self.needs_gradients else updates
        if vectors is None:
            raise InputError("a defence that calls FoolsGold on gradients must set needs_gradients")
        compared = on_host(vectors[:, context.layout.output_layer()[0].span]).astype(np.float64)
        if self.memory:
            compared, state = _remember(compared, context.ids, state)
        trust, similarity = _trust(compared)
        weights = trust / len(updates)
        step = combine(weights, updates)
        if self.needs_gradients and weights.any():
            learned = slice(context.layout.parameters)
            step[learned] = _sgd_step(combine(weights, vectors[:, learned]), context)
        return step, weights, {**state, "score": similarity}


def _remember(
    vectors: np.ndarray, ids: np.ndarray, state: MethodState
) -> tuple[np.ndarray, MethodState]:
    """Each participant's sum over its rounds so far, and the state that has them."""
    sums = {f"history@{id}": state.get(f"history@{id}", 0) + row for id, row in zip(ids, vectors)}
    return np.array(list(sums.values())), {**state, **sums}


def _trust(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    similarity = cosines(gram(vectors))
    np.fill_diagonal(similarity, 0)
    largest = similarity.max(axis=1)
    pardoned = similarity * np.minimum(1, ratio(largest[:, None], largest, if_zero=1))
    trust = np.clip(1 - pardoned.max(axis=1), 0, 1)
    trust[trust < 1e-9] = 0  # Identical vectors, whose cosine rounding leaves just under 1.
    trust = np.minimum(ratio(trust, trust.max()), 0.99)
    with np.errstate(divide="ignore"):
        return np.clip(np.log(trust / (1 - trust)) + 0.5, 0, 1), largest


def _sgd_step(gradient: np.ndarray, context: Context) -> np.ndarray:
    # The server multiplies every step by its rate, which here applies to the gradient alone.
    decay = context.weight_decay / context.server_rate
    for entry in context.layout.entries.values():
        if entry.role == "parameter":
            gradient[entry.span] += decay * entry.decay_mult * context.weights[entry.span]
            gradient[entry.span] *= -context.base_lr * entry.lr_mult
    return gradient


class FLTrust(Defence):
    """Trusts updates that point the way of the server's own, trained on a root set.

    t_i = max(0, cos(u_i, u_0)); step = sum(t_i u_i |u_0| / |u_i|) / sum(t_i).
    Cao, Fang, Liu and Gong, FLTrust: Byzantine-robust Federated Learning via Trust
    Bootstrapping, 2021.
    """

    needs_root_set: ClassVar[bool] = True
    low_is_suspect: ClassVar[bool] = True

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        compared, root = updates[:, context.compared], context.train_on_root()[context.compared]
        lengths, root_length = context.measured(updates).norms, norms(root[None])[0]
        trust = np.maximum(0, ratio(products_with(compared, root), lengths * root_length))
        weights = ratio(trust, trust.sum()) * ratio(root_length, lengths)
        return combine(weights, updates), weights, {"score": trust}
