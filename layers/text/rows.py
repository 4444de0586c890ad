"""How token ids are held in an array, and what a model has to know about them.

A text with one label is a row of shape (length,). A text with a label at each position is a row of
shape (2, length): the tokens, and then their labels. The last of those labels is the row's own,
and is kept apart as an image's is, so that methods need not know of positions. OWN marks its place.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

PAD = -1
"""Fills a row after its last token, and stands where a position has no label."""
OWN = -2


class Tokens(NamedTuple):
    """What a model needs to know of a data set of tokens."""

    vocabulary: int
    """How many different tokens there are."""
    padding: int
    """The id that a model is given after a row's last token."""
    classes: int
    class_names: tuple[str, ...]
    by_position: bool
    """Whether each position has a label."""
    predicts_words: bool
    """Whether that label is the next token."""
    frame: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    """The tokens before and after a text that is classified. The vocabulary stores these."""


def are_tokens(inputs: np.ndarray) -> bool:
    return bool(inputs.dtype == np.int32)


def padded(sequences: Sequence[Sequence[int]], length: int) -> np.ndarray:
    rows = np.full((len(sequences), length), PAD, np.int32)
    for row, sequence in zip(rows, sequences):
        row[: len(sequence)] = sequence
    return rows


def ids_of(rows: np.ndarray) -> np.ndarray:
    """The tokens of these rows, without any labels."""
    return rows[:, 0] if rows.ndim == 3 else rows


def lengths_of(rows: np.ndarray) -> np.ndarray:
    return np.asarray((ids_of(rows) != PAD).sum(axis=1))


def with_labels(ids: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows that hold these labels by position, and each row's own label."""
    numbers = np.arange(len(ids))
    last = labels.shape[1] - 1 - (labels[:, ::-1] != PAD).argmax(axis=1)
    rows = np.stack([ids, labels], axis=1)
    rows[numbers, 1, last] = OWN
    return rows, labels[numbers, last].astype(np.int64)


def shaped_like(ids: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Rows of this shape. If they have labels by position, only the last token has one."""
    if len(shape) == 1:
        return ids
    marks = np.full_like(ids, PAD)
    marks[np.arange(len(ids)), lengths_of(ids) - 1] = OWN
    return np.stack([ids, marks], axis=1)


def all_labels(rows: np.ndarray, own: np.ndarray) -> np.ndarray:
    """A matrix of each row's labels, with PAD where there is none."""
    if rows.ndim == 2:
        return own[:, None]
    return np.where(rows[:, 1] == OWN, own[:, None], rows[:, 1])


def with_own_label_alone(rows: np.ndarray) -> np.ndarray:
    if rows.ndim == 2:
        return rows
    return np.stack([rows[:, 0], np.where(rows[:, 1] == OWN, OWN, PAD)], axis=1).astype(np.int32)


def random_rows(
    random: np.random.RandomState, lengths: Sequence[int], shape: Sequence[int], tokens: Tokens
) -> np.ndarray:
    """Rows of so many tokens each, drawn evenly from the vocabulary."""
    before, after = ((), ()) if tokens.by_position else tokens.frame
    room, drawn = shape[-1] - len(before) - len(after), []
    for length in lengths:
        ids = random.randint(tokens.vocabulary, size=min(length, room))
        # Some models find a text's end by its token, and want that once.
        ids[np.isin(ids, after)] = tokens.padding
        drawn.append([*before, *ids, *after])
    return shaped_like(padded(drawn, shape[-1]), shape)


def sample_rows(
    random: np.random.RandomState, count: int, shape: Sequence[int], tokens: Tokens
) -> np.ndarray:
    """Rows to try a model on. The first is full, and each later one is half as long."""
    lengths = [max(shape[-1] >> row, 2) for row in range(count)]
    return random_rows(random, lengths, shape, tokens)


def are_well_formed(rows: np.ndarray, tokens: Tokens) -> bool:
    """Whether each row has known tokens and then only padding, and one place for its own label."""
    ids, lengths = ids_of(rows), lengths_of(rows)
    is_real = np.arange(ids.shape[1]) < lengths[:, None]
    is_known = (ids >= 0) & (ids < tokens.vocabulary)
    if not (lengths.all() and np.array_equal(is_known, is_real)):
        return False
    if rows.ndim == 2:
        return True
    labels = rows[:, 1]
    fits = np.where(is_real, (labels >= OWN) & (labels < tokens.classes), labels == PAD)
    return bool(fits.all() and ((labels == OWN).sum(axis=1) == 1).all())
