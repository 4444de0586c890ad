"""A sweep's tables and report."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import Any, Mapping, Sequence

from fedcaffe.launch.sweeps.grid import Cell, Grid
from fedcaffe.runs.files import csv_bytes, write_atomically
from fedcaffe.runs.reader import Run
from fedcaffe.runs.report import pages, summary
from fedcaffe.runs.report.comparison import Comparison
from fedcaffe.runs.report.latex import latex
from fedcaffe.runs.similar_messages import grouped


def write_results(
    grid: Grid, cells: Sequence[Cell], folder: Path, failures: Mapping[Path, str], repeat: list[str]
) -> Path | None:
    axes = tuple(grid.file.grid)
    groups: dict[tuple[str, ...], list[Run]] = {}
    for cell in (cell for cell in cells if folder / cell.folder not in failures):
        groups.setdefault(cell.labels, []).append(Run(folder / cell.folder))
    if not groups:
        return None
    comparison = Comparison(axes, groups)
    write_atomically(folder / "results.csv", csv_bytes(_by_round(comparison)))
    write_atomically(folder / "summary.csv", csv_bytes(_by_run(comparison)))
    write_atomically(folder / "table.tex", latex(comparison.table(), len(axes)))
    failed = grouped(
        (str(cell), failures[folder / cell.folder].replace(str(folder / cell.folder), "its folder"))
        for cell in cells
        if folder / cell.folder in failures
    )
    return pages.write_comparison(grid.name, comparison, folder, shlex.join(repeat), failed)


def _label_cells(labels: Sequence[str]) -> list[Any]:
    """Numbers stay numbers, so that a negative one is not quoted like a formula."""
    return [float(text) if re.fullmatch(r"-[\d.]+(e-?\d+)?", text) else text for text in labels]


def _by_round(comparison: Comparison) -> list[list[Any]]:
    found = dict.fromkeys(key for run in comparison.runs for row in run.metrics[:1] for key in row)
    columns = sorted(found, key=lambda column: column == "seconds")
    rows = [
        [*_label_cells(labels), run.info["seed"], *map(row.get, columns)]
        for labels, runs in comparison.groups.items()
        for run in runs
        for row in run.metrics
    ]
    return [[*comparison.axes, "seed", *columns], *rows]


def _by_run(comparison: Comparison) -> list[list[Any]]:
    columns = [*summary.MEASURES, "outlasts_run"]
    rows = [
        [*_label_cells(labels), run.info["seed"], *map(measures.get, columns)]
        for labels, runs in comparison.groups.items()
        for run, measures in zip(runs, comparison.summaries[labels])
    ]
    return [[*comparison.axes, "seed", *columns], *rows]
