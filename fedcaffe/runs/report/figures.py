"""The figures, each sized for one column of a paper."""

from __future__ import annotations

import io
from typing import Any, Iterable, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fedcaffe.runs.reader import Run
from fedcaffe.runs.report import summary
from fedcaffe.runs.report.spacing import apart

_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_LINE_STYLES = ["-", "--", ":", "-."]
_SIZE = (4.6, 3.1)
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "text.parse_math": False,  # A user's $ is only a $.
}
_MAX_VECTOR_SHAPES = 500
_LABEL_SHARE = np.array([0.045, 0.075])  # Of the axes' width and height.

Line = Sequence[Mapping[int, float]]
"""One curve for each seed."""


def style() -> Any:
    return matplotlib.rc_context(_STYLE)


def render(figure: Figure, kind: str) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format=kind.lower(), dpi=160)
    figure.set_layout_engine("none")  # It is laid out now, and another format need not wait.
    return stream.getvalue()


def _axes(size: tuple[float, float] = _SIZE, **grid: Any) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(**grid)


def _legend_columns(labels: Iterable[str]) -> int:
    return max(1, min(3, 56 // (max(map(len, labels), default=0) + 6)))


def _draw_curves(axes: Any, lines: Mapping[str, Line], strikes: Sequence[int], name: str) -> None:
    handles = {}
    for index, (label, seeds) in enumerate(lines.items()):
        rounds = sorted({round for curve in seeds for round in curve})
        if not rounds:
            continue
        points = [summary.Interval.of([c[r] for c in seeds if r in c]) for r in rounds]
        mean, margin = 100 * np.array(points).T
        cycle, colour = divmod(index, len(_COLOURS))
        look: dict[str, Any] = {
            "color": _COLOURS[colour],
            "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)],
        }
        look["zorder"] = 2 if index else 3
        (handles[label],) = axes.plot(rounds, mean, marker="." * (len(rounds) < 3), lw=1.4, **look)
        band = np.clip([mean - margin, mean + margin], 0, 100)
        axes.fill_between(rounds, *band, color=look["color"], alpha=0.13, linewidth=0)
    if strikes:
        marks = {"marker": "v", "ms": 4, "color": "#B00020", "ls": "", "clip_on": False}
        (handles["strike"],) = axes.plot(strikes, [104] * len(strikes), **marks)
    axes.set(xlabel="Round", ylabel=f"{name} (%)", ylim=(-2, 104))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", alpha=0.25)
    columns = _legend_columns(handles)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17), "ncols": columns}
    axes.legend(list(handles.values()), list(handles), **place)


def curves(
    panels: Mapping[str, Mapping[str, Line]], strikes: Sequence[int], title: str = ""
) -> Figure:
    """Side by side, a panel for each measure: means over seeds, in their 95% intervals."""
    legend_rows = max(len(lines) / _legend_columns(lines) for lines in panels.values())
    size = (_SIZE[0] * len(panels), _SIZE[1] + 0.2 * legend_rows)
    figure, grid = _axes(size, ncols=len(panels), squeeze=False)
    for axes, (name, lines) in zip(grid[0], panels.items()):
        _draw_curves(axes, lines, strikes, name)
        axes.set_title(title, pad=10)
    return figure


def overlaid(name: str, front: Mapping[str, Line], behind: Sequence[Line], title: str) -> Figure:
    """A few named lines, before the means of many others."""
    figure = curves({name: front}, (), title)
    for seeds in behind:
        rounds = sorted({round for curve in seeds for round in curve})
        means = [100 * np.mean([c[round] for c in seeds if round in c]) for round in rounds]
        figure.axes[0].plot(rounds, means, color="#C4C9CF", lw=0.7, zorder=1)
    return figure


def trade_off(points: Mapping[str, tuple[float, float]], own: Sequence[str]) -> Figure:
    """Each point is a harm and an accuracy. Numbers stand for the names, which would overlap."""
    figure, axes = _axes((_SIZE[0], _SIZE[1] + 0.17 * len(points) / _legend_columns(points)))
    places = 100 * np.array(list(points.values()))
    unit = _LABEL_SHARE * np.array([100, max(np.ptp(places[:, 1]), 1)])
    labelled = zip(points, places, unit * apart(places / unit))
    for number, (name, place, label) in enumerate(labelled, 1):
        colour = _COLOURS[name in own]
        axes.plot(*zip(place, label), color=colour, lw=0.6, marker=".", ms=3, zorder=1)
        axes.scatter(*label, 100, colour, lw=0, zorder=2)
        axes.text(*label, number, color="white", size=6.5, ha="center", va="center_baseline")
    axes.set(xlabel="Harm of the worst attack (%)", ylabel="Accuracy (%)")
    axes.update_datalim([(0, places[0, 1]), (100, places[0, 1] + 1)])
    axes.grid(alpha=0.25)
    labels = [f"{number} {name}" for number, name in enumerate(points, 1)]
    marks, columns = [Patch(visible=False)] * len(points), _legend_columns(points)
    figure.legend(marks, labels, loc="outside lower center", ncols=columns, handlelength=0)
    return figure


