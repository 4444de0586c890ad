"""A ranking's figures. Each defence has one look in all of them."""

from __future__ import annotations

import zlib
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from fedcaffe.methods.attacks.base import THREATS
from fedcaffe.ranking.names import THREAT_NAMES
from fedcaffe.ranking.sheets import RUINED, in_order, with_floors
from fedcaffe.ranking.standings import WITHSTOOD_UNDER, Standings
from fedcaffe.ranking.wording import attack_in_words
from fedcaffe.runs.report import figures
from fedcaffe.runs.report.figures import COLOURS, COLUMN, GREY, PAGE, legend_below, new_axes
from fedcaffe.runs.report.pages import Exhibit

Looks = Mapping[str, Mapping[str, Any]]
"""By defence, for those that the figures name."""

_NAMED = 6
_LEAST_SPAN = 4
"""Points of accuracy that an axis covers, so that noise does not look like a cost."""
_OWN_COLOUR, _PLAIN_COLOUR = 1, 6
_MARKERS = "osD^vP*X"
_THREAT_MARKS = {"blind": ("o", 0), "rule": ("s", 0), "updates": ("D", 1)}
"""A marker, and whether it is filled."""


def looks_of(own: Sequence[str], others: Sequence[str]) -> Looks:
    """A colour and a marker that follow the label, so that they are the same in most reports."""
    looks: dict[str, dict[str, Any]] = {}
    for label in dict.fromkeys([*own, *others]):
        wanted = zlib.crc32(label.encode())
        wanted = _OWN_COLOUR if label in own else _PLAIN_COLOUR if label == "mean" else wanted
        indices = [(wanted + step) % len(COLOURS) for step in range(len(COLOURS))]
        taken = [look["color"] for look in looks.values()]
        if label not in own and label != "mean":
            taken += [COLOURS[_OWN_COLOUR], COLOURS[_PLAIN_COLOUR]]
        index = next((each for each in indices if COLOURS[each] not in taken), indices[0])
        marker = _MARKERS[(index + len(looks) // len(COLOURS)) % len(_MARKERS)]
        looks[label] = {"color": COLOURS[index], "marker": marker}
    return looks


def exhibits(standings: Standings) -> Iterator[Exhibit]:
    met = {defence for defence, _ in standings.cells}
    own = [label for label in standings.own if label in standings.defences and label in met]
    leading = [each for each in [standings.defences[0], *standings.places] if each in met]
    leading = [each for each in dict.fromkeys(leading) if each not in own]
    looks = looks_of(own, leading[: max(_NAMED - len(own), 1)])
    if standings.places:
        caption = "The worst harm under each threat, from the best rank down."
        yield Exhibit("Overview", "threats", caption, _by_threat(standings, looks))
        caption = "Accuracy without an attack, against mean harm. The other defences are grey."
        yield Exhibit("Overview", "trade-off", caption, _trade_off(standings, looks))
    if standings.places and len(standings.striker_counts()) > 1:
        caption = f"The worst harm by number of strikers. Under {WITHSTOOD_UNDER:.0%} is withstood."
        yield Exhibit("Overview", "strikers", caption, _by_strikers(standings, looks))
    attacks = with_floors(
        standings, [a for a in standings.attacks if standings.attacks[a].does_harm]
    )
    attacks = [a for a in attacks if any(standings.has_harm(d, a) for d in standings.defences)]
    if attacks:
        caption = f"Harm in %, as a mean over seeds. {RUINED} marks a ruined model."
        yield Exhibit("Overview", "heat-map", caption, _heat_map(standings, attacks))
    for number, label in enumerate(standings.attacks, 1):
        is_shown = any((defence, label) in standings.cells for defence in looks)
        if is_shown and standings.attacks[label].kind != "floor":
            caption = "Means over seeds, from the attack's start. The other defences are grey."
            yield Exhibit("Curves", f"curves-{number}", caption, _curves(standings, label, looks))


def _by_threat(standings: Standings, looks: Looks) -> Figure:
    defences = list(standings.places)
    figure, axes = new_axes((COLUMN, 1 + 0.15 * len(defences)))
    colours = [looks[each]["color"] if each in looks else "#6B737C" for each in defences]
    harms = [[100 * standings.worst(d, t).harm for d in defences] for t in standings.threats]
    rows, handles = np.arange(len(defences)), {}
    axes.hlines(rows, harms[0], harms[-1], colors=colours, lw=0.7, zorder=1)
    for threat, values in zip(standings.threats, harms):
        marker, is_filled = _THREAT_MARKS[threat]
        faces, size = (colours, 7) if is_filled else ("white", 26)
        axes.scatter(
            values, rows, size, marker=marker, facecolors=faces, edgecolors=colours, lw=0.8
        )
        look = {"marker": marker, "facecolors": "k" if is_filled else "white", "edgecolors": "k"}
        handles[THREAT_NAMES[threat]] = axes.scatter([], [], size, lw=0.8, **look)
    axes.set_yticks(rows, [figures.shortened(standings.name(each)) for each in defences])
    axes.set(xlim=(-4, 104), ylim=(len(rows) - 0.4, -0.6), xlabel="Worst harm (%)")
    axes.axvline(100 * WITHSTOOD_UNDER, color=GREY, lw=0.7, ls="--", zorder=0)
    legend_below(figure, handles, columns=len(handles))
    return figure


def _trade_off(standings: Standings, looks: Looks) -> Figure:
    figure, axes = new_axes((COLUMN, 2.7))
    handles = {}
    for defence in in_order(standings, standings.complete):
        point = 100 * standings.scores(defence).mean(), 100 * standings.accuracy(defence)
        if defence in looks:
            handles[standings.name(defence)] = axes.scatter(*point, 22, zorder=3, **looks[defence])
        elif defence in standings.places:
            axes.scatter(*point, 12, color=GREY, lw=0)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, high - _LEAST_SPAN), high + 0.1)
    axes.set(xlim=(-4, 104), xlabel="Mean harm (%)", ylabel="Accuracy (%)")
    axes.grid(alpha=0.25)
    legend_below(figure, handles)
    return figure


