"""The page and the tables on which defences are ranked."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

from tabulate import tabulate

from fedcaffe.ranking.cautions import cautions
from fedcaffe.ranking.figures import exhibits
from fedcaffe.ranking.results import Result, write_results
from fedcaffe.ranking.sheets import Sheet, sheets
from fedcaffe.ranking.standings import Standings
from fedcaffe.ranking.verdict import verdict
from fedcaffe.runs.files import write_atomically
from fedcaffe.runs.report import figures
from fedcaffe.runs.report.latex import captioned
from fedcaffe.runs.report.pages import Exhibit, write_page


class Report(NamedTuple):
    """All that a report says."""

    verdict: Sequence[str]
    cautions: Sequence[str]
    sheets: Sequence[Sheet]
    exhibits: Callable[[], Iterable[Exhibit]]
    results: Sequence[Result]
    name: Callable[[str], str]
    own: Sequence[str]

    @property
    def versions(self) -> list[str]:
        return sorted({f"fedcaffe {each.version} with {each.engine}" for each in self.results})


def report_of(standings: Standings) -> Report:
    return Report(
        verdict=verdict(standings),
        cautions=cautions(standings),
        sheets=sheets(standings),
        exhibits=lambda: exhibits(standings),
        results=standings.results(),
        name=standings.name,
        own=standings.own,
    )


def write_report(
    title: str, report: Report, command: str, folder: Path, problems: Mapping[str, Any]
) -> Path:
    write_results(folder / "results.csv", report.results)
    tables = [
        captioned(sheet.table(report.name), sheet.labels, f"{sheet.title}. {sheet.note}", number)
        for number, sheet in enumerate(report.sheets, 1)
    ]
    write_atomically(folder / "table.tex", "\n".join(tables))
    write_atomically(folder / "table.md", as_markdown(report))
    with figures.style():
        return write_page(
            "ranking.html",
            list(report.exhibits()),
            folder,
            title=title,
            report=report,
            versions=report.versions,
            command=command,
            **problems,
        )


def as_markdown(report: Report, with_details: bool = True) -> str:
    parts = ["# Defences against attacks", f"Run by {', '.join(report.versions)}."]
    parts += map(_escaped, report.verdict)
    if report.cautions:
        listed = "\n".join(f"- {_escaped(line)}" for line in report.cautions)
        parts += ["## These figures may be too kind", listed]
    for sheet in (each for each in report.sheets if with_details or not each.is_detail):
        table = _markdown(sheet.table(report.name))
        parts += [f"## {_escaped(sheet.title)}", table, _escaped(sheet.note)]
    return "\n\n".join(parts) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"([\\|*`<\[]|\b_|_\b)", r"\\\1", text)


def _markdown(table: list[list[str]]) -> str:
    escaped = [list(map(_escaped, row)) for row in table]
    return tabulate(escaped, "firstrow", tablefmt="github", disable_numparse=True)
