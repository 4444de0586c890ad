"""Accuracy, loss and attack success on tokens, from the marks that workers give each label."""

from __future__ import annotations

from typing import Iterable, Sequence

import numpy as np
from scipy.stats import mode

from fedcaffe.engines.tasks import Answering, Marks, Request
from fedcaffe.nets.logits import NO_CLASS
from fedcaffe.simulation.rounds.scores import Scores, Tally, warning_of
from layers.data.datasets.arrays import Dataset
from layers.text.rows import PAD


def marks_in(marked: np.ndarray) -> Marks:
    """Those of the positions that have a label, from an array whose last axis is a `Marks`."""
    label, loss, predicted = marked[marked[..., 0] != PAD].T
    return Marks(label.astype(int), loss.astype(np.float64), predicted.astype(int))


def tally_of(marks: Marks, counted: np.ndarray | slice = slice(None)) -> Tally:
    labels, losses, predicted = (values[counted] for values in marks)
    if not len(labels):
        return Tally(float("nan"), 0, 0)
    return Tally(float(losses.mean()), int((predicted == labels).sum()), len(labels))


def scores_from(
    clean: np.ndarray, target: int | None, triggered: dict[int, np.ndarray], dataset: Dataset
) -> Scores:
    marks = marks_in(clean)
    inputs = "positions" if clean.shape[1] > 1 else "texts"
    return Scores(
        tally_of(marks),
        None if target is None else tally_of(marks, marks.label == target),
        {part: tally_of(marks_in(marked)) for part, marked in triggered.items()},
        warning_of(marks.predicted, marks.label, lambda id: f"'{dataset.name_of(id)}'", inputs),
    )


def voted(
    marking: Answering, voters: Iterable[np.ndarray], requests: Sequence[Request], classes: int
) -> list[np.ndarray]:
    """Marks for the voters' commonest prediction. Each class has half a vote more, for the loss."""
    results = []
    for ballots in zip(*(marking(weights, requests) for weights in voters)):
        labels, votes = ballots[0][..., 0], np.stack([each[..., 2] for each in ballots])
        shares = ((votes == labels).sum(axis=0) + 0.5) / (len(votes) + 0.5 * classes)
        winners = mode(votes, axis=0, keepdims=False).mode if labels.size else labels
        winners = np.where((votes == NO_CLASS).any(axis=0), NO_CLASS, winners)
        results.append(np.stack([labels, -np.log(shares), winners], axis=-1))
    return results