def _by_strikers(standings: Standings, looks: Looks) -> Figure:
    threats, handles = standings.threats, {}
    figure, grid = new_axes((PAGE, 2.3), ncols=len(threats), squeeze=False, sharey=True)
    for axes, threat in zip(grid[0], threats):
        counts = standings.striker_counts(threat)
        for defence in standings.complete:
            harms = [100 * standings.worst(defence, threat, count).harm for count in counts]
            if defence in looks:
                (line,) = axes.plot(counts, harms, lw=1.2, ms=4, zorder=3, **looks[defence])
                handles[standings.name(defence)] = line
            elif defence in standings.places:
                axes.plot(counts, harms, color=GREY, lw=0.6, zorder=1)
        axes.axhline(100 * WITHSTOOD_UNDER, color="k", lw=0.5, ls="--", zorder=0)
        axes.set(xticks=counts, ylim=(-4, 104), xlabel=f"Strikers of {standings.cohort}")
        axes.set_title(THREAT_NAMES[threat].capitalize())
    grid[0, 0].set_ylabel("Worst harm (%)")
    legend_below(figure, handles)
    return figure


def _heat_map(standings: Standings, attacks: Sequence[str]) -> Figure:
    attacks = sorted(attacks, key=lambda label: THREATS.index(standings.attacks[label].threat))
    met = [d for d in standings.defences if any(standings.has_harm(d, a) for a in attacks)]
    defences, cells = in_order(standings, met), {}
    for row, defence in enumerate(defences):
        for column, attack in enumerate(attacks):
            if standings.has_harm(defence, attack):
                harm = float(standings.harms(defence, attack).mean())
                mark = RUINED if standings.is_ruined(defence, attack) else ""
                cells[row, column] = harm, f"{100 * harm:.0f}{mark}"
    columns = [attack_in_words(standings, label, with_threat=False) for label in attacks]
    figure = figures.shaded(list(map(standings.name, defences)), columns, cells)
    threats = [standings.attacks[label].threat for label in attacks]
    for threat in dict.fromkeys(threats):
        first, count = threats.index(threat), threats.count(threat)
        title = THREAT_NAMES[threat].capitalize().replace(" ", " " if count > 2 else "\n")
        figure.axes[0].text(first + (count - 1) / 2, -0.6, title, ha="center", va="bottom")
        if first:
            figure.axes[0].axvline(first - 0.5, color="k", lw=0.8)
    return figure


def _curves(standings: Standings, label: str, looks: Looks) -> Figure:
    attack, handles = standings.attacks[label], {}
    measure = "Attack success" if attack.kind == "backdoor" else "Accuracy"
    figure, axes = new_axes((COLUMN, 2.6))
    met = [each for each in standings.defences if (each, label) in standings.cells]
    for defence in in_order(standings, met):
        results = standings.cells[defence, label]
        curves = [
            r.success_curve if attack.kind == "backdoor" else r.accuracy_curve for r in results
        ]
        rounds = sorted(r for r in set(curves[0]).intersection(*curves) if r >= attack.start - 1)
        means = [100 * np.mean([curve[round] for curve in curves]) for round in rounds]
        if defence in looks:
            (line,) = axes.plot(rounds, means, lw=1.2, ms=3, zorder=3, **looks[defence])
            handles[standings.name(defence)] = line
        else:
            axes.plot(rounds, means, color=GREY, lw=0.6, zorder=1)
    figures.label_rounds(axes, measure, is_whole_range=attack.kind != "none")
    axes.set_title(figures.shortened(attack_in_words(standings, label), 52))
    legend_below(figure, handles)
    return figure
