"""Finds the files of a table, which has a row for each input."""

from __future__ import annotations

from pathlib import Path

from layers.data.datasets.arrays import Corpus, Found, Size, SplitArrays
from layers.data.datasets.folders import visible
from layers.data.datasets.table_settings import TableSettings
from layers.loading.settings import InputError

SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".test", ".csv.gz", ".tsv.gz", ".parquet", ".pq")


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def find(path: Path | None, table: TableSettings) -> Found:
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

    def decode(resize: Size) -> SplitArrays | Corpus:
        from layers.data.datasets.table_columns import read_tables  # Pandas is slow to import.
        from layers.data.datasets.table_texts import read_texts

        return read_texts(files, table) if table.text else read_tables(files, table)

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
