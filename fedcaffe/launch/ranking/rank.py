"""Runs what a table lacks, or only a new method's cells, and ranks the defences."""

from __future__ import annotations

import json
import logging
import re
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ContextManager, Mapping, Sequence

from tabulate import tabulate

from fedcaffe.config import presets
from fedcaffe.config.overrides import as_flags, flattened, nested
from fedcaffe.engines.engine import choose_kind, parse_gpus
from fedcaffe.launch.ranking.table import Table
from fedcaffe.launch.sweeps.grid import AXES, Cell, read_sweep
from fedcaffe.launch.sweeps.stored import MARK, RANK_MARK
from fedcaffe.launch.sweeps.sweep import Means, finished, require_no_failures
from fedcaffe.nets.spec import require
from fedcaffe.runs.alike import grouped
from fedcaffe.runs.files import default_folder, is_vacant, locked, write_atomically
from fedcaffe.runs.reader import Run
from fedcaffe.runs.report.ranking import write_ranking
from fedcaffe.runs.report.standings import Standings
from fedcaffe.runs.results import Result
from layers import datasets

log = logging.getLogger("fedcaffe")

STANDARD = presets.FOLDER / "sweeps" / "standard.yaml"
_RUNS = "sweep"
# Who attacks, when, and with what aim are the table's to say.
_OWN_SETTINGS = {
    "defence": r"defence\.(?!name$).*|clip|noise",
    "attack": (
        r"attack\.method\.(?!name$).*"
        r"|attack\.(defaults|whole_trigger|rate|epochs|rate_drops|momentum_drops|extra_data)"
        r"|(attack\.(training|sending)|layers\.[^.]+\.(trigger|per_batch))(\..*)?"
    ),
}


def rank(
    file: str | Path | None = None,
    *,
    defence: Sequence[str] = (),
    attack: Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    engine: str = "auto",
    gpu: str | None = None,
    workers: int | None = None,
    data: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    ray: str | None = None,
) -> None:
    """Without a new method, it stores each result beside the table's file as the run ends."""
    require(not (defence and attack), "give either --defence or --attack")
    axis, names, settings = "attack" if attack else "defence", attack or defence, settings or {}
    _refuse_shared_settings(settings, axis if names else None)
    table, own = Table(read_sweep(file or STANDARD, seeds=seeds), data, engine), []
    for name in dict.fromkeys(names):
        table, label = table.adding(axis, name, settings)
        own.append(label)
    folder = default_folder(f"{table.grid.name}-rank", resume) if out is None else Path(out)
    runs = folder.absolute() / _RUNS
    _require_usable(folder, resume)
    flags = [
        *((axis, name) for name in names),
        ("data", data),
        ("engine", choose_kind(engine).name),
    ]
    command = _command(table, flags, settings)

    with datasets.remembering():
        results = table.stored()
        due = _due(table, results, axis, own)
        cells = {runs / cell.folder: cell for cell in due}

        def keep(run: Path) -> None:
            result = table.result_of(cells[run], Run(run))
            results.append(result)
            if not own:
                table.store(result)

        if due and not own:
            table.require_writable()
        means = Means(engine, parse_gpus(gpu), workers, ray)
        running: ContextManager[dict[Path, str]] = nullcontext({})
        if due:
            running = finished(table.grid, due, runs, data, resume, means, keep)
        with locked(folder), running as failures:
            write_atomically(folder / RANK_MARK, json.dumps({"command": command}))
            standings = table.standings(results, own)
            if standings.cells:
                _report(table.grid.name, standings, command, folder, _problems(cells, failures))
    require_no_failures(failures, len(due))


def _refuse_shared_settings(settings: Mapping[str, Any], axis: str | None) -> None:
    for key in flattened(nested(settings)):
        require(
            axis and re.fullmatch(_OWN_SETTINGS[axis], key),
            f"--set {key}: only the settings of a --defence or an --attack can change, or the "
            "results would not compare; edit a copy of the table's file instead",
        )


def _require_usable(folder: Path, resume: bool) -> None:
    if (folder / RANK_MARK).is_file() or (folder / _RUNS / MARK).is_file():
        require(resume, f"{folder}: holds a ranking; add --resume, or give another --out")
    else:
        require(is_vacant(folder), f"{folder}: is not empty; give another --out")


def _due(table: Table, results: list[Result], axis: str, own: Sequence[str]) -> list[Cell]:
    """The cells without a result: with a new method, only its own."""
    known = table.matched(results)
    lacking = [cell for cell in table.applicable_cells() if (cell.labels, cell.seed) not in known]
    due = [cell for cell in lacking if not own or cell.labels[AXES.index(axis)] in own]
    if len(due) < len(lacking):
        log.warning(
            "%s lacks %d results for these settings, seeds and data; run it without --%s",
            *(table.results_path, len(lacking) - len(due), axis),
        )
    return due


def _problems(cells: Mapping[Path, Cell], failures: Mapping[Path, str]) -> dict[str, list[str]]:
    """Of the runs that were made now."""
    warnings = (
        (f"{cell}, round {row['round']}", row["warning"])
        for run, cell in cells.items()
        for row in (() if run in failures else Run(run).table("warnings"))
    )
    failed = ((str(cells[run]), reason) for run, reason in failures.items())
    return {"failures": grouped(failed), "warnings": grouped(warnings)}


def _report(
    title: str, standings: Standings, command: str, out: Path, problems: Mapping[str, list[str]]
) -> None:
    log.info("%s", tabulate(standings.ranking(), "firstrow", disable_numparse=True))
    for line in standings.gaps():
        log.info("%s", line)
    log.info("Report: %s", write_ranking(title, standings, command, out, problems))


def _command(
    table: Table, flags: Sequence[tuple[str, str | None]], settings: Mapping[str, Any]
) -> str:
    grid = table.grid
    words = ["fedcaffe", "rank", grid.name if grid.is_shipped else str(grid.path)]
    words += ["--seeds", *map(str, grid.file.seeds)]
    for flag, value in flags:
        words += [f"--{flag}", value] if value else []
    return shlex.join(words + as_flags(settings))