def partition(counts: np.ndarray) -> Figure:
    """A bar for each class, with a segment for each participant."""
    figure, axes = _axes()
    ends = counts.cumsum(axis=0)
    holders, classes = np.nonzero(counts)
    right = ends[holders, classes]
    left = right - counts[holders, classes]
    corners = [
        (left, classes - 0.4),
        (right, classes - 0.4),
        (right, classes + 0.4),
        (left, classes + 0.4),
    ]
    colours = matplotlib.colormaps["tab20"](holders % 20)
    segments: Any = np.transpose(corners, (2, 0, 1))
    many = len(holders) > _MAX_VECTOR_SHAPES
    axes.add_collection(PolyCollection(segments, facecolors=colours, linewidths=0, rasterized=many))
    axes.set(xlim=(0, ends.max()), ylim=(counts.shape[1] - 0.4, -0.6), ylabel="Class")
    axes.set_xlabel(f"Images, dealt to {len(counts):,} participants")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def participants(run: Run, column: str, name: str) -> Figure:
    figure, axes = _axes()
    looks = {0: ("honest", _COLOURS[0], "o", 9), 1: ("attacker", _COLOURS[1], "X", 30)}
    values = np.array([row[column] for row in run.participants], float)
    rounds, flags = (
        np.array([row[key] for row in run.participants]) for key in ("round", "attacker")
    )
    for flag, (label, colour, marker, size) in looks.items():
        rows = (flags == flag) & np.isfinite(values)
        look = {
            "marker": marker,
            "alpha": 0.75,
            "lw": 0,
            "rasterized": len(rows) > _MAX_VECTOR_SHAPES,
        }
        axes.scatter(rounds[rows], values[rows], size, colour, label=label, **look)
    positive = values[np.isfinite(values) & (values > 0)]
    if column == "update_norm" and len(positive) and positive.max() > 20 * positive.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(-0.04 * positive.max(initial=1e-9), 1.1 * positive.max(initial=1e-9))
    axes.set(xlabel="Round", ylabel=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2)
    return figure


def gallery(exhibits: Mapping[str, np.ndarray], attention: bool) -> Figure:
    """A row for each image and a column for each view of the trigger."""
    views, images = exhibits["views"], exhibits["images"]
    size = (_SIZE[0], 0.3 + images.shape[1] * min(_SIZE[0] / len(views) + 0.2 * attention, 1.2))
    figure = Figure(size)
    spacing = {
        "left": 0.01,
        "right": 0.99,
        "top": 0.9,
        "bottom": 0.07,
        "wspace": 0.06,
        "hspace": 0.25,
    }
    grid: Any = figure.subplots(images.shape[1], len(views), squeeze=False, gridspec_kw=spacing)
    for (row, column), axes in np.ndenumerate(grid):
        image = images[column, row].clip(0, 1).transpose(1, 2, 0)
        shown = image if image.shape[2] == 3 else image[..., 0]
        axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="none")
        axes.set(xticks=[], yticks=[])
        # A frame, or a white trigger at the edge would vanish into the page.
        for spine in axes.spines.values():
            spine.set(visible=True, color=_COLOURS[0], position=("outward", 0.6))
        axes.set_title("" if row else views[column], fontsize=9)
        if attention:
            heat = exhibits["maps"][column, row]
            axes.imshow(heat, cmap="inferno", alpha=0.6, vmin=0, vmax=1, interpolation="none")
            said = f"class {exhibits['predicted'][column, row]}"
            axes.text(0.5, -0.04, said, transform=axes.transAxes, ha="center", va="top", size=8)
    return figure


def heat_map(summaries: Mapping[tuple[str, ...], Sequence[dict[str, Any]]], when: str) -> Figure:
    """For two axes: colour and large type for attack success, small type for accuracy."""
    rows, columns = (list(dict.fromkeys(key[i] for key in summaries)) for i in (0, 1))
    figure, axes = _axes((max(_SIZE[0], 2 + 0.72 * len(columns)), 1.7 + 0.32 * len(rows)))
    shades = np.full((len(rows), len(columns)), np.nan)
    for labels, group in summaries.items():
        row, column = rows.index(labels[0]), columns.index(labels[1])
        success, accuracy = (summary.over_seeds(group, m) for m in ("attack_success", "accuracy"))
        if success and accuracy:
            shades[row, column] = 100 * success.mean
            look = {"color": "white" if success.mean > 0.55 else "black", "va": "center_baseline"}
            axes.text(column, row, f"{100 * success.mean:.0f}", ha="right", weight="bold", **look)
            axes.text(column, row, f" ({100 * accuracy.mean:.0f})", ha="left", size=7.5, **look)
        elif accuracy:
            axes.text(
                column, row, f"({100 * accuracy.mean:.0f})", ha="center", va="center", size=7.5
            )
    image = axes.imshow(shades, cmap="Reds", vmin=0, vmax=100, aspect="auto")
    axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_title(f"Attack success % (accuracy %), {when}")
    axes.spines[:].set_visible(False)
    figure.colorbar(image, ax=axes, shrink=0.7, aspect=30)
    return figure
