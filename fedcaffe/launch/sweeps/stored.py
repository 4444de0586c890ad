"""Reads a sweep's folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcaffe.config.formats import INFO
from fedcaffe.nets.spec import require
from fedcaffe.runs.files import as_frame, read_table
from fedcaffe.runs.reader import Run
from layers.loading.settings import suggest

if TYPE_CHECKING:
    from pandas import DataFrame

MARK = "sweep.json"
RANK_MARK = "rank.json"
_TABLES = ("summary", "results")


class Sweep:
    """Its `summary` has a row for each run, and its `results` one for each run and round."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        require((self.path / MARK).is_file(), f"{self.path}: not a sweep: it has no {MARK}")

    @property
    def runs(self) -> list[Run]:
        return [Run(file.parent) for file in sorted(self.path.glob(f"runs/**/{INFO}"))]

    def table(self, name: str = "summary") -> list[dict[str, Any]]:
        return read_table(self._file(name))

    def frame(self, name: str = "summary") -> DataFrame:
        """A table as a pandas frame."""
        return as_frame(self.table(name), self._file(name))

    def _file(self, name: str) -> Path:
        stem = Path(name).stem
        require(stem in _TABLES, f"{self.path}: has no table '{name}'{suggest(name, _TABLES)}")
        path = self.path / f"{stem}.csv"
        require(path.is_file(), f"{self.path}: is unfinished; --resume finishes it")
        return path
