"""Measures a global model on the test images, clean and triggered."""

from __future__ import annotations

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Request
from fedcaffe.simulation.scores import Scores
from fedcaffe.simulation.setup import Simulation
from layers.triggers import WHOLE


def measured_parts(simulation: Simulation) -> list[int]:
    poison = simulation.workload.poison
    if poison is None:
        return []
    count = poison.trigger.part_count
    return [WHOLE, *range(count if simulation.experiment.evaluation.parts and count > 1 else 0)]


def measured_images(simulation: Simulation) -> np.ndarray:
    total = len(simulation.test_source.labels)
    count = min(simulation.experiment.evaluation.images or total, total)
    return np.arange(count) * total // count


def is_due(simulation: Simulation, round: int) -> bool:
    experiment = simulation.experiment
    every = experiment.evaluation.every
    return round >= experiment.rounds or any(r % every == 0 for r in simulation.roster.span(round))


def evaluate(simulation: Simulation, engine: Engine, weights: np.ndarray) -> Scores:
    labels, poison = simulation.test_source.labels, simulation.workload.poison
    indices = measured_images(simulation)
    target = poison.target if poison else None
    # Images of the target class never count towards attack success, so they are not triggered.
    others, of_target = indices[labels[indices] != target], indices[labels[indices] == target]
    parts = measured_parts(simulation)
    requests = [Request(others, (None, *parts), poison), Request(of_target)]
    (clean, *triggered), (clean_target,) = engine.logits(weights, requests)
    logits, truth = (
        np.concatenate([clean, clean_target]),
        labels[np.concatenate([others, of_target])],
    )
    return Scores.of(logits, truth, target, dict(zip(parts, triggered)))
