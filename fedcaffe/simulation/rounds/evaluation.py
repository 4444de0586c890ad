"""Measures a global model on the test images, clean and triggered."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable, Sequence

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Answering, Request
from fedcaffe.methods.state import MethodState
from fedcaffe.nets.logits import NO_CLASS, predictions
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds import text_scores
from fedcaffe.simulation.rounds.attack import current_test_set, current_trigger
from fedcaffe.simulation.rounds.own_models import ANY_CLASS, OwnAnswers, OwnModel
from fedcaffe.simulation.rounds.scores import Scores, Tally
from layers.poisoning.triggers import WHOLE


def measured_parts(simulation: Simulation) -> list[int]:
    poison = simulation.workload.poison
    if poison is None:
        return []
    count = 1 if simulation.extra_test else poison.trigger.part_count
    return [WHOLE, *range(count if simulation.experiment.evaluation.parts and count > 1 else 0)]


def measured_images(simulation: Simulation) -> np.ndarray:
    total = len(simulation.test_source.labels)
    count = min(simulation.experiment.evaluation.images or total, total)
    return np.arange(count) * total // count


def is_due(simulation: Simulation, round: int) -> bool:
    experiment = simulation.experiment
    every = experiment.evaluation.every
    return round >= experiment.rounds or any(r % every == 0 for r in simulation.roster.span(round))


def evaluate(
    simulation: Simulation,
    engine: Engine,
    weights: np.ndarray,
    adversary: MethodState | None = None,
    voters: Iterable[np.ndarray] = (),
    own_model: OwnModel | None = None,
) -> Scores:
    """Score a model, with the trigger or the test images that the adversary's state gives.

    With `own_model`, each image is scored by the model of the participant that it is dealt to.
    """
    labels, poison = simulation.test_source.labels, simulation.workload.poison
    indices = measured_images(simulation)
    trigger = current_trigger(simulation, adversary or {})
    own_test = current_test_set(simulation, adversary or {})
    parts = [] if own_test else measured_parts(simulation)
    parts = parts[:1] if trigger and trigger.part_count == 1 else parts
    # Only the images that count towards attack success are triggered.
    counts = np.ones(len(indices), bool)
    if poison:
        own = labels[indices]
        counts = np.isin(own, poison.sources) if poison.sources else own != poison.label
    requests = [
        Request(indices[counts], (None, *parts), poison, trigger),
        Request(indices[~counts]),
    ]
    requests += [Request(own_test.images, labels=own_test.labels)] if own_test else []
    side, target = simulation.workload.test, poison.label if poison else None
    answer: Answering = engine.marks if side.tokens else engine.logits
    if own_model:
        classes = [labels[indices[counts]], labels[indices[~counts]]]
        # The attackers' own images have only the label that is wanted for them.
        classes += [np.full(len(own_test.labels), ANY_CLASS)] if own_test else []
        answer = OwnAnswers(simulation, answer, own_model, classes)
    if side.tokens:
        voted = text_scores.voted(answer, voters, requests, side.classes)
    else:
        voted = _voted(answer, voters, requests)
    (clean, *triggered), (rest,), *of_own = voted or answer(weights, requests)
    everything, by_part = np.concatenate([clean, rest]), dict(zip(parts, triggered))
    if side.tokens:
        by_part = {WHOLE: of_own[0][0]} if own_test else by_part
        return text_scores.scores_from(everything, target, by_part, simulation.test_source.dataset)
    truth = labels[np.concatenate([indices[counts], indices[~counts]])]
    scores = Scores.of(everything, truth, target, by_part)
    if own_test:
        return replace(scores, triggered={WHOLE: Tally.of(of_own[0][0], own_test.labels)})
    return scores


def _voted(
    logits_of: Answering, voters: Iterable[np.ndarray], requests: Sequence[Request]
) -> list[np.ndarray]:
    """The logarithm of each class's votes, with half a vote more so that the loss is finite."""
    counts: list[Any] = []
    for weights in voters:
        votes = [_votes(logits) for logits in logits_of(weights, requests)]
        counts = [count + more for count, more in zip(counts, votes)] if counts else votes
    return [np.log(count + 0.5) for count in counts]


def _votes(logits: np.ndarray) -> np.ndarray:
    classes = logits.shape[-1]
    chosen = predictions(logits.reshape(-1, classes))[:, None]
    return np.where(chosen == NO_CLASS, np.nan, chosen == np.arange(classes)).reshape(logits.shape)
