"""What every reader returns, and the checks that they share."""

from __future__ import annotations

import itertools
import json
import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from layers.loading.settings import InputError
from layers.text.rows import PAD, Tokens, are_tokens, ids_of
from layers.text.vocabulary import Vocabulary, vocabulary_of

MAX_DATA_BYTES = 16 * 2**30
MAX_LABEL = 2**24
"""Caffe holds labels as float32, which counts exactly up to here."""

Size = Optional[Tuple[int, int]]


def without_spelling(name: str) -> str:
    """A name without its case, its width and any last full stop."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


class Names(NamedTuple):
    """Each is empty where the data has no such names."""

    columns: Sequence[str] = ()
    owners: Sequence[str] = ()
    classes: Sequence[str] = ()

    def look_alikes(self) -> Iterator[tuple[str, str]]:
        """Pairs that differ only in case, width or a last full stop, as one name mistyped does."""
        for names in self:
            firsts: dict[str, str] = {}
            for name in names:
                plain = without_spelling(name)
                if firsts.setdefault(plain, name) != name:
                    yield firsts[plain], name

    def require_like(self, trained: Names, where: str) -> None:
        """A net knows its features and classes by their places alone."""
        for kind in ("columns", "classes"):
            pairs = itertools.zip_longest(getattr(self, kind), getattr(trained, kind))
            for place, (found, expected) in enumerate(pairs if getattr(self, kind) else ()):
                if found != expected and getattr(trained, kind):
                    raise InputError(
                        f"{where}: its {kind} differ from the training data's: number {place} is "
                        f"{found!r} there, and was {expected!r}"
                    )


class SplitArrays(NamedTuple):
    """Inputs as uint8 pixels, float32 or int32 rows of tokens, and labels as integers (N,)."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray
    owners: np.ndarray = np.zeros(0, np.int64)
    """Whose each training input is, as an index into their names."""
    names: Names = Names()
    tokens: str = ""
    """If the inputs are tokens, their `Tokens` as JSON."""
    vocabulary: str = ""
    """And what is stored of their vocabulary."""

    def owned_by(self, owners: Iterable[object]) -> SplitArrays:
        indices, names = numbered(owners)
        return self._replace(owners=indices, names=self.names._replace(owners=names))


class Passages(NamedTuple):
    """One split of a corpus."""

    inputs: Sequence[Any]
    """Texts, or lists of token ids."""
    labels: Sequence[Any] | None
    """A label for each, or one for each token. Without any, next words are predicted."""
    owners: Sequence[object] = ()


class Corpus(NamedTuple):
    """What a reader returns for inputs that have yet to be made into rows of tokens."""

    train: Passages
    test: Passages
    classes: Sequence[str] = ()


class Found(NamedTuple):
    """A data set on disk: the files that make it up, and how to decode them."""

    place: Path
    files: Sequence[Path]
    decode: Callable[[Size], SplitArrays | Corpus]
    reading: str = ""
    """Whatever else decides the result, so that the cache tells two readings apart."""


@dataclass(frozen=True)
class Dataset:
    arrays: SplitArrays
    checksum: str
    folder: Path

    def split(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.arrays[:2] if name == "train" else self.arrays[2:4]

    @property
    def tokens(self) -> Tokens | None:
        """None unless its inputs are tokens."""
        if not self.arrays.tokens:
            return None
        stored = Tokens(*json.loads(self.arrays.tokens))
        frame = tuple(self.vocabulary.before), tuple(self.vocabulary.after)
        return stored._replace(class_names=tuple(stored.class_names), frame=frame)

    @property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.arrays.vocabulary)

    def texts_of(self, rows: np.ndarray) -> list[str]:
        """Rows of tokens as the texts that a model sees."""
        sequences = [row[row != PAD].tolist() for row in ids_of(rows)]
        return [self.vocabulary.decode(self.vocabulary.unframed(ids)) for ids in sequences]

    def name_of(self, label: int) -> str:
        """A class's name, or its word, or else its number."""
        tokens, names = self.tokens, self.arrays.names.classes
        if tokens and tokens.predicts_words and 0 <= label < self.vocabulary.size:
            word = self.vocabulary.decode([int(label)])
            return word.strip() or repr(word)
        return names[label] if 0 <= label < len(names) else str(label)


def claimed_bytes(where: object, shape: Sequence[int], item_size: int = 1) -> int:
    size = math.prod(shape) * item_size
    if size > MAX_DATA_BYTES:
        raise InputError(
            f"{where}: claims shape {tuple(shape)}, over the limit of {MAX_DATA_BYTES // 2**30} GiB"
        )
    return size


