"""The settings under `layers.data.table`."""

from __future__ import annotations

from typing import List, Literal, Optional

from pydantic import Field, model_validator

from layers.loading.settings import Settings


class TableSettings(Settings):
    label: Optional[str] = None
    """The column of classes: whole numbers from 0, or names, which are numbered in order."""
    text: Optional[str] = None
    """The column of texts, and then the only input. Without `label`, next words are predicted."""
    owner: Optional[str] = None
    """The column that says whose each row is, for `partition: natural`. It is no feature."""
    categorical: List[str] = []
    """Columns that become a feature of 0 or 1 for each of their values, named `column=value`."""
    drop: List[str] = []
    """Columns to leave out. Every other one must hold numbers."""
    missing: Optional[float] = None
    """The number that fills a gap or an infinity. Without it, they are refused."""
    columns: Optional[List[str]] = None
    """The columns' names, in order, for a file that has no header."""
    decimal: Optional[Literal[".", ","]] = None
    """The decimal sign. The other then marks thousands. By default the file's numbers tell."""
    test_share: Optional[float] = Field(default=None, gt=0, lt=1)
    """The share of a single file's rows that are for testing. By default 0.2."""

    @property
    def used(self) -> list[str]:
        """The columns that the settings give a use. A header is known by the first."""
        return list(filter(None, [self.label, self.text, self.owner, *self.categorical]))

    @model_validator(mode="after")
    def _check(self) -> TableSettings:
        if not (self.label or self.text):
            raise ValueError("label: give the column of classes, or for next words that of text")
        if self.text and self.text in (self.label, self.owner):
            raise ValueError(f"text: the column '{self.text}' has another use too")
        has_features = set(self.categorical) - {self.label} or self.missing is not None
        if self.text and (has_features or self.decimal):
            raise ValueError(
                "beside text there are no features, for categorical, missing or decimal"
            )
        if both := set(self.drop) & set(self.used):
            raise ValueError(f"drop lists {sorted(both)}, which is also used")
        return self
