"""Runs the cells of a table that have no result yet, and keeps each result as it comes."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

from fedcaffe.config.formats import is_run
from fedcaffe.engines.engine import choose_kind
from fedcaffe.launch.sweeps.grid import Cell
from fedcaffe.launch.sweeps.sweep import Means, finished
from fedcaffe.ranking.kept import KeptCells
from fedcaffe.ranking.results import Result, add_result
from fedcaffe.ranking.table import RankingTable
from fedcaffe.ranking.warmups import Warmups
from fedcaffe.runs.reader import Run


class Filled(NamedTuple):
    results: list[Result]
    """The stored ones, the user's kept ones, and the new ones."""
    ran: int
    failures: list[tuple[str, str]]
    """Each with its place, as `warnings` are."""
    warnings: list[tuple[str, str]]


class Filler(NamedTuple):
    """With `kept`, new results are the user's own. Without, they are stored with the table."""

    table: RankingTable
    kept: KeptCells | None
    means: Means
    resume: bool

    def fill(self, is_wanted: Callable[[Cell], bool], folder: Path) -> Filled:
        table, kept = self.table, self.kept
        results = table.stored()
        results += kept.results(choose_kind(self.means.engine).name) if kept else []
        known = table.matched(results)
        lacking = [
            cell for cell in table.applicable_cells() if (cell.labels, cell.seed) not in known
        ]
        due = {folder / cell.folder: cell for cell in lacking if is_wanted(cell)}
        failures = self._run(due, folder, results) if due else {}
        failed = [(str(due[run]), reason) for run, reason in failures.items()]
        ran = [cell for cell in table.cells if folder / cell.folder not in failures]
        return Filled(results, len(due), failed, _warnings(ran, folder))

    def _run(
        self, due: Mapping[Path, Cell], folder: Path, results: list[Result]
    ) -> dict[Path, str]:
        table, kept = self.table, self.kept
        warmups = Warmups(table.grid, table.data, table.checksum)
        if kept is None:
            table.require_writable()

        def keep(run: Path) -> None:
            results.append(table.result_of(due[run], Run(run)))
            if kept:
                kept.keep(due[run], results[-1])
            else:
                add_result(table.results_path, results[-1])

        def keep_warmup(run: Path) -> None:
            if kept is None:
                warmups.store(due[run], run)

        cells = [warmups.starting(cell, run) for run, cell in due.items()]
        given = table.grid, cells, folder, table.data, self.resume, self.means
        with finished(*given, keep, keep_warmup) as failures:
            return failures


def _warnings(cells: Sequence[Cell], folder: Path) -> list[tuple[str, str]]:
    """Those of the runs that are in this ranking's folder."""
    return [
        (f"{cell}, round {row['round']}", row["warning"])
        for cell in cells
        if is_run(folder / cell.folder)
        for row in Run(folder / cell.folder).table("warnings")
    ]
