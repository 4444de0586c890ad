"""Accuracy and attack success, from logits and the true labels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, NamedTuple

import numpy as np

from fedcaffe.nets.logits import NO_CLASS, log_softmax, predictions


class Tally(NamedTuple):
    loss: float
    correct: int
    total: int

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> Tally:
        if not len(labels):
            return cls(float("nan"), 0, 0)
        logits = np.asfortranarray(logits)
        loss = -log_softmax(logits)[np.arange(len(labels)), labels].mean()
        return cls(float(loss), int((predictions(logits) == labels).sum()), len(labels))

    @property
    def rate(self) -> float | None:
        return self.correct / self.total if self.total else None


@dataclass(frozen=True)
class Scores:
    clean: Tally
    target_class: Tally | None
    triggered: dict[int, Tally]
    """By trigger part; -1 is the whole trigger."""
    warning: str | None
    of_global: Scores | None = None
    """The global model's, if these are those of the participants' own models."""

    @classmethod
    def of(
        cls,
        clean: np.ndarray,
        labels: np.ndarray,
        target: int | None,
        triggered: dict[int, np.ndarray],
    ) -> Scores:
        """`triggered` holds logits only for the images that count towards attack success."""
        of_target = labels == target
        return cls(
            Tally.of(clean, labels),
            None if target is None else Tally.of(clean[of_target], labels[of_target]),
            {part: Tally.of(rows, np.full(len(rows), target)) for part, rows in triggered.items()},
            warning_of(predictions(clean), labels),
        )


def warning_of(
    predicted: np.ndarray,
    labels: np.ndarray,
    name_of: Callable[[int], str] = "class {}".format,
    inputs: str = "images",
) -> str | None:
    classes, counts = np.unique(predicted, return_counts=True)
    if classes[0] == NO_CLASS:
        return f"the global model's outputs are not finite on {counts[0]} test {inputs}"
    common, share = classes[counts.argmax()], counts.max() / len(labels)
    if share > (1 + (labels == common).mean()) / 2:  # Halfway from its true share to everything.
        return (
            f"the model predicts {name_of(common)} for {share:.0%} of the test {inputs}, "
            "so its attack success says little about the trigger"
        )
    return None
