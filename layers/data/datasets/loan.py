"""Lending Club's loans: `loan.csv`, or the DBA code's file for each state."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from layers.data.datasets.arrays import Found, Size, SplitArrays

_BY_STATE = "loan_[A-Z][A-Z].csv"


def find(place: Path) -> Found | None:
    whole = place if place.is_file() else place / "loan.csv"
    by_state = sorted(place.glob(_BY_STATE))
    files: Sequence[Path] = by_state or [whole]
    if not files[0].is_file():
        return None

    def decode(resize: Size) -> SplitArrays:
        from layers.data.datasets import loan_columns  # Pandas is slow to import.

        return loan_columns.of_states(by_state) if by_state else loan_columns.of_whole(whole)

    return Found(place, files, decode, "loan")


def is_raw(found: Found) -> bool:
    return not found.files[0].match(_BY_STATE)
