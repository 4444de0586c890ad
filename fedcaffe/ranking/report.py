"""The page and the tables on which defences are ranked."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple

from tabulate import tabulate

from fedcaffe.ranking.results import write_results
from fedcaffe.ranking.standings import Standings
from fedcaffe.runs.files import write_atomically
from fedcaffe.runs.report import figures
from fedcaffe.runs.report.latex import latex
from fedcaffe.runs.report.pages import Exhibit, write_page

_NAMED_LINES = 4
_RANKING_NOTE = (
    "Harm is a backdoor's attack success, or the share of the defence's own accuracy that an "
    "untargeted attack takes. Accuracy is without an attack, and cost is its gap to the best. A "
    "defence with an empty cell has no rank."
)
_CELLS_NOTE = (
    "Attack success % {} (accuracy %), both when the attack ends. After the comma, the rounds "
    "until attack success is under 50%; ≥ means that a run ended first."
)
_ACCURACY_NOTE = "Accuracy % {}, when the attack ends."


class Sheet(NamedTuple):
    title: str
    rows: list[list[str]]
    labels: int
    """How many columns are text."""
    note: str


def write_ranking(
    title: str, standings: Standings, command: str, folder: Path, problems: Mapping[str, list[str]]
) -> Path:
    ranking, cells = standings.ranking(), standings.table()
    write_results(folder / "results.csv", standings.results())
    write_atomically(folder / "table.tex", f"{latex(ranking, 2)}\n{latex(cells, 1)}")
    write_atomically(folder / "table.md", as_markdown(standings))
    with figures.style():
        return write_page(
            "ranking.html",
            list(_exhibits(standings)),
            folder,
            title=title,
            sheets=_sheets(standings),
            own=standings.own,
            versions=_versions(standings),
            command=command,
            **problems,
        )


def as_markdown(standings: Standings) -> str:
    parts = ["# Defences against attacks", f"Run by {', '.join(_versions(standings))}."]
    for sheet in _sheets(standings):
        parts += [f"## {sheet.title}", _markdown(sheet.rows), _escaped(sheet.note)]
    return "\n\n".join(parts) + "\n"


def _versions(standings: Standings) -> list[str]:
    return sorted({f"fedcaffe {each.version} with {each.engine}" for each in standings.results()})


def _sheets(standings: Standings) -> list[Sheet]:
    seeds = sorted({result.seed for result in standings.results()})
    spread = f"± its standard deviation over seeds {', '.join(map(str, seeds))}"
    over = spread if len(seeds) > 1 else f"on seed {seeds[0]} alone"
    note = _CELLS_NOTE if "backdoor" in standings.attacks.values() else _ACCURACY_NOTE
    return [
        Sheet("Ranking", standings.ranking(), 2, " ".join([_RANKING_NOTE, *standings.gaps()])),
        Sheet("Every attack", standings.table(), 1, note.format(over)),
    ]


def _escaped(text: str) -> str:
    return re.sub(r"([\\|*`<\[]|\b_|_\b)", r"\\\1", text)


def _markdown(table: list[list[str]]) -> str:
    escaped = [list(map(_escaped, row)) for row in table]
    return tabulate(escaped, "firstrow", tablefmt="github", disable_numparse=True)


def _exhibits(standings: Standings) -> Iterator[Exhibit]:
    summaries = standings.summaries()
    for (_, attack), group in summaries.items():
        for each in group if standings.attacks[attack] != "backdoor" else ():
            each["attack_success"] = None
    heat_map = figures.heat_map(summaries, "when the attack ends")
    yield Exhibit("Overview", "heat-map", "Means over seeds.", heat_map)
    ranked = standings.ranked()
    if ranked:
        points = {each.defence: (each.harm, each.accuracy) for each in ranked}
        caption = "Unattacked accuracy against the worst harm. A line leads from a moved number."
        yield Exhibit("Overview", "trade-off", caption, figures.trade_off(points, standings.own))
    own = [name for name in standings.own if name in standings.defences]
    leading = [*own, standings.defences[0], *(each.defence for each in ranked)]
    named = list(dict.fromkeys(leading))[:_NAMED_LINES]
    for number, (attack, kind) in enumerate(standings.attacks.items(), 1):
        name, curve = "Accuracy", "accuracy_curve"
        if kind == "backdoor":
            name, curve = "Attack success", "success_curve"
        lines = {
            defence: [getattr(result, curve) for result in results]
            for (defence, against), results in standings.cells.items()
            if against == attack
        }
        front = {defence: lines.pop(defence) for defence in named if defence in lines}
        if front:
            figure = figures.overlaid(name, front, list(lines.values()), attack)
            caption = "Means over seeds. The other defences are grey."
            yield Exhibit("Curves", f"curves-{number}", caption, figure)
