"""Turns a table's columns into features, labels and owners."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Collection, Sequence

import numpy as np
import pandas as pd

from layers.data.datasets.arrays import (
    Names,
    SplitArrays,
    claimed_bytes,
    numbered,
    without_spelling,
)
from layers.data.datasets.table_files import read_frame
from layers.data.datasets.table_settings import TableSettings
from layers.draws import keyed_random
from layers.loading.settings import InputError, suggest

_TEST_SHARE = 0.2
_MANY_VALUES, _LARGE_BYTES = 1000, 2**30


def read_tables(files: Sequence[Path], table: TableSettings) -> SplitArrays:
    frame, is_test = joined_frames(files, table)
    labels, classes = labels_of(frame[table.label], table)
    inputs, columns = _features(frame, table, files[0])
    train, test = ((inputs[rows], labels[rows]) for rows in (~is_test, is_test))
    arrays = SplitArrays(*train, *test, names=Names(columns, (), classes))
    return arrays.owned_by(texts_of(frame[table.owner][~is_test])) if table.owner else arrays


def joined_frames(files: Sequence[Path], table: TableSettings) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows of all the files, and a mask of those that are for testing."""
    frames = [_with_its_columns(file, table) for file in files]
    frames[-1] = frames[-1].rename(columns=_spelled_as(frames[0], frames[-1]))
    if odd := set(frames[0]) ^ set(frames[-1]):
        raise InputError(f"{files[-1]}: its columns differ from {files[0].name}'s in {sorted(odd)}")
    named = dict.fromkeys(filter(None, [table.label, *table.categorical]))
    for name in named if len(frames) > 1 else ():
        train, test = (each[name].dropna().astype(str).str.strip() for each in frames)
        if spellings := _spelled_as(train.unique(), test.unique()):
            frames[1][name] = test.replace(spellings)
    frame = pd.concat(frames, keys=files)
    is_test = np.arange(len(frame)) >= len(frames[0])
    if len(files) == 1:
        count = math.ceil(round((table.test_share or _TEST_SHARE) * len(frame), 6))
        is_test[keyed_random(0, "table").permutation(len(frame))[:count]] = True
    return frame, is_test


def _spelled_as(train: Collection[str], test: Collection[str]) -> dict[str, str]:
    """For each name that is in the test file alone, its like in the training file alone."""
    alike: dict[str, list[str]] = {}
    for name in set(train) - set(test):
        alike.setdefault(without_spelling(name), []).append(name)
    matches = {name: alike.get(without_spelling(name), []) for name in set(test) - set(train)}
    return {name: found[0] for name, found in matches.items() if len(found) == 1}


def _with_its_columns(file: Path, table: TableSettings) -> pd.DataFrame:
    frame = read_frame(file, table)
    for name in [*table.used, *table.drop]:
        if name not in frame:
            raise InputError(f"{file}: has no column '{name}'{suggest(name, frame)}")
    if table.text:
        return frame[list(dict.fromkeys(table.used))]
    frame = frame.drop(columns=table.drop)
    for name in (name for name in frame if name.startswith("Unnamed: ")):
        raise InputError(f"{file}: a column has no name; name it, or list '{name}' in table.drop")
    return frame


def refuse(column: pd.Series, is_wrong: pd.Series, problem: str) -> None:
    """At the first such row."""
    if is_wrong.any():
        first = is_wrong.argmax()
        (file, row), value = column.index[first], column.iloc[first]
        found = "a gap" if pd.isna(value) else f"'{value!s:.40}'"
        raise InputError(f"{file}: row {row + 1} has {found} in column '{column.name}'; {problem}")


def texts_of(column: pd.Series) -> pd.Series:
    refuse(column, column.isna(), "each row needs a value there")
    return column.astype(str).str.strip()


def _numbers(column: pd.Series) -> pd.Series:
    """NaN where a value is none. A date would become nanoseconds, so it is none."""
    if column.dtype.kind in "mM":
        return pd.Series(np.nan, column.index)
    values = column if column.dtype.kind in "biuf" else column.astype(object)
    return pd.to_numeric(values, errors="coerce").astype(np.float64)


def labels_of(column: pd.Series, table: TableSettings) -> tuple[np.ndarray, list[str]]:
    refuse(column, column.isna(), "each row needs a label")
    numbers = _numbers(column)
    if table.label in table.categorical or numbers.isna().all():
        return numbered(texts_of(column))
    problem = "labels must be whole numbers from 0, or be listed in table.categorical as names"
    refuse(column, ~((numbers >= 0) & (numbers % 1 == 0)), problem)
    return numbers.to_numpy(), []


def _features(
    frame: pd.DataFrame, table: TableSettings, file: Path
) -> tuple[np.ndarray, list[str]]:
    blocks, names = [], []
    for name in (name for name in frame if name not in (table.label, table.owner)):
        if name in table.categorical:
            codes, values = numbered(frame[name].astype(object).fillna("").map(str).str.strip())
            _refuse_identifiers(f"{file}: column '{name}'", len(codes), len(values))
            blocks.append(codes[:, None] == np.arange(len(values)))
            names += [f"{name}={value}" for value in values]
        else:
            blocks.append(feature_of(frame[name], table.missing)[:, None])
            names.append(name)
    if not blocks:
        raise InputError(f"{file}: has no column left to learn from")
    return np.concatenate(blocks, axis=1, dtype=np.float32), names


def _refuse_identifiers(where: str, rows: int, values: int) -> None:
    size = 4 * rows * values
    if values > _MANY_VALUES and (size > _LARGE_BYTES or values > rows / 2):
        raise InputError(
            f"{where} has {values:,} values in {rows:,} rows, and each would become a feature "
            f"({size / 2**30:.2g} GiB); list it in table.drop, or group its values"
        )
    claimed_bytes(where, (rows, values), 4)


def feature_of(column: pd.Series, missing: float | None = None) -> np.ndarray:
    """The column's index holds each row's file and number."""
    numbers = _numbers(column)
    problem = "mend it, or list the column in table.categorical or table.drop"
    refuse(column, numbers.isna() & column.notna(), f"that is no number: {problem}")
    numbers = numbers.where(np.isfinite(numbers))
    refuse(column, numbers.abs() > np.finfo(np.float32).max, "that is too large")
    if missing is None:
        refuse(column, numbers.isna(), "table.missing gives a number to fill gaps with")
    return np.asarray(numbers.fillna(missing or 0), np.float32)
