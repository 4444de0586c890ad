"""Prepares Lending Club's columns, and splits each state's rows, as the DBA paper does."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np
import pandas as pd

from layers.data.datasets.arrays import Names, SplitArrays
from layers.data.datasets.table_columns import feature_of
from layers.data.datasets.table_files import read_frame
from layers.data.datasets.table_settings import TableSettings
from layers.loading.settings import InputError

_LABEL, _STATE = "loan_status", "addr_state"
_TEST_SHARE, _SPLIT_SEED = 0.2, 42
# Ids, dates, free text, and columns that are mostly empty.
_LEFT_OUT = (
    r"id|member_id|url|desc|title|emp_(title|length)|zip_code|.*_d|.*_date|earliest_cr_line"
    r"|.*_joint|sec_app_.*|settlement_.*|hardship_(?!flag).*|deferral_term|orig_projected_.*"
    r"|mths_since_(last_(delinq|major_derog|record)|recent_(bc_dlq|revol_delinq))"
)
_DIVISORS = ((1000, 10_000), (100, 100), (10, 10))
"""For a column whose mean is above the first number."""


def of_states(files: Sequence[Path]) -> SplitArrays:
    states = {}
    for file in files:
        frame = pd.concat([read_frame(file, TableSettings(label=_LABEL))], keys=[file])
        states[file.stem[-2:]] = pd.DataFrame({name: feature_of(frame[name]) for name in frame})
    return _split(states, files[0].parent)


def of_whole(file: Path) -> SplitArrays:
    # Lending Club's own exports end with lines of totals.
    frame = read_frame(file, TableSettings(label=_LABEL), has_notes=True)
    if _STATE not in frame:
        raise InputError(f"{file}: has no column '{_STATE}'")
    frame = frame.dropna(subset=[_STATE, _LABEL])
    kept = frame.columns[~frame.columns.str.fullmatch(_LEFT_OUT)].drop(_STATE)
    prepared = pd.DataFrame({name: _prepared(frame[name]) for name in kept})
    return _split(dict(list(prepared.groupby(frame[_STATE].to_numpy()))), file)


def _prepared(column: pd.Series) -> np.ndarray:
    """Text is numbered by first appearance."""
    if column.dtype.kind not in "biuf":
        return np.asarray(pd.factorize(column.fillna(""))[0], np.float32)
    values = column.fillna(0).to_numpy(np.float64)
    divisor = next((divisor for least, divisor in _DIVISORS if values.mean() > least), 1)
    return np.asarray(values / divisor, np.float32)


def _split(states: Mapping[str, pd.DataFrame], place: Path) -> SplitArrays:
    columns = [name for name in next(iter(states.values())) if name != _LABEL]
    train, test, owners = [], [], []
    for state, rows in states.items():
        if odd := set(rows) ^ {*columns, _LABEL}:
            raise InputError(f"{place}: {state}'s columns differ from the others' in {sorted(odd)}")
        order = np.random.RandomState(_SPLIT_SEED).permutation(len(rows))
        tested = math.ceil(_TEST_SHARE * len(rows))
        test.append(rows.iloc[order[:tested]])
        train.append(rows.iloc[order[tested:]])
        owners += [state] * (len(rows) - tested)
    frames = map(pd.concat, (train, test))
    first, second = ((each[columns].to_numpy(), each[_LABEL].to_numpy()) for each in frames)
    return SplitArrays(*first, *second, names=Names(columns)).owned_by(owners)
