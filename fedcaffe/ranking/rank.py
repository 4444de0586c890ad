"""Runs what a table lacks, or only a new method's cells, and ranks the defences."""

from __future__ import annotations

import json
import logging
import re
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ContextManager, Mapping, NamedTuple, Sequence

from tabulate import tabulate

from fedcaffe.config import presets
from fedcaffe.config.formats import is_run
from fedcaffe.config.from_python import plain
from fedcaffe.config.overrides import as_flags, flattened, nested
from fedcaffe.config.project import Data, data_name
from fedcaffe.engines.engine import choose_kind, parse_gpus
from fedcaffe.launch.sweeps.grid import AXES, Cell, read_sweep
from fedcaffe.launch.sweeps.stored import MARK, RANK_MARK
from fedcaffe.launch.sweeps.sweep import Means, finished, require_no_failures
from fedcaffe.nets.spec import require
from fedcaffe.ranking.kept import KeptCells
from fedcaffe.ranking.results import Result, add_result
from fedcaffe.ranking.standings import Standings
from fedcaffe.ranking.table import RankingTable
from fedcaffe.ranking.warmups import Warmups
from fedcaffe.runs.files import default_folder, is_vacant, locked, write_atomically
from fedcaffe.runs.reader import Run
from fedcaffe.runs.similar_messages import grouped
from layers.data import datasets
from layers.user_code.trust import trusting

log = logging.getLogger("fedcaffe")

STANDARD = presets.FOLDER / "sweeps" / "standard.yaml"
_RUNS = "sweep"
# Who attacks, when, and with what aim are the table's to say.
_OWN_SETTINGS = {
    "defence": r"defence\.(?!name$).*|clip|noise|(client|repair)(\..*)?",
    "attack": (
        r"attack\.method\.(?!name$).*"
        r"|attack\.(defaults|whole_trigger|rate|epochs|rate_drops|momentum_drops|extra_data)"
        r"|(attack\.(training|sending)|layers\.[^.]+\.(trigger|per_batch))(\..*)?"
    ),
}


class Ranking(NamedTuple):
    path: Path
    """The folder that has `report.html`."""
    rows: list[dict[str, str]]
    """The ranking's table, as the report shows it."""


def rank(
    file: str | Path | None = None,
    *,
    defence: Any = None,
    attack: Any = None,
    seeds: Sequence[int] | None = None,
    engine: str = "auto",
    gpu: str | int | Sequence[int] | None = None,
    workers: int | None = None,
    data: Data = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    ray: str | None = None,
    trust_code: bool = False,
) -> Ranking:
    """Run `fedcaffe rank`: set a defence or an attack among a table's stored results.

    `defence` is that setting: a name, a class, an instance, or a list of stages and a rule.
    `attack` is `attack.method`. For several, give a dict from each one's label to it.
    With neither, it runs what the table lacks, and stores the results beside the table's file.
    """
    require(not (defence and attack), "give either --defence or --attack")
    axis, settings = "attack" if attack else "defence", plain(settings or {})
    methods = _labelled(attack or defence)
    _refuse_shared_settings(settings, axis if methods else None)
    table, own = RankingTable(read_sweep(file or STANDARD, seeds=seeds), data, engine), []
    for name, method in methods.items():
        table, label = table.adding(axis, name, method, settings)
        own.append(label)
    folder = default_folder(f"{table.grid.name}-rank", resume) if out is None else Path(out)
    runs = folder.absolute() / _RUNS
    _require_usable(folder, resume)
    flags = [
        *((axis, each if isinstance(each, str) else json.dumps(each)) for each in methods.values()),
        ("data", data_name(data) if data else None),
        ("engine", choose_kind(engine).name),
    ]
    command = _command(table, flags, settings)

    with datasets.remembering(), trusting(trust_code):
        kept = KeptCells(table, axis, folder.absolute())
        results = [*table.stored(), *(kept.results(choose_kind(engine).name) if own else ())]
        due = _due(table, results, axis, own)
        warmups = Warmups(table.grid, data, table.checksum)
        cells = {runs / cell.folder: cell for cell in due}
        due = [warmups.starting(cell, run) for run, cell in cells.items()]

        def keep(run: Path) -> None:
            result = table.result_of(cells[run], Run(run))
            results.append(result)
            if own:
                kept.keep(cells[run], result, settings)
            else:
                add_result(table.results_path, result)

        def keep_warmup(run: Path) -> None:
            if not own:
                warmups.store(cells[run], run)

        if due and not own:
            table.require_writable()
        means = Means(engine, parse_gpus(gpu), workers, ray)
        running: ContextManager[dict[Path, str]] = nullcontext({})
        if due:
            running = finished(table.grid, due, runs, data, resume, means, keep, keep_warmup)
        with locked(folder), running as failures:
            write_atomically(folder / RANK_MARK, json.dumps({"command": command}))
            standings = table.standings(results, own)
            if own:
                standings = kept.beside(standings)
                log.info("Your methods' results are kept in %s", kept.path)
            if standings.cells:
                problems = _problems({runs / cell.folder: cell for cell in table.cells}, failures)
                _report(table.grid.name, standings, command, folder, problems)
    require_no_failures(failures, len(due))
    header, *rows = standings.ranking()
    return Ranking(folder, [dict(zip(header, row)) for row in rows])


def _labelled(given: Any) -> dict[str, Any]:
    """The methods to rank, as plain settings under their labels."""
    if not given:
        return {}
    if isinstance(given, Mapping) and "name" not in given:
        return plain(given)
    method = plain({"method": given})["method"]
    return {label_of(method): method}


def label_of(method: Any) -> str:
    """What a table calls a method that is given as plain settings."""
    if isinstance(method, list):
        return " then ".join(map(label_of, method))
    options = dict(method) if isinstance(method, dict) else {"name": method}
    name = re.sub(r"^notebook_\w+:", "", str(options.pop("name", "")))
    listed = ", ".join(f"{key}={json.dumps(value)}" for key, value in options.items())
    return f"{name}({listed})" if listed else name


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


def _due(table: RankingTable, results: list[Result], axis: str, own: Sequence[str]) -> list[Cell]:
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
    """Of the runs that are in this ranking's folder."""
    warnings = (
        (f"{cell}, round {row['round']}", row["warning"])
        for run, cell in cells.items()
        for row in (() if run in failures or not is_run(run) else Run(run).table("warnings"))
    )
    failed = ((str(cells[run]), reason) for run, reason in failures.items())
    return {"failures": grouped(failed), "warnings": grouped(warnings)}


def _report(
    title: str, standings: Standings, command: str, out: Path, problems: Mapping[str, list[str]]
) -> None:
    from fedcaffe.ranking.report import write_ranking  # Matplotlib is slow to import.

    log.info("%s", tabulate(standings.ranking(), "firstrow", disable_numparse=True))
    for line in standings.gaps():
        log.info("%s", line)
    log.info("Report: %s", write_ranking(title, standings, command, out, problems))


def _command(
    table: RankingTable, flags: Sequence[tuple[str, str | None]], settings: Mapping[str, Any]
) -> str:
    grid = table.grid
    words = ["fedcaffe", "rank", grid.name if grid.is_shipped else str(grid.path)]
    words += ["--seeds", *map(str, grid.file.seeds)]
    for flag, value in flags:
        words += [f"--{flag}", value] if value else []
    return shlex.join(words + as_flags(settings))
