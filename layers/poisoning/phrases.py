"""Triggers for text: what an attacker writes into it, before it is tokenised."""

from __future__ import annotations

import zlib
from abc import abstractmethod
from typing import Any, Literal, Optional

import numpy as np
from pydantic import PositiveInt, model_validator

from layers.loading.plugins import calling
from layers.loading.settings import InputError
from layers.poisoning.triggers import WHOLE, Trigger
from layers.text.rows import PAD, ids_of, padded, shaped_like
from layers.text.vocabulary import Vocabulary


class TextTrigger(Trigger):
    """Changes a text. If the result is too long for a row, the text is cut and never the trigger.

    Where each position has a label, the target is wanted at the last token of the result.
    """

    _vocabulary: Optional[Vocabulary] = None

    @abstractmethod
    def write(self, text: str, part: int) -> str:
        """The text with this part of the trigger in it. Part -1 is the whole."""

    def fitted(self, vocabulary: Vocabulary, by_position: bool) -> TextTrigger:
        """A copy that can draw on rows of this vocabulary's tokens."""
        fitted = self.model_copy()
        fitted._vocabulary = vocabulary
        return fitted

    def __getstate__(self) -> dict[Any, Any]:
        # A vocabulary is too large to go with every job, and each worker has it.
        state = super().__getstate__()
        private = {**state["__pydantic_private__"], "_vocabulary": None}
        return {**state, "__pydantic_private__": private}

    def draw(self, images: np.ndarray, part: int) -> np.ndarray:
        if self._vocabulary is None:
            raise InputError(f"the trigger {self.name} is for text, and the data has none")
        vocabulary, length = self._vocabulary, images.shape[-1]
        drawn = []
        for row in ids_of(images):
            ids = row[row != PAD].tolist()
            if images.ndim == 3:
                drawn.append(self._written(ids, part, length, keeps_end=True))
            else:
                own = self._written(vocabulary.unframed(ids), part, vocabulary.room_in(length))
                drawn.append(vocabulary.framed(own, length))
        return shaped_like(padded(drawn, length), images.shape[1:])

    def _written(self, ids: list[int], part: int, room: int, keeps_end: bool = False) -> list[int]:
        assert self._vocabulary is not None
        while True:
            with calling(self, "write") as call:
                text = self.write(self._vocabulary.decode(ids), part)
            call.require(isinstance(text, str) and text.strip(), "must return a text")
            written = self._vocabulary.encode(text)
            excess = len(written) - room
            if excess <= 0:
                return written
            if excess >= len(ids):
                raise InputError(
                    f"the trigger {self.name} leaves no room for a text in {room} tokens; shorten "
                    "it, or raise the data layer's text.length"
                )
            ids = ids[excess:] if keeps_end else ids[:-excess]


class Phrase(TextTrigger):
    """Words that are put into a text.

    Where next words are predicted, the phrase ends the text and the target is to follow it.
    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    text: str
    """The phrase."""
    position: Optional[Literal["start", "end", "random"]] = None
    """Where it goes. By default at the start, and where each position has a label at the end."""
    split: PositiveInt = 1
    """Deal its words out into this many parts, in their order."""

    @model_validator(mode="after")
    def _check(self) -> Phrase:
        count = len(self.text.split())
        if not count:
            raise ValueError("the phrase is empty")
        if count < self.split:
            raise ValueError(
                f"split is {self.split}, and the phrase has only {count} word(s); lower it"
            )
        return self

    @property
    def part_count(self) -> int:  # type: ignore[override]
        return self.split

    def fitted(self, vocabulary: Vocabulary, by_position: bool) -> TextTrigger:
        vocabulary.require_spelled(self.text, "the trigger's phrase")
        if by_position and self.position not in (None, "end"):
            raise InputError(
                f"trigger: the target follows the phrase here, so its position cannot be "
                f"{self.position}"
            )
        fitted = super().fitted(vocabulary, by_position)
        return fitted.model_copy(update={"position": "end"}) if by_position else fitted

    def words_of(self, part: int) -> str:
        words = self.text.split()
        if part != WHOLE:
            words = words[len(words) * part // self.split : len(words) * (part + 1) // self.split]
        return " ".join(words)

    def write(self, text: str, part: int) -> str:
        words = text.split(" ")
        place = len(words) if self.position == "end" else 0
        if self.position == "random":  # By the text alone, so that no worker or resume changes it.
            place = zlib.crc32(text.encode()) % (len(words) + 1)
        return " ".join([*words[:place], self.words_of(part), *words[place:]])
