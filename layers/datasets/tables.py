"""A table with a row for each input, and its settings."""

from __future__ import annotations

from pathlib import Path
from typing import List, Literal, Optional

from pydantic import Field, model_validator

from layers.datasets.arrays import Arrays, Found, Size
from layers.datasets.folders import visible
from layers.settings import InputError, Settings

SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".test", ".csv.gz", ".tsv.gz", ".parquet", ".pq")


class Table(Settings):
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
    def _check(self) -> Table:
        if both := set(self.drop) & {self.label, self.owner, *self.categorical}:
            raise ValueError(f"drop lists {sorted(both)}, which is also used")
        return self


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def find(path: Path | None, table: Table) -> Found:
    """One file, or a folder with a `train` and a `test` file."""
    if path is None:
        raise InputError("table: needs a root, the file or folder to read")
    files = [path] if path.is_file() else _splits(path)
    if not (files and is_table(files[0])):
        raise InputError(
            f"{path}: is no CSV or Parquet file, and no folder with one named train and one test"
        )
    if len(files) > 1 and table.test_share:
        raise InputError(f"{path}: has its own test file, so table.test_share has no use")

    def decode(resize: Size) -> Arrays:
        from layers.datasets.table_columns import read_tables  # Pandas is slow to import.

        return read_tables(files, table)

    return Found(path, files, decode, table.model_dump_json())


def _splits(folder: Path) -> list[Path]:
    """The files named train and test, or else a pair such as `adult.data` and `adult.test`."""
    files = [file for file in visible(folder) if is_table(file)]
    train, test = ([file for file in files if _stem(file) == name] for name in ("train", "test"))
    if not (train and test):
        train, test = ([f for f in files if f.suffix.lower() == end] for end in (".data", ".test"))
    for found in (found for found in (train, test) if len(found) > 1):
        names = " and ".join(file.name for file in found)
        raise InputError(f"{folder}: has {names}; move away the one that is not to be read")
    return [*train, *test] if train and test else []


def _stem(file: Path) -> str:
    """Its name without a table's suffix alone, so that `train.old.csv` is not `train`."""
    name = file.name.lower()
    return next(name[: -len(suffix)] for suffix in SUFFIXES if name.endswith(suffix))
