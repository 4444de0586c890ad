"""Reads a run folder."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcaffe.config import formats, migration
from fedcaffe.runs.checkpoint import Mark, Progress, read_progress
from fedcaffe.runs.files import as_frame, as_rows, read_cells
from fedcaffe.runs.lifespan import Lifespan, lifespan_of
from layers.loading.settings import InputError, suggest

if TYPE_CHECKING:
    from pandas import DataFrame

FINAL = "final.caffemodel"
UNREPAIRED = "unrepaired_final.caffemodel"
FINAL_STATE = "final.pt"
REPORT = "report.html"
UPDATES = "updates"
PART_COLUMN = re.compile(r"attack_success_\d+")

# The columns that reports rely on.
_COLUMNS = {
    "metrics": ("round", "accuracy", "attack_success"),
    "participants": ("round", "participant", "attacker", "update_norm", "weight"),
    "defence": ("round", "attackers_stopped", "honest_wronged", "seconds"),
    "warnings": ("round", "warning"),
}
_RATES = ("accuracy", "target_accuracy", "attack_success", "attackers_stopped", "honest_wronged")


class Run:
    """A finished or unfinished run. Tables are lists of rows, with None for an empty cell."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.info: dict[str, Any] = formats.read_info(self.path)

    @property
    def settings(self) -> dict[str, Any]:
        """Every resolved setting, under its dotted key."""
        return migration.flat_settings(self.info)

    def table(self, name: str) -> list[dict[str, Any]]:
        """A table by its name, with or without `.csv`."""
        name = name[: -len(".csv")] if name.endswith(".csv") else name
        path, progress = self.path / f"{name}.csv", self._progress()
        if not path.is_file():
            if name in _COLUMNS and not (progress or (self.path / FINAL).exists()):
                return []  # The run has not begun.
            present = [file.stem for file in self.path.glob("*.csv")]
            hint = "; put it back" if name in _COLUMNS else suggest(name, present)
            raise InputError(f"{self.path}: has no table '{name}'{hint}")
        mark = progress.tables.get(path.name) if progress else None
        rows = as_rows(read_cells(path, _whole_rows(path, mark)), path)
        if name in _COLUMNS:
            _check_values(rows, _COLUMNS[name], path)
            rows.sort(key=lambda row: row["round"])
            if progress and mark and _has_lost_rows(name, rows, mark, progress.round):
                raise InputError(
                    f"{path}: is cut short, or has lost rows: the run has {progress.round} "
                    "rounds; put the original back"
                )
        return rows

    def frame(self, name: str = "metrics") -> DataFrame:
        """A table as a pandas frame."""
        return as_frame(self.table(name), self.path / f"{Path(name).stem}.csv")

    def _progress(self) -> Progress | None:
        """None also if the checkpoint is damaged: the tables can be read without it."""
        try:
            return read_progress(self.path)
        except InputError:
            return None

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return self.table("metrics")

    @cached_property
    def participants(self) -> list[dict[str, Any]]:
        return self.table("participants")

    @property
    def lifespan(self) -> Lifespan | None:
        return lifespan_of(self.metrics, self.participants)

    @property
    def last_round(self) -> int:
        """How far it has got."""
        return int(self.metrics[-1]["round"]) if self.metrics else 0

    @property
    def has_all_rounds(self) -> bool:
        progress = self._progress()
        reached = progress.round if progress else self.last_round
        return bool(reached >= self.info["settings"]["rounds"])

    @property
    def finished(self) -> bool:
        wanted = [FINAL, REPORT] if self.info["settings"]["report"] else [FINAL]
        return all((self.path / name).is_file() for name in wanted) and self.has_all_rounds


def _whole_rows(path: Path, mark: Mark | None) -> int | None:
    """The bytes to read. After the checkpoint's, a crash may have left half a row."""
    content = path.read_bytes()
    is_ours = mark and mark.matches(content[: mark.size]) and b"\r" not in content
    return content.rfind(b"\n") + 1 if is_ours else None


def _has_lost_rows(name: str, rows: list[dict[str, Any]], mark: Mark, round: int) -> bool:
    if name == "warnings":
        return False
    if mark.rows is not None:
        return len(rows) < mark.rows - 1
    return not rows or rows[-1]["round"] < round


def _check_values(rows: list[dict[str, Any]], needed: tuple[str, ...], path: Path) -> None:
    for number, row in enumerate(rows, 2):
        if missing := [column for column in needed if column not in row]:
            raise InputError(f"{path}: its first row is no header with {', '.join(missing)}")
        rates = [each for each in row if each in _RATES or PART_COLUMN.fullmatch(str(each))]
        for column in {*needed, *rates} - {"warning"}:
            value = row[column]
            is_text = isinstance(value, str) or (value is None and column == "round")
            if is_text or (column in rates and value is not None and not 0 <= value <= 1):
                raise InputError(
                    f"{path}: row {number} has {value!r:.40} as its {column}; another program may "
                    "have changed the numbers, so put the original back"
                )