def with_numbers(name: str) -> list[str]:
    """A key by which 9 comes before 10."""
    # Padded, not parsed, so that names without numbers of unlike length stay in the order of text.
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(32), name), name]


def numbered(values: Iterable[object]) -> tuple[np.ndarray, list[str]]:
    """Each value's place among the names, and those in order."""
    texts = [unicodedata.normalize("NFC", str(value)) for value in values]
    names = sorted(set(texts), key=with_numbers)
    places = {name: place for place, name in enumerate(names)}
    return np.array([places[text] for text in texts], np.int64), names


def as_inputs(where: object, values: np.ndarray) -> np.ndarray:
    """Floats keep their shape. Pixels get their channels first."""
    if values.ndim < 2 or not (values.dtype == np.uint8 or values.dtype.kind == "f"):
        raise InputError(
            f"{where}: inputs must be uint8 pixels, floats or lists of token ids, with a row for "
            f"each, not {values.dtype} of shape {values.shape}"
        )
    if values.dtype != np.uint8:
        with np.errstate(over="ignore"):
            return values.astype(np.float32, copy=False)
    if values.ndim == 2:
        raise InputError(
            f"{where}: uint8 inputs are pixels, and rows of shape {values.shape[1:]} are no "
            "images. Give images their height and width, token ids as int32 or int64, and other "
            "numbers as floats"
        )
    if values.ndim == 3:
        return values[:, None]
    is_last = values.ndim == 4 and values.shape[3] < min(values.shape[1], 5)
    return values.transpose(0, 3, 1, 2) if is_last else values


def are_token_ids(values: np.ndarray, axes: int) -> bool:
    """Whether a user's array has so many axes, and whole numbers that are no pixels."""
    return bool(values.ndim == axes and values.dtype.kind in "iu" and values.dtype != np.uint8)


def as_labels(where: object, labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{where}: labels must be whole numbers from 0, not {labels.dtype}")
    if not labels.ndim or labels.size != len(labels):
        raise InputError(f"{where}: labels must be one number an image, not shape {labels.shape}")
    return labels.reshape(-1)


def as_served(inputs: np.ndarray) -> np.ndarray:
    """A copy as a net is given it: pixels in [0, 1], and floats and tokens as they are."""
    if are_tokens(inputs):
        return inputs.copy()
    return np.divide(inputs, 255 if inputs.dtype == np.uint8 else 1, dtype=np.float32)


def fingerprints(inputs: Iterable[Any]) -> set[int]:
    """One for each different row. They compare within a process only."""
    return {hash(np.asarray(row).tobytes()) for row in inputs}


def checked(arrays: SplitArrays, place: object) -> SplitArrays:
    for split, images, labels in (("training", *arrays[:2]), ("test", *arrays[2:4])):
        if len(images) != len(labels):
            raise InputError(
                f"{place}: {len(images)} {split} images but {len(labels)} labels; "
                "are two files swapped?"
            )
        if not images.size:
            raise InputError(f"{place}: no {split} images")
        is_whole = (labels >= 0) & (labels < MAX_LABEL) & (labels == np.floor(labels))
        if not is_whole.all():
            wrong = labels[~is_whole][0]
            raise InputError(f"{place}: {split} labels must be whole numbers from 0, not {wrong}")
        if images.dtype != np.uint8 and not np.isfinite([images.min(), images.max()]).all():
            row = np.isfinite(images).reshape(len(images), -1).all(axis=1).argmin()
            raise InputError(f"{place}: {split} input {row} has a value that is not finite")
    if len(arrays.owners) not in (0, len(arrays.train_labels)):
        count = len(arrays.train_labels)
        raise InputError(f"{place}: {count} training inputs but {len(arrays.owners)} owners")
    if arrays.train_images.dtype != arrays.test_images.dtype:
        raise InputError(f"{place}: one split has uint8 pixels, and the other floats")
    shapes = arrays.train_images.shape[1:], arrays.test_images.shape[1:]
    if shapes[0] != shapes[1]:
        raise InputError(f"{place}: training images are {shapes[0]}, test images {shapes[1]}")
    is_one_of_many = bool(arrays.tokens) and arrays.train_images.ndim == 3
    if not (is_one_of_many or np.isin(arrays.test_labels, arrays.train_labels).any()):
        first = int(arrays.test_labels[0])
        name = repr(arrays.names.classes[first]) if arrays.names.classes else first
        raise InputError(f"{place}: no test label, such as {name}, is among the training labels")
    return arrays._replace(
        train_labels=arrays.train_labels.astype(np.int64),
        test_labels=arrays.test_labels.astype(np.int64),
    )
