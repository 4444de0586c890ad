"""FLDetector: an honest participant's next update follows from its last."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState
from fedcaffe.methods.defences.coordinates import column_medians
from fedcaffe.methods.defences.kmeans import kmeans
from fedcaffe.methods.matrix import norms, on_host, ratio

_SAMPLES = 10


class FLDetector(Defence):
    """Leaves out participants whose updates keep missing what their last one predicts.

    d_i = |u_i - (its last update + H v)|, over the cohort's mean d. v is the change of G since that
    update, and H is L-BFGS's estimate from the last changes of G and of the aggregate. The score is
    the mean of a participant's last `window` d, once it has as many. If the gap statistic finds
    several clusters of scores, 2-means flags the higher group. The step is the median of the rest.
    Zhang, Cao, Jia and Gong, FLDetector: Defending Federated Learning Against Model Poisoning
    Attacks via Detecting Malicious Clients, 2022.
    """

    follows_participants: ClassVar[bool] = True
    needs_fixed_cohort: ClassVar[bool] = True

    window: int = Field(default=10, gt=0)
    """The rounds that H and a score each look back on. Scores begin after twice as many."""
    dimensions: int = Field(default=2**14, gt=0)
    """The most parameters, evenly spaced, that it keeps of each participant."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        model = context.weights[context.compared]
        columns = slice(None, len(model), -(-len(model) // self.dimensions))
        model, sent = model[columns], on_host(updates[:, columns])
        state = {
            **dict.fromkeys(("models", "steps"), np.zeros((0, len(model)), np.float32)),
            **state,
        }
        scores = np.full(len(updates), np.nan)
        is_known = np.array([f"last_update@{id}" in state for id in context.ids])
        if len(state["models"]) > self.window and is_known.any():
            scores[is_known] = self._scores(state, context.ids[is_known], model, sent[is_known])
        kept, weights = ~_flagged(scores, context.random), np.zeros(len(updates))
        step, weights[kept] = column_medians(updates[kept], context)
        for id, update in zip(context.ids, sent):
            state[f"last_update@{id}"], state[f"last_model@{id}"] = update.copy(), model.copy()
        for key, latest in (("models", model), ("steps", step[columns])):
            state[key] = np.vstack([state[key][-self.window :], latest])
        return step, weights, {**state, "score": scores}

    def _scores(
        self, state: MethodState, ids: np.ndarray, model: np.ndarray, sent: np.ndarray
    ) -> np.ndarray:
        """The participants' scores. Their latest misses go into the state."""
        moves, changes = (np.diff(state[key].astype(float), axis=0) for key in ("models", "steps"))
        last_models = np.array([state[f"last_model@{id}"] for id in ids])
        last_updates = np.array([state[f"last_update@{id}"] for id in ids])
        misses = norms(last_updates + hessian_products(moves, changes, model - last_models) - sent)
        unknown = np.full(self.window, np.nan)
        earlier = np.array([state.get(f"misses@{id}", unknown)[1:] for id in ids])
        recent = np.column_stack([earlier, ratio(misses, misses.mean())]).astype(np.float32)
        state.update({f"misses@{id}": row for id, row in zip(ids, recent)})
        return np.asarray(recent.mean(axis=1))


def hessian_products(moves: np.ndarray, changes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """L-BFGS in the compact form of Byrd, Nocedal and Schnabel (1994). All are rows."""
    products = moves @ changes.T
    scale = ratio(products[-1, -1], moves[-1] @ moves[-1])
    lower = np.tril(products, -1)
    middle = np.block([[scale * moves @ moves.T, lower], [lower.T, -np.diag(np.diag(products))]])
    basis = np.vstack([scale * moves, changes])
    solved = np.linalg.lstsq(middle, basis @ vectors.T, rcond=None)[0]
    return np.asarray(scale * vectors - solved.T @ basis)


def _flagged(scores: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    flagged, is_scored = np.zeros(len(scores), bool), ~np.isnan(scores)
    points = scores[is_scored, None]
    if len(points) > 3 and _has_clusters(points, random):
        labels, _ = kmeans(points, 2)
        flagged[is_scored] = labels == labels[points.argmax()]
    return flagged


def _has_clusters(points: np.ndarray, random: np.random.RandomState) -> bool:
    """Whether the gap statistic, in the authors' form, prefers two clusters to one."""
    distinct = len(np.unique(points.round(6)))
    if distinct <= 2:
        return distinct == 2
    points, gaps = (points - points.min()) / np.ptp(points), []
    for count in (1, 2):
        uniform = random.random_sample((_SAMPLES, *points.shape))
        expected = np.array([kmeans(sample, count)[1] for sample in uniform])
        gaps.append(np.log(expected.mean() / kmeans(points, count)[1]))
    return bool(gaps[0] < gaps[1] - np.log(expected).std() * math.sqrt(1 + 1 / _SAMPLES))
