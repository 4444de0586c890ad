"""Reads a CSV or Parquet file into a frame."""

from __future__ import annotations

import csv
import gzip
import itertools
import warnings
import zlib
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple, Sequence, TextIO

import pandas as pd

from layers.data.datasets.table_numbers import with_numbers
from layers.data.datasets.table_settings import TableSettings
from layers.loading.settings import InputError, suggest

_SEPARATORS = ",;\t|"
_FIRST_LINES = 200
_REPEATED = "Repeated: "
_GAPS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "?"]


class _Header(NamedTuple):
    lines: int
    """How many come before the first row."""
    separator: str
    names: list[str]


def read_frame(path: Path, table: TableSettings, has_notes: bool = False) -> pd.DataFrame:
    """The file's rows, with the settings' spelling for the columns that they name.

    With `has_notes`, a line of one cell is a remark, and not a row that was cut short.
    """
    try:
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        frame = _read_parquet(path, table) if is_parquet else _read_csv(path, table, has_notes)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{path}: Parquet needs PyArrow (pip install pyarrow)") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from error
    except (OSError, EOFError, ValueError, csv.Error, zlib.error, pd.errors.ParserWarning) as error:
        raise InputError(f"{path}: not a readable table ({str(error).strip()})") from error
    frame = frame.dropna(how="all")
    if frame.empty:
        raise InputError(f"{path}: has no rows")
    unused = [name for name in frame if name.startswith("Unnamed: ") and frame[name].isna().all()]
    return frame.drop(columns=unused).reset_index(drop=True)


def _read_parquet(path: Path, table: TableSettings) -> pd.DataFrame:
    if table.columns or table.decimal:
        raise InputError(f"{path}: table.columns and table.decimal are for CSV files")
    frame = pd.read_parquet(path)
    # An index with a name is a column that pandas has set aside.
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    frame.columns = _as_in_settings([str(name) for name in frame], table)
    return frame


def _read_csv(path: Path, table: TableSettings, has_notes: bool) -> pd.DataFrame:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as stream:
        header = _header(path, list(itertools.islice(stream, _FIRST_LINES)), table)
        _check_rows(path, _from_first_row(stream, header), header, has_notes, bool(table.text))
        names, texts = header.names, [table.owner, *table.categorical, *table.drop]
        texts += [name for name in names if table.text and name != table.label]
        # Between commas, a bare point is the decimal sign, so pandas can read such numbers itself.
        is_plain = header.separator == "," and table.decimal != ","
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # Of cells that it would drop.
            frame = pd.read_csv(
                _from_first_row(stream, header),
                sep=header.separator,
                names=names,
                index_col=False,
                dtype={name: str for name in names if name in texts or not is_plain},
                keep_default_na=False,
                na_values={name: [""] if name in texts else _GAPS for name in names},
                skipinitialspace=True,
                low_memory=False,
            )
    names = [name for name in names if not name.startswith(_REPEATED)]
    frame = frame[names].copy()
    has_points = any((frame[name].dropna() % 1).any() for name in frame.select_dtypes("float"))
    unread = [name for name in names if name not in texts and frame[name].dtype.kind == "O"]
    return with_numbers(frame, unread, path, table.decimal or ("." if has_points else None))


def _from_first_row(stream: TextIO, header: _Header) -> TextIO:
    stream.seek(0)
    for _ in range(header.lines):
        stream.readline()
    return stream


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _header(path: Path, lines: list[str], table: TableSettings) -> _Header:
    """From the first line that names the label or, with `table.columns`, that has as many cells."""
    seen: list[str] = []
    known_by, least = table.used[0], 2 if table.label else 1
    for number, line in enumerate(lines):
        separator = max(_SEPARATORS, key=line.count)
        cells = _cells(line, separator)
        names = [cell.strip() or f"Unnamed: {index}" for index, cell in enumerate(cells)]
        names = _as_in_settings(names, table)
        if table.columns and len(names) == len(table.columns):
            is_header = known_by in names
            return _Header(number + is_header, separator, _distinct(table.columns, path, table))
        if not table.columns and known_by in names and len(names) >= least:
            return _Header(number + 1, separator, _distinct(names, path, table))
        seen = max(seen, names, key=len)
    if table.columns:
        raise InputError(f"{path}: has {len(seen)} columns, and table.columns {len(table.columns)}")
    if seen == [known_by]:
        raise InputError(f"{path}: has the label column '{known_by}', and no other")
    raise InputError(
        f"{path}: no header names the {'label' if table.label else 'text'} column '{known_by}'"
        f"{suggest(known_by, seen)} "
        "(without a header, list the names in table.columns)"
    )


def _as_in_settings(names: Sequence[str], table: TableSettings) -> list[str]:
    """The names, with the settings' spelling for each that differs from it in case alone."""
    given = [*table.used, *table.drop]
    spellings = {name.casefold(): name for name in given if name not in names}
    return [spellings.get(name.casefold(), name) for name in names]


def _distinct(names: Sequence[str], path: Path, table: TableSettings) -> list[str]:
    """A name may stand twice if it is dropped. Its later columns get names of their own."""
    distinct: list[str] = []
    for index, name in enumerate(names):
        if name in distinct and name not in table.drop:
            raise InputError(f"{path}: has two columns named '{name}'")
        distinct.append(f"{_REPEATED}{index}" if name in distinct else name)
    return distinct


def _check_rows(
    path: Path, lines: Iterable[str], header: _Header, has_notes: bool, has_texts: bool
) -> None:
    """Refuse what pandas would pass over: a row cut short, and rows that a stray quote swallows."""
    named = [name.startswith("Unnamed: ") for name in header.names]
    width = len(named) - len(list(itertools.takewhile(bool, reversed(named))))
    rows = (each for each in _records(lines, header.separator) if any(map(str.strip, each[0])))
    for number, (cells, source) in enumerate(rows, 1):
        if _has_stray_quote(source, header.separator, None if has_texts else width):
            raise InputError(
                f"{path}: row {number} has a quote that does not close in its cell, and takes in "
                "the rows after it; write a quote as two, inside a quoted cell"
            )
        if len(cells) < width and not (has_notes and len(cells) == 1):
            raise InputError(f"{path}: row {number} is cut short: {len(cells)} cells of {width}")


def _records(lines: Iterable[str], separator: str) -> Iterator[tuple[list[str], list[str]]]:
    """Each record's cells, and the lines that it came from."""
    source: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            source.append(line)
            yield line

    limit = csv.field_size_limit(2**31 - 1)
    try:
        for cells in csv.reader(noted(), delimiter=separator, skipinitialspace=True):
            yield cells, source[:]
            source.clear()
    finally:
        csv.field_size_limit(limit)


def _has_stray_quote(source: list[str], separator: str, width: int | None) -> bool:
    """Whether a cell of several lines is badly closed, or each line is a row of this `width`."""
    lines = [line for line in source if line.strip()]
    if len(lines) < 2:
        return False
    try:
        next(csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return width is not None and all(line.count(separator) >= width - 1 for line in lines)
