"""Writing files so that a crash leaves the old one or the new one, and reading tables back."""

from __future__ import annotations

import csv
import io
import math
import os
import re
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, BinaryIO, Iterable, Iterator, Sequence

import numpy as np
from filelock import FileLock, Timeout

from layers.loading.settings import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

LOCK = ".lock"
PARTIAL = ".partial"
_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, TypeError, TokenError)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def stored_arrays(path: Path, remedy: str = "") -> Iterator[Any]:
    """An .npz file of a run's. What goes wrong in the block is put down to the file."""
    try:
        with path.open("rb") as stream, np.load(stream) as stored:
            yield stored
    except _DAMAGE as error:
        raise InputError(f"{path}: cut off or damaged ({error}){remedy}") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder. The system lets go of it if this process is killed."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"{folder}: another process is writing there") from error
    except OSError as error:
        raise InputError(f"{folder}: cannot write there: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def is_vacant(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    return all(entry.name in (LOCK, ".DS_Store") for entry in folder.iterdir())


def default_folder(name: str, resume: bool) -> Path:
    """runs/<name>, numbered so that a new run gets a new folder and a resume gets the latest."""
    latest, number = Path("runs", name), 1
    candidate = latest
    while not is_vacant(candidate):
        latest, number = candidate, number + 1
        candidate = Path("runs", f"{name}-{number}")
    return latest if resume else candidate


def _cell(value: Any) -> Any:
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return f"{value:.7g}" if isinstance(value, float) else value


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([map(_cell, row) for row in rows])
    return text.getvalue().encode()


def read_table(path: Path) -> list[dict[str, Any]]:
    """Rows with numbers as numbers, and empty cells as None."""
    return as_rows(read_cells(path), path)


def as_frame(rows: list[dict[str, Any]], path: Path) -> DataFrame:
    """The rows that were read from `path`, with NaN for an empty cell."""
    import pandas  # Slow to import.

    header = read_cells(path)[0] if not rows and path.is_file() else None
    filled = [{key: math.nan if v is None else v for key, v in row.items()} for row in rows]
    return pandas.DataFrame(filled, columns=header)


def as_rows(cells: list[list[Any]], path: Path) -> list[dict[str, Any]]:
    if not cells:
        raise InputError(f"{path}: is empty, without even its header")
    header, *rows = cells
    while header[-1] is None:  # A spreadsheet's unused columns.
        header = header[:-1]
    for number, row in enumerate(rows, 2):
        if len(row) < len(header):
            raise InputError(f"{path}: is cut short: row {number} has {len(row)} of its cells")
        if any(cell is not None for cell in row[len(header) :]):
            raise InputError(f"{path}: row {number} has more cells than the header")
    return [dict(zip(header, row)) for row in rows]


def read_cells(path: Path, size: int | None = None) -> list[list[Any]]:
    """As we write them or as a spreadsheet saves them again, from the first `size` bytes."""
    try:
        text = path.read_bytes()[:size].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from error
    text = re.sub(r"\Asep=.\s", "", text)  # A hint that Excel reads.
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=first_line.count)
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
    except csv.Error as error:
        raise InputError(f"{path}: not a table ({error})") from error
    return [[_value(cell, delimiter) for cell in row] for row in rows if "".join(row).strip()]


def _value(text: str, delimiter: str) -> Any:
    # Spreadsheets put semicolons between cells where the comma is the decimal sign.
    number = text if delimiter == "," else text.replace(",", ".")
    for kind in (int, float):
        try:
            return kind(number)
        except ValueError:
            continue
    return text or None
