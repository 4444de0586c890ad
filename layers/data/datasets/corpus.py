"""A corpus of texts or of token ids, and how it becomes a data set of rows."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, Sequence

import numpy as np

from layers.data.datasets.arrays import (
    Corpus,
    Names,
    Passages,
    SplitArrays,
    as_labels,
    claimed_bytes,
    numbered,
    without_spelling,
)
from layers.loading.settings import InputError, suggest
from layers.text import hub
from layers.text.rows import PAD, Tokens, padded, with_labels
from layers.text.settings import TextSettings
from layers.text.vocabulary import Numerals, Vocabulary, Words

_LENGTH, _WORDS = 128, 10_000
_MOST_IDS = 2**24


class _Sequences(NamedTuple):
    """One split's token ids, each with its labels by position if it has such."""

    ids: list[Any]
    labels: list[Any] | None


def tokenized(corpus: Corpus, settings: TextSettings, place: object) -> SplitArrays:
    try:
        return _tokenized(corpus, settings)
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _tokenized(corpus: Corpus, settings: TextSettings) -> SplitArrays:
    splits = {"training": corpus.train, "test": corpus.test}
    for name, passages in splits.items():
        _check_counts(passages, name)
    if _form(corpus.train) != _form(corpus.test):
        raise InputError("its splits differ in the kind of their inputs or of their labels")
    has_texts = isinstance(corpus.train.inputs[0], str)
    vocabulary = _vocabulary(corpus, settings, has_texts)
    train, test = (_sequences(each, name, vocabulary, settings) for name, each in splits.items())
    length = settings.length or (_LENGTH if has_texts else max(map(len, train.ids + test.ids)))
    claimed_bytes("it", (len(train.ids) + len(test.ids), 2, length), 4)
    if train.labels is None:
        arrays = _classified(corpus, (train, test), vocabulary, length, settings)
        owners = corpus.train.owners
    else:
        train_rows, train_labels, origins = _windows(train, length)
        test_rows, test_labels, _ = _windows(test, length)
        names = Names(classes=settings.classes or ())
        arrays = SplitArrays(train_rows, train_labels, test_rows, test_labels, names=names)
        owners = [corpus.train.owners[index] for index in origins if len(corpus.train.owners)]
    arrays = arrays.owned_by(owners) if len(owners) else arrays
    tokens = _described(arrays, vocabulary, _are_next_words(train))
    return arrays._replace(tokens=json.dumps(tokens[:-1]), vocabulary=json.dumps(vocabulary.stored))


def _check_counts(passages: Passages, split: str) -> None:
    count = len(passages.inputs)
    if not count:
        raise InputError(f"no {split} texts")
    if passages.labels is not None and len(passages.labels) != count:
        raise InputError(f"{count} {split} texts but {len(passages.labels)} labels")
    if len(passages.owners) not in (0, count):
        raise InputError(f"{count} {split} texts but {len(passages.owners)} owners")


def _form(passages: Passages) -> tuple[bool, int | None]:
    """Whether it has texts, and the number of axes of one's labels."""
    axes = None if passages.labels is None else np.ndim(passages.labels[0])
    return isinstance(passages.inputs[0], str), axes


def _vocabulary(corpus: Corpus, settings: TextSettings, has_texts: bool) -> Vocabulary:
    if has_texts and settings.padding is not None:
        raise InputError("it has texts, and text.padding is for token ids")
    if not has_texts and settings.words:
        raise InputError("it has token ids, and text.words is for texts")
    if settings.tokenizer:
        return hub.named_vocabulary(settings.tokenizer)
    if has_texts:
        return Words.commonest(map(str, corpus.train.inputs), settings.words or _WORDS)
    inputs = [*corpus.train.inputs, *corpus.test.inputs]
    padding = settings.padding or 0
    size = 1 + max(int(np.max(ids, initial=padding)) for ids in inputs)
    if size > _MOST_IDS:
        raise InputError(f"whole numbers are token ids, and {size - 1:,} is too large for one")
    return Numerals({"kind": "numerals", "size": size, "padding": padding})


def _sequences(
    passages: Passages, split: str, vocabulary: Vocabulary, settings: TextSettings
) -> _Sequences:
    has_texts, label_axes = _form(passages)
    if has_texts and label_axes:
        raise InputError("a label at each position needs token ids, and these are texts")
    ids, labels = [], []
    for number, given in enumerate(passages.inputs):
        where = f"{split} text {number}"
        if has_texts:
            own = _encoded(given, vocabulary, where)
            is_real = np.ones(len(own), bool)
        else:
            own = _checked_ids(given, vocabulary, where)
            is_real = _without_padding(own, settings.padding, where)
        ids.append(own[is_real])
        if label_axes and passages.labels is not None:
            labels.append(_position_labels(passages.labels[number], is_real, where))
    if label_axes == 0:
        return _Sequences(ids, None)
    if label_axes is None:
        return _with_next_words(
            [_with_ends(each, vocabulary) for each in ids] if has_texts else ids
        )
    if all(map(_repeat, ids, labels)):  # As transformers takes them, which shifts them itself.
        return _Sequences([each[:-1] for each in ids], [each[1:] for each in labels])
    return _Sequences(ids, labels)


def _encoded(text: Any, vocabulary: Vocabulary, where: str) -> np.ndarray:
    if not isinstance(text, str):
        raise InputError(f"{where} is {text!r:.40}, and no text")
    ids = vocabulary.encode(text) if text.strip() else []
    if not ids:
        raise InputError(f"{where} is empty")
    return np.array(ids)


