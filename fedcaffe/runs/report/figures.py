"""The figures, each sized for one column of a paper."""

from __future__ import annotations

import io
from typing import Any, Iterable, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from fedcaffe.runs.reader import Run
from fedcaffe.runs.report import summary

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#7A5195"]
GREY = "#C4C9CF"
COLUMN, PAGE = 3.4, 7.0
"""The widths of a two-column paper, in inches."""
_LINE_STYLES = ["-", "--", ":", "-."]
_SIZE = (COLUMN, 2.3)
_LETTER = 0.06
_WARMUP_SHARE = 0.3
"""The most of a plot's width that the rounds before the first strike may take."""
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "text.parse_math": False,  # A user's $ is only a $.
}
_MAX_VECTOR_SHAPES = 500

Line = Sequence[Mapping[int, float]]
"""One curve for each seed."""


def style() -> Any:
    return matplotlib.rc_context(_STYLE)


def render(figure: Figure, kind: str) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format=kind.lower(), dpi=220)
    figure.set_layout_engine("none")  # It is laid out now, and another format need not wait.
    return stream.getvalue()


def new_axes(size: tuple[float, float] = _SIZE, **grid: Any) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(**grid)


def shortened(label: str, most: int = 32) -> str:
    """Without its middle, if it would crowd out the plot. The tables have it whole."""
    return label if len(label) <= most else f"{label[: most // 2]}…{label[1 - most // 2 :]}"


def _legend_columns(labels: Iterable[str], width: float) -> int:
    longest = max(map(len, labels), default=0)
    return max(1, int(width / _LETTER) // (longest + 7))


def legend_below(figure: Figure, handles: Mapping[str, Any], columns: int | None = None) -> None:
    labels = [shortened(label, 48) for label in handles]
    columns = columns or _legend_columns(labels, figure.get_figwidth())
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=columns)


def label_rounds(axes: Any, measure: str, is_whole_range: bool = True) -> None:
    axes.set(xlabel="Round", ylabel=f"{measure} (%)")
    if is_whole_range:
        axes.set_ylim(-2, 104)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", alpha=0.25)


def _draw_curves(axes: Any, lines: Mapping[str, Line], strikes: Sequence[int], name: str) -> None:
    handles = {}
    for index, (label, seeds) in enumerate(lines.items()):
        rounds = sorted({round for curve in seeds for round in curve})
        if not rounds:
            continue
        points = [summary.Interval.of([c[r] for c in seeds if r in c]) for r in rounds]
        mean, margin = 100 * np.array(points).T
        cycle, colour = divmod(index, len(COLOURS))
        look: dict[str, Any] = {
            "color": COLOURS[colour],
            "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)],
        }
        look["zorder"] = 2 if index else 3
        (handles[label],) = axes.plot(rounds, mean, marker="." * (len(rounds) < 3), lw=1.4, **look)
        band = np.clip([mean - margin, mean + margin], 0, 100)
        axes.fill_between(rounds, *band, color=look["color"], alpha=0.13, linewidth=0)
    if strikes:
        marks = {"marker": "v", "ms": 4, "color": "#B00020", "ls": "", "clip_on": False}
        (handles["strike"],) = axes.plot(strikes, [104] * len(strikes), **marks)
        _skip_warmup(axes, strikes[0])
    label_rounds(axes, name)
    labels = [shortened(label, 48) for label in handles]
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.22)}
    axes.legend(
        list(handles.values()), labels, ncols=_legend_columns(labels, COLUMN - 0.5), **place
    )


def _skip_warmup(axes: Any, first_strike: int) -> None:
    """Where the rounds before the first strike would fill the plot, show only the last of them."""
    first, last = axes.dataLim.intervalx
    attacked = last - first_strike + 1
    if attacked > 2 and first_strike - 1 - first > _WARMUP_SHARE * (last - first):
        axes.set_xlim(first_strike - 1 - attacked / 10, last + attacked / 40)


