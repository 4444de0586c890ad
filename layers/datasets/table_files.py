"""Reads a CSV or Parquet file into a frame."""

from __future__ import annotations

import csv
import gzip
import itertools
import re
import warnings
import zlib
from pathlib import Path
from typing import Any, Collection

import pandas as pd

from layers.settings import InputError, suggest

_SEPARATORS = ",;\t|"
_FIRST_LINES = 200
_GAPS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "?"]


def read_frame(path: Path, label: str, text_columns: Collection[str] | None) -> pd.DataFrame:
    """`text_columns` keep their spelling. Without them, each column's values decide its type."""
    try:
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        frame = pd.read_parquet(path) if is_parquet else _read_csv(path, label, text_columns)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{path}: Parquet needs PyArrow (pip install pyarrow)") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from error
    except (OSError, EOFError, ValueError, csv.Error, zlib.error, pd.errors.ParserWarning) as error:
        raise InputError(f"{path}: not a readable table ({str(error).strip()})") from error
    frame = frame.rename(columns=str).dropna(how="all")
    if frame.empty:
        raise InputError(f"{path}: has no rows")
    unused = [name for name in frame if name.startswith("Unnamed: ") and frame[name].isna().all()]
    return frame.drop(columns=unused).reset_index(drop=True)


def _read_csv(path: Path, label: str, text_columns: Collection[str] | None) -> pd.DataFrame:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as stream:
        lines = list(itertools.islice(stream, _FIRST_LINES))
        skipped, separator, names = _header(path, lines, label)
        # Spreadsheets put semicolons between cells where the comma is the decimal sign.
        has_commas = separator == ";" and re.search(r"\d,\d", "".join(lines[skipped + 1 :]))
        texts = text_columns or ()
        stream.seek(0)
        for _ in range(skipped + 1):
            stream.readline()
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # Of cells that it would drop.
            frame = pd.read_csv(
                stream,
                sep=separator,
                decimal="," if has_commas else ".",
                names=names,
                index_col=False,
                dtype={name: str for name in names if name in texts},
                keep_default_na=False,
                na_values={name: [""] if name in texts else _GAPS for name in names},
                skipinitialspace=True,
                low_memory=False,
            )
    for name in (name for name in names if has_commas and name not in texts):
        if frame[name].dtype.kind == "O":
            frame[name] = _with_decimal_points(frame[name], path)
    return frame


def _with_decimal_points(column: pd.Series, path: Path) -> pd.Series:
    """For a column that some cell has left as text. 1.234 there may mean a thousand times more."""
    has_point = column.astype(str).str.fullmatch(r"\s*-?\d[\d.]*\.\d+(,\d+)?\s*", na=False)
    if has_point.any():
        row = has_point.idxmax()
        raise InputError(
            f"{path}: row {row + 1} has '{column[row]}' in column '{column.name}', and the file's "
            "decimal sign is the comma; save it without thousands separators"
        )
    return column.replace(r"^(\s*-?\d+),(\d+\s*)$", r"\1.\2", regex=True)


def _header(path: Path, lines: list[str], label: str) -> tuple[int, str, list[str]]:
    """The first line that names the label: its number from 0, its separator and its names."""
    seen: list[str] = []
    for number, line in enumerate(lines):
        separator = max(_SEPARATORS, key=line.count)
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        names = [cell.strip() or f"Unnamed: {index}" for index, cell in enumerate(cells)]
        if label in names and len(names) > 1:
            for name in (name for name in names if names.count(name) > 1):
                raise InputError(f"{path}: has two columns named '{name}'")
            return number, separator, names
        seen = max(seen, names, key=len)
    raise InputError(f"{path}: no header names the label column '{label}'{suggest(label, seen)}")
