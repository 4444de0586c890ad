"""The settings under `layers.data.text`."""

from __future__ import annotations

from typing import List, Optional

from pydantic import Field, NonNegativeInt, model_validator

from layers.loading.settings import Settings


class TextSettings(Settings):
    length: Optional[int] = Field(default=None, gt=1, le=100_000)
    """The most tokens in a row. By default 128 for texts, and the longest row for token ids."""
    tokenizer: Optional[str] = None
    """A model on the hub or in a folder, or a run's `vocabulary.json`. By default `model.id`."""
    words: Optional[int] = Field(default=None, gt=0)
    """Without a tokenizer, how many of the commonest words are kept. By default 10,000."""
    padding: Optional[NonNegativeInt] = None
    """The id with which your own token ids are padded. A negative id is padding in any case."""
    classes: Optional[List[str]] = Field(default=None, min_length=2)
    """The classes' names, in the order of the model's outputs. By default a pretrained head's."""

    @model_validator(mode="after")
    def _check(self) -> TextSettings:
        if self.words and self.tokenizer:
            raise ValueError(
                f"words has no use beside the tokenizer {self.tokenizer}; set it to null"
            )
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError("classes lists a name twice")
        return self
