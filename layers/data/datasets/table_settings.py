"""The settings under `layers.data.table`."""

from __future__ import annotations

from typing import List, Literal, Optional

from pydantic import Field, model_validator

from layers.loading.settings import Settings


class TableSettings(Settings):
    label: str
    """The column of classes: whole numbers from 0, or names, which are numbered in order."""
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

    @model_validator(mode="after")
    def _check(self) -> TableSettings:
        if both := set(self.drop) & {self.label, self.owner, *self.categorical}:
            raise ValueError(f"drop lists {sorted(both)}, which is also used")
        return self