def curves(
    panels: Mapping[str, Mapping[str, Line]], strikes: Sequence[int], title: str = ""
) -> Figure:
    """Side by side, a panel for each measure: means over seeds, in their 95% intervals."""
    legend_rows = max(
        len(lines) / _legend_columns(lines, COLUMN - 0.5) for lines in panels.values()
    )
    size = (_SIZE[0] * len(panels), _SIZE[1] + 0.16 * legend_rows)
    figure, grid = new_axes(size, ncols=len(panels), squeeze=False)
    for axes, (name, lines) in zip(grid[0], panels.items()):
        _draw_curves(axes, lines, strikes, name)
        axes.set_title(shortened(title, 52), pad=10)
    return figure


def perplexity(curve: Mapping[int, float]) -> Figure:
    figure, axes = new_axes()
    finite = {round: value for round, value in curve.items() if np.isfinite(value)}
    axes.plot(list(finite), list(finite.values()), marker=".", lw=1.4, color=COLOURS[0])
    label_rounds(axes, "", is_whole_range=False)
    axes.set(ylabel="Perplexity", yscale="log" if finite else "linear")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.5)))
    return figure


def partition(counts: np.ndarray) -> Figure:
    """A bar for each class, with a segment for each participant."""
    figure, axes = new_axes()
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
    figure, axes = new_axes()
    looks = {0: ("honest", COLOURS[0], "o", 9), 1: ("attacker", COLOURS[1], "X", 30)}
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
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2)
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
            spine.set(visible=True, color=COLOURS[0], position=("outward", 0.6))
        axes.set_title("" if row else views[column], fontsize=8)
        if attention:
            heat = exhibits["maps"][column, row]
            axes.imshow(heat, cmap="inferno", alpha=0.6, vmin=0, vmax=1, interpolation="none")
            said = f"class {exhibits['predicted'][column, row]}"
            axes.text(0.5, -0.04, said, transform=axes.transAxes, ha="center", va="top", size=7)
    return figure


def heat_map(summaries: Mapping[tuple[str, ...], Sequence[dict[str, Any]]]) -> Figure:
    """Attack success (accuracy) on two axes. A ruined model is as dark as a backdoored one."""
    rows, columns = (list(dict.fromkeys(key[i] for key in summaries)) for i in (0, 1))
    accuracies = {
        key: summary.over_seeds(group, "end_accuracy") for key, group in summaries.items()
    }
    known = {key: accuracy.mean for key, accuracy in accuracies.items() if accuracy}
    cells = {}
    for (row, column), accuracy in known.items():
        success = summary.over_seeds(summaries[row, column], "end_attack_success")
        harm, text = 1 - accuracy / (max(known.values()) or 1), f"({100 * accuracy:.0f})"
        if success:
            harm, text = max(harm, success.mean), f"{100 * success.mean:.0f} {text}"
        cells[rows.index(row), columns.index(column)] = harm, text
    return shaded(rows, columns, cells)


def shaded(
    rows: Sequence[str], columns: Sequence[str], cells: Mapping[tuple[int, int], tuple[float, str]]
) -> Figure:
    """A grid of texts, each on the shade of its harm. A cell without a result is grey."""
    rows, columns = [shortened(each) for each in rows], [shortened(each, 48) for each in columns]
    letters = max((len(text) for _, text in cells.values()), default=1)
    width = 0.6 + _LETTER * max(map(len, rows)) + (0.08 + _LETTER * letters) * len(columns)
    width = COLUMN if width <= COLUMN else max(width, PAGE)
    height = 0.4 + 0.8 * _LETTER * max(map(len, columns)) + 0.17 * max(len(rows), 5)
    figure, axes = new_axes((width, height))
    shades = np.full((len(rows), len(columns)), np.nan)
    for (row, column), (harm, text) in cells.items():
        shades[row, column] = 100 * harm
        colour = "white" if harm > 0.55 else "black"
        axes.text(column, row, text, color=colour, size=7, ha="center", va="center_baseline")
    axes.set_facecolor(GREY)
    image = axes.imshow(shades, cmap="Reds", vmin=0, vmax=100, aspect="auto", interpolation="none")
    axes.set_xticks(range(len(columns)), columns, rotation=50, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    axes.spines[:].set_visible(False)
    figure.colorbar(image, ax=axes, aspect=30, pad=0.02, label="Harm (%)")
    return figure