def _checked_ids(given: Any, vocabulary: Vocabulary, where: str) -> np.ndarray:
    ids = np.asarray(given)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{where} must be a list of token ids, not {given!r:.40}")
    if ids.max(initial=0) >= vocabulary.size:
        raise InputError(f"{where} has the id {ids.max()}, and the tokenizer {vocabulary.size}")
    return ids


def _without_padding(ids: np.ndarray, padding: int | None, where: str) -> np.ndarray:
    """A mask of its tokens. Between those, the padding's id is a token like any other."""
    places = np.flatnonzero((ids >= 0) & (ids != padding))
    if not len(places):
        raise InputError(f"{where} is empty")
    numbers = np.arange(len(ids))
    return np.asarray((ids >= 0) & (numbers >= places[0]) & (numbers <= places[-1]))


def _position_labels(given: Any, is_real: np.ndarray, where: str) -> np.ndarray:
    labels = np.asarray(given)
    if labels.shape != is_real.shape or labels.dtype.kind not in "iu":
        raise InputError(f"{where} needs one label, or a whole number for each of its tokens")
    return np.maximum(labels[is_real].astype(np.int64), PAD)


def _repeat(ids: np.ndarray, labels: np.ndarray) -> bool:
    return bool(((labels == ids) | (labels == PAD)).all())


def _with_ends(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    if vocabulary.start is None or vocabulary.end is None:
        raise InputError(
            "it has no labels, so next words are predicted, and this tokenizer is not for that: it "
            "has no token for a text's end. Give labels, or take a causal language model"
        )
    return np.array([vocabulary.start, *ids, vocabulary.end])


def _with_next_words(sequences: list[np.ndarray]) -> _Sequences:
    return _Sequences([ids[:-1] for ids in sequences], [ids[1:] for ids in sequences])


def _are_next_words(sequences: _Sequences) -> bool:
    if sequences.labels is None:
        return False
    pairs = [(ids[1:], labels[:-1]) for ids, labels in zip(sequences.ids, sequences.labels)]
    has_any = any((labels != PAD).any() for _, labels in pairs)
    return has_any and all(_repeat(*pair) for pair in pairs)


def _windows(sequences: _Sequences, length: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Rows, their own labels, and which sequence each is from. A long one makes several."""
    ids, labels, origins = [], [], []
    for index, (own_ids, own_labels) in enumerate(zip(sequences.ids, sequences.labels or ())):
        for start in range(0, len(own_ids), length):
            window = slice(start, start + length)
            if (own_labels[window] != PAD).any():
                ids.append(own_ids[window])
                labels.append(own_labels[window])
                origins.append(index)
    if not ids:
        raise InputError("one of its splits has no label at any position")
    return (*with_labels(padded(ids, length), padded(labels, length)), origins)


def _classified(
    corpus: Corpus,
    splits: Sequence[_Sequences],
    vocabulary: Vocabulary,
    length: int,
    settings: TextSettings,
) -> SplitArrays:
    if vocabulary.room_in(length) < 1:
        raise InputError(f"text.length {length} leaves no room beside the tokenizer's own tokens")
    has_texts = isinstance(corpus.train.inputs[0], str)
    rows = []
    for split in splits:
        sequences = [ids.tolist() for ids in split.ids]
        own = sequences if has_texts else map(vocabulary.unframed, sequences)
        rows.append(padded([vocabulary.framed(ids, length) for ids in own], length))
    labels, classes = _class_labels(corpus, settings.classes)
    count = len(rows[0])
    return SplitArrays(
        rows[0], labels[:count], rows[1], labels[count:], names=Names(classes=classes)
    )


def _class_labels(corpus: Corpus, wanted: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    """The labels of both splits, and the classes' names."""
    given = np.concatenate([np.asarray(each.labels) for each in (corpus.train, corpus.test)])
    labels, names = numbered(given) if given.dtype.kind in "OU" else (given, list(corpus.classes))
    labels = as_labels("its", labels)
    if not (wanted and names):
        return labels, list(wanted or names)
    places = {without_spelling(name): place for place, name in enumerate(wanted)}
    places.update({name: place for place, name in enumerate(wanted)})
    found = [places.get(name, places.get(without_spelling(name))) for name in names]
    for name in (name for name, place in zip(names, found) if place is None):
        raise _lacking(f"'{name}'{suggest(name, wanted).rstrip('?')}")
    return np.array(found)[labels], list(wanted)


def _lacking(label: str) -> InputError:
    return InputError(
        f"the model lacks the label {label}. List the data's names in the order of its outputs as "
        "text.classes, or give a pretrained model a new head with model.new_head=true"
    )


def _described(arrays: SplitArrays, vocabulary: Vocabulary, predicts_words: bool) -> Tokens:
    by_position, names = arrays.train_images.ndim == 3, tuple(arrays.names.classes)
    labels = [arrays.train_labels, arrays.test_labels]
    if by_position:
        labels += [arrays.train_images[:, 1], arrays.test_images[:, 1]]
    classes = 1 + int(max(each.max() for each in labels))
    if names and predicts_words:
        raise InputError("its labels are the next words, so text.classes has no use")
    if names and classes > len(names):
        raise _lacking(f"{classes - 1}; it has {len(names)} classes, counted from 0")
    size = max(vocabulary.size, classes) if predicts_words else vocabulary.size
    classes = size if predicts_words else len(names) or classes
    return Tokens(size, vocabulary.padding, classes, names, by_position, predicts_words)
