"""Vocabularies: from a text to token ids, and back."""

from __future__ import annotations

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any, Iterable, Sequence

from layers.loading.settings import InputError

_SPECIAL_WORDS = ("⟨padding⟩", "⟨unknown⟩", "⟨end⟩")
_UNSPACED = (
    r"\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
)
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese, which put no spaces between words."""


class Vocabulary(ABC):
    """It is made from the plain values that a data set stores of it, and never changes."""

    size: int
    padding: int = 0
    unknown: int | None = None
    start: int | None = None
    """The token before a text whose next words are predicted. `end` comes after that text."""
    end: int | None = None
    before: Sequence[int] = ()
    """The tokens before a text that is classified. `after` follows it."""
    after: Sequence[int] = ()
    remedy = "choose another word"

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.stored == other.stored

    def __deepcopy__(self, memo: Any) -> Vocabulary:
        return self

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's own tokens, without any around it."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """A text that has these tokens."""

    def framed(self, ids: Sequence[int], length: int) -> list[int]:
        """A text to classify as a model takes it, without what does not fit at its end."""
        return [*self.before, *ids[: self.room_in(length)], *self.after]

    def room_in(self, length: int) -> int:
        """How many of a text's own tokens fit in a row that is classified."""
        return length - len(self.before) - len(self.after)

    def unframed(self, ids: list[int]) -> list[int]:
        if ids[: len(self.before)] == list(self.before):
            ids = ids[len(self.before) :]
        end = len(ids) - len(self.after)
        return ids[:end] if ids[end:] == list(self.after) else ids

    def require_spelled(self, text: str, what: str) -> None:
        """Refuse a text that the model would not see as it is written."""
        for word in text.split():
            ids = self.encode(word)
            if not ids or self.unknown in ids:
                raise InputError(f"{what}: the vocabulary cannot spell '{word}'; {self.remedy}")

    def token_of(self, word: str, what: str) -> int:
        """The id of a word as it stands in the middle of a text."""
        self.require_spelled(word, what)
        alone, twice = self.encode(word), self.encode(f"{word} {word}")
        ids = twice[len(alone) :]
        if len(ids) != 1:
            raise InputError(f"{what}: '{word}' is {len(ids)} tokens, and must be one")
        return ids[0]


class Words(Vocabulary):
    """A token for each common word, in lower case, and for each punctuation mark."""

    padding, unknown, start, end = 0, 1, 2, 2
    remedy = "choose a word that the training texts have often, or set layers.data.text.tokenizer"

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__(stored)
        self._words = stored["words"]
        self._ids = {word: id for id, word in enumerate(self._words)}
        self.size = len(self._words)

    @classmethod
    def commonest(cls, texts: Iterable[str], count: int) -> Words:
        counts = Counter(word for text in texts for word in _words_of(text))
        common = sorted(counts.keys() - _SPECIAL_WORDS, key=lambda word: (-counts[word], word))
        return cls({"kind": "words", "words": [*_SPECIAL_WORDS, *common[:count]]})

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word, self.unknown) for word in _words_of(text)]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self._words[id] for id in ids)


def _words_of(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).casefold()
    return _word_pattern().findall(plain.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


@lru_cache(maxsize=None)
def _word_pattern() -> re.Pattern[str]:
    """A word, or else one character. Each keeps its accents and vowel signs, which are no `\\w`."""
    characters = map(chr, range(0x20000))
    marks = "".join(each for each in characters if unicodedata.category(each).startswith("M"))
    letters = rf"(?:[^\W{_UNSPACED}][{marks}]*)+"
    return re.compile("|".join([*_SPECIAL_WORDS, f"{letters}(?:'{letters})*", rf"\S[{marks}]*"]))


class Numerals(Vocabulary):
    """For token ids without their tokenizer. A text is their numbers, with spaces between."""

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__(stored)
        self.size, self.padding = stored["size"], stored["padding"]

    def encode(self, text: str) -> list[int]:
        for word in text.split():
            if not (word.isdecimal() and int(word) < self.size):
                raise InputError(
                    f"'{word}' is no token id from 0 to {self.size - 1}. The data has ids alone, "
                    "so write their numbers, or name their tokenizer as text.tokenizer"
                )
        return [int(word) for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


class Pretrained(Vocabulary):
    """A tokenizer from Hugging Face. Only `encode` and `decode` need their library."""

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__(stored)
        self.size, self.padding = stored["size"], stored["padding"]
        self.unknown, self.start, self.end = stored["unknown"], stored["start"], stored["end"]
        self.before, self.after = stored["before"], stored["after"]

    @cached_property
    def _tokenizer(self) -> Any:
        return import_module("tokenizers").Tokenizer.from_str(self.stored["tokenizer"])

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))


_KINDS: dict[str, type[Vocabulary]] = {
    "words": Words,
    "numerals": Numerals,
    "pretrained": Pretrained,
}


@lru_cache(maxsize=4)
def vocabulary_of(text: str) -> Vocabulary:
    """The vocabulary whose `stored` values are this JSON."""
    stored = json.loads(text)
    return _KINDS[stored["kind"]](stored)
