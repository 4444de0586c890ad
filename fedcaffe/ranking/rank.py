"""Runs what a table lacks, or only a new method's cells, and ranks the defences."""

from __future__ import annotations

import json
import logging
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

from tabulate import tabulate

from fedcaffe.config import presets
from fedcaffe.config.project import Data, data_name
from fedcaffe.engines.engine import choose_kind, parse_gpus
from fedcaffe.launch.sweeps.grid import folder_name, read_sweep, value_label
from fedcaffe.launch.sweeps.stored import MARK, RANK_MARK
from fedcaffe.launch.sweeps.sweep import Means, require_no_failures
from fedcaffe.nets.spec import require
from fedcaffe.ranking.filling import Filled, Filler
from fedcaffe.ranking.kept import KeptCells
from fedcaffe.ranking.request import Joined, Request, Varied, labelled, values_of
from fedcaffe.ranking.table import RankingTable
from fedcaffe.runs.files import default_folder, is_vacant, locked, write_atomically
from fedcaffe.runs.similar_messages import grouped
from layers.data import datasets
from layers.user_code.trust import trusting

if TYPE_CHECKING:
    from fedcaffe.ranking.report import Report

log = logging.getLogger("fedcaffe")

STANDARD = presets.FOLDER / "sweeps" / "standard.yaml"
_RUNS = "sweep"
_LINE = 100


class Ranking(NamedTuple):
    path: Path
    """The folder that has `report.html`."""
    rows: list[dict[str, str]]
    """The report's first table, with each defence under its label."""
    verdict: str


def rank(
    file: str | Path | None = None,
    *,
    defence: Any = None,
    attack: Any = None,
    name: str | Sequence[str] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    baselines: Sequence[Any] = (),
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
    With both, it runs only where they meet. With neither, it runs what the table lacks, and stores
    the results beside the table's file.
    `vary`, such as `{"layers.data.alpha": [0.2, 0.9]}`, runs the defence and the `baselines` under
    each value of one setting.
    """
    request = Request.of(defence, attack, name, settings or {})
    require(len(vary or {}) <= 1, "--vary takes one setting")
    require(vary or not baselines, "--baseline needs --vary; a ranking has every baseline")
    table = RankingTable(read_sweep(file or STANDARD, seeds=seeds), data, engine)
    listed = [baselines] if isinstance(baselines, str) else baselines
    chosen = {label: method for each in listed for label, method in labelled(each).items()}
    varied = {key: values_of(key, given) for key, given in (vary or {}).items()}
    flags = [("vary", f"{key}={json.dumps(values)}") for key, values in varied.items()]
    flags += [("baseline", value_label(method)) for method in chosen.values()]
    flags += [("data", data_name(data) if data else ""), ("engine", choose_kind(engine).name)]
    folder = default_folder(f"{table.grid.name}-rank", resume) if out is None else Path(out)
    _require_usable(folder, resume)
    means = Means(engine, parse_gpus(gpu), workers, ray)
    ranker = _Ranker(folder, means, resume, request.command(table.grid, flags))
    with datasets.remembering(), trusting(trust_code):
        for key, values in varied.items():
            return ranker.ablate(key, request.varied(table, key, values, chosen))
        return ranker.rank(request.joining(table))


def _require_usable(folder: Path, resume: bool) -> None:
    if (folder / RANK_MARK).is_file() or any(folder.glob(f"{_RUNS}*/{MARK}")):
        require(resume, f"{folder}: holds a ranking; add --resume, or give another --out")
    else:
        require(is_vacant(folder), f"{folder}: is not empty; give another --out")


class _Ranker(NamedTuple):
    """Matplotlib is slow to import, so its methods import the report when they come to it."""

    folder: Path
    means: Means
    resume: bool
    command: str

    def rank(self, joined: Joined) -> Ranking:
        from fedcaffe.ranking.report import report_of

        table, kept = joined.table, self._kept(joined)
        filler = Filler(table, kept, self.means, self.resume)
        filled = filler.fill(joined.is_asked_for, self.folder.absolute() / _RUNS)
        _warn_of_gaps(joined, filled)
        standings = table.standings(filled.results, joined.labels)
        if kept:
            for label in set(joined.own[joined.axis]) & table.grid.file.names.keys():
                kept.rename(label, table.name(label))
            standings = kept.beside(standings)
            log.info("Your methods' results are kept in %s", kept.path)
        return self._reported(table.grid.name, report_of(standings), [filled])

    def ablate(self, key: str, by_value: Mapping[str, Varied]) -> Ranking:
        from fedcaffe.ranking.ablation import Ablation

        for varied in by_value.values():  # So that a bad value is refused before any work.
            varied.joined.table.check()
        standings, filled = {}, []
        for value, varied in by_value.items():
            log.info("With %s=%s", key, value)
            table, kept = varied.joined.table, self._kept(varied.joined)
            runs = self.folder.absolute() / f"{_RUNS}-{folder_name(value)}"
            filled.append(
                Filler(table, kept, self.means, self.resume).fill(varied.is_asked_for, runs)
            )
            standings[value] = varied.standings(filled[-1].results)
        title = f"{table.grid.name}, by {key}"
        return self._reported(title, Ablation(key, standings).report(), filled)

    def _kept(self, joined: Joined) -> KeptCells | None:
        if not joined.labels:
            return None
        return KeptCells(joined, self.folder.absolute())

    def _reported(self, title: str, report: Report, filled: Sequence[Filled]) -> Ranking:
        from fedcaffe.ranking.report import write_report

        failures = [each for part in filled for each in part.failures]
        warnings = [each for part in filled for each in part.warnings]
        problems = {"failures": grouped(failures), "warnings": grouped(warnings)}
        header, *rows = report.sheets[0].table() if report.sheets else [[]]
        with locked(self.folder):
            write_atomically(self.folder / RANK_MARK, json.dumps({"command": self.command}))
            if report.results:
                _say(report)
                page = write_report(title, report, self.command, self.folder, problems)
                log.info("Report: %s", page)
        require_no_failures(failures, sum(part.ran for part in filled))
        records = [dict(zip(header, row)) for row in rows]
        return Ranking(self.folder, records, "\n\n".join(report.verdict))


def _warn_of_gaps(joined: Joined, filled: Filled) -> None:
    table = joined.table
    known = table.matched(filled.results)
    stored = [
        cell for cell in table.applicable_cells() if not set(cell.labels) & set(joined.labels)
    ]
    if lacking := joined.labels and sum((cell.labels, cell.seed) not in known for cell in stored):
        log.warning(
            "%s lacks %d results for these settings, seeds and data; run it without --%s",
            *(table.results_path, lacking, joined.axis),
        )


def _say(report: Report) -> None:
    for sheet in report.sheets[:1]:
        header, *rows = sheet.table(report.name)
        narrow = [textwrap.fill(name, 11, break_long_words=False) for name in header]
        log.info("%s\n", tabulate(rows, narrow, disable_numparse=True))
        log.info("%s\n", textwrap.fill(f"{sheet.title}. {sheet.note}", _LINE))
    for paragraph in report.verdict:
        log.info("%s\n", textwrap.fill(paragraph, _LINE))
    for line in report.cautions:
        log.info("%s", textwrap.fill(f"Caution: {line}", _LINE, subsequent_indent="  "))
