"""Reads a table's numbers, whichever of the point and the comma is its decimal sign."""

from __future__ import annotations

from pathlib import Path
from typing import Collection

import pandas as pd

from layers.loading.settings import InputError

_OTHER = {".": ",", ",": "."}
_SAMPLE = 1000
# Could be a thousand and more, or a small number with three decimals.
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"


def _pattern(decimal: str) -> str:
    point, mark = f"[{decimal}]", f"[{_OTHER[decimal]}]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{mark}\d{{3}})+)"
    return rf"[-+]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?"


def with_numbers(
    frame: pd.DataFrame, names: Collection[str], path: Path, decimal: str | None
) -> pd.DataFrame:
    """The frame, with the text in these columns turned into numbers wherever it is one."""
    numeric = [name for name in names if _is_mostly_numbers(frame[name].dropna()[:_SAMPLE])]
    texts = {name: frame[name].dropna().astype(str).str.strip() for name in numeric}
    marked = {name: cells[cells.str.contains("[.,]")] for name, cells in texts.items()}
    decimal = decimal or _decimal_sign(marked, path)
    for name, cells in texts.items():
        numbers = cells[cells.str.fullmatch(_pattern(decimal))]
        _refuse_other_sign(marked[name].drop(numbers.index, errors="ignore"), name, path, decimal)
        plain = numbers.str.replace(_OTHER[decimal], "", regex=False)
        column = frame[name].astype(object)
        column[numbers.index] = plain.str.replace(",", ".", regex=False)
        converted = pd.to_numeric(column, errors="coerce")
        frame[name] = converted if converted.count() == column.count() else column
    return frame


def _is_mostly_numbers(cells: pd.Series) -> bool:
    either = "|".join(map(_pattern, _OTHER))
    return bool(2 * cells.astype(str).str.strip().str.fullmatch(either).sum() >= len(cells))


def _decimal_sign(marked: dict[str, pd.Series], path: Path) -> str:
    """The sign that more cells can only be read with. Refuses a file in which none tells."""
    counts = dict.fromkeys(_OTHER, 0)
    for cells in marked.values():
        fits = {sign: cells.str.fullmatch(_pattern(sign)) for sign in _OTHER}
        for sign in _OTHER:
            counts[sign] += int((fits[sign] & ~fits[_OTHER[sign]]).sum())
    for name, cells in marked.items() if not any(counts.values()) else ():
        for row, cell in cells[cells.str.fullmatch(_EITHER)].items():
            raise InputError(
                f"{path}: row {row + 1} has '{cell}' in column '{name}', which is ambiguous: no "
                "number in the file shows which sign is the decimal one, and which marks "
                "thousands. Set table.decimal to '.' or ','"
            )
    return max(counts, key=counts.__getitem__)


def _refuse_other_sign(cells: pd.Series, name: str, path: Path, decimal: str) -> None:
    for row, cell in cells[cells.str.fullmatch(_pattern(_OTHER[decimal]))].items():
        raise InputError(
            f"{path}: row {row + 1} has '{cell}' in column '{name}', and the file's decimal sign "
            f"is '{decimal}'; mend the cell, or set table.decimal"
        )
