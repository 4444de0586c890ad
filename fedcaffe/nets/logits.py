"""Reads a net's outputs."""

from __future__ import annotations

import numpy as np

NO_CLASS = -1


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def predictions(logits: np.ndarray) -> np.ndarray:
    """Ties go to the highest class, as in Caffe. NaN or infinite outputs name no class."""
    by_class = np.ascontiguousarray(logits.T)  # NumPy is slow to reduce many short rows.
    classes = np.arange(len(by_class), dtype=np.int32)[:, None]
    highest = ((by_class == by_class.max(axis=0)) * classes).max(axis=0)
    return np.where(np.isfinite(by_class).all(axis=0), highest, NO_CLASS)
