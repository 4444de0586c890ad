"""Measures a global model on the test images, clean and triggered."""

from __future__ import annotations

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Request
from fedcaffe.simulation.scores import Scores
from fedcaffe.simulation.study import Study
from layers.triggers import WHOLE


def measured_parts(study: Study) -> list[int]:
    poison = study.model.poison
    if poison is None:
        return []
    count = poison.trigger.part_count
    return [WHOLE, *range(count if study.experiment.evaluation.parts and count > 1 else 0)]


def measured_images(study: Study) -> np.ndarray:
    total = len(study.test_source.labels)
    count = min(study.experiment.evaluation.images or total, total)
    return np.arange(count) * total // count


def is_due(study: Study, round: int) -> bool:
    experiment = study.experiment
    every = experiment.evaluation.every
    return round >= experiment.rounds or any(r % every == 0 for r in study.plan.span(round))


def evaluate(study: Study, engine: Engine, weights: np.ndarray) -> Scores:
    labels, poison = study.test_source.labels, study.model.poison
    indices = measured_images(study)
    target = poison.target if poison else None
    # Images of the target class never count towards attack success, so they are not triggered.
    others, of_target = indices[labels[indices] != target], indices[labels[indices] == target]
    parts = measured_parts(study)
    requests = [Request(others, (None, *parts), poison), Request(of_target)]
    (clean, *triggered), (clean_target,) = engine.logits(weights, requests)
    logits, truth = (
        np.concatenate([clean, clean_target]),
        labels[np.concatenate([others, of_target])],
    )
    return Scores.of(logits, truth, target, dict(zip(parts, triggered)))
