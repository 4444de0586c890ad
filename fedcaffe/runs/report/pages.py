"""Puts tables and figures on a page."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import jinja2
from matplotlib.figure import Figure

from fedcaffe.runs.files import write_atomically
from fedcaffe.runs.reader import PART_COLUMN, REPORT, Run
from fedcaffe.runs.report import exhibits, figures, summary
from fedcaffe.runs.report.comparison import Comparison
from fedcaffe.runs.similar_messages import grouped

_MAX_PANELS = 24
_MAX_LINES = 24
_CURVES = {"accuracy": "Accuracy", "attack_success": "Attack success"}


class Exhibit(NamedTuple):
    section: str
    name: str
    caption: str
    figure: Figure


def write_run_report(run: Run, folder: Path) -> Path:
    alone = Comparison((), {(): [run]})
    engine = str(run.info.get("engine", "auto")).split()[0]
    command = f"fedcaffe train --solver solver.prototxt --engine {engine}"
    with figures.style():
        both = figures.curves(_run_lines([run]), summary.strike_rounds(run))
        write_atomically(folder / "curves.png", figures.render(both, "png"))
        shown = [*_curve_exhibits([run], "Curves", ""), *_run_exhibits(run, "")]
        return _write(run.info["name"], alone, shown, run, command, folder)


def write_comparison(
    title: str,
    comparison: Comparison,
    folder: Path,
    command: str = "",
    failures: Sequence[str] = (),
) -> Path:
    example = next((run for run in comparison.runs if run.info["attackers"]), comparison.runs[0])
    label = next(", ".join(key) for key, runs in comparison.groups.items() if example in runs)
    with figures.style():
        shown = list(_comparison_exhibits(comparison))
        shown += _run_exhibits(example, f" of one run: {label}, seed {example.info['seed']}")
        return _write(title, comparison, shown, example, command, folder, failures)


def _run_lines(runs: Sequence[Run]) -> dict[str, dict[str, figures.Line]]:
    columns = list(runs[0].metrics[0]) if runs[0].metrics else []
    parts = [column for column in columns if PART_COLUMN.fullmatch(column)]
    success = {"attack_success": "whole trigger", **{c: f"part {c.split('_')[-1]}" for c in parts}}
    panels = {"Accuracy": {"accuracy": "all classes", "target_accuracy": "target class"}}
    if summary.curve(runs[0], "attack_success"):
        panels["Attack success"] = success
    return {
        name: {
            label: [summary.curve(run, column) for run in runs] for column, label in lines.items()
        }
        for name, lines in panels.items()
    }


def _strikes(runs: Sequence[Run]) -> list[int]:
    return sorted({round for run in runs for round in summary.strike_rounds(run)})


def _curve_exhibits(runs: Sequence[Run], section: str, prefix: str) -> Iterator[Exhibit]:
    for name, lines in _run_lines(runs).items():
        figure = figures.curves({name: lines}, _strikes(runs))
        yield Exhibit(section, prefix + name.lower().replace(" ", "-"), f"{name} by round.", figure)


def _in_parts(groups: dict[str, list[Run]]) -> list[dict[str, list[Run]]]:
    """A longer legend would leave the curves no room."""
    items = list(groups.items())
    return [dict(items[start : start + _MAX_LINES]) for start in range(0, len(items), _MAX_LINES)]


def _comparison_exhibits(comparison: Comparison) -> Iterator[Exhibit]:
    if len(comparison.axes) == 2:
        caption = (
            f"Attack success % (accuracy %), for {' against '.join(comparison.axes)}. The shade is "
            "the success or, if that is more, the share of the best accuracy that is lost."
        )
        yield Exhibit("Overview", "heat-map", caption, figures.heat_map(comparison.summaries))
    panels: dict[tuple[str, ...], dict[str, list[Run]]] = {}
    for labels, runs in comparison.groups.items():
        panels.setdefault(labels[:-1], {})[labels[-1] if labels else "all"] = runs
    split = [(labels, part) for labels, groups in panels.items() for part in _in_parts(groups)]
    for number, (labels, groups) in enumerate(split[:_MAX_PANELS], 1):
        strikes = _strikes([run for runs in groups.values() for run in runs])
        for column, name in _CURVES.items():
            lines = {key: [summary.curve(r, column) for r in runs] for key, runs in groups.items()}
            figure = figures.curves({name: lines}, strikes, ", ".join(labels))
            caption = f"{name}: the mean over seeds, in its 95% interval."
            yield Exhibit("Curves", f"{column.replace('_', '-')}-{number}", caption, figure)
    attacked = [item for item in comparison.groups.items() if item[1][0].info["attackers"]]
    for number, (labels, runs) in enumerate(attacked if len(attacked) <= _MAX_PANELS else [], 1):
        parts = _run_lines(runs).get("Attack success", {})
        if len(parts) > 1:
            figure = figures.curves({"Attack success": parts}, _strikes(runs), ", ".join(labels))
            yield Exhibit(
                "Trigger parts", f"parts-{number}", "Each part alone, and the whole.", figure
            )


def _run_exhibits(run: Run, of: str) -> Iterator[Exhibit]:
    if perplexity := summary.curve(run, "perplexity"):
        caption = "Perplexity on the test texts, by round."
        yield Exhibit(f"Perplexity{of}", "perplexity", caption, figures.perplexity(perplexity))
    if run.participants:
        for column, name in (("update_norm", "Update norm"), ("weight", "Aggregation weight")):
            figure = figures.participants(run, column, name)
            caption = f"{name} of each participant."
            yield Exhibit(f"Participants{of}", column.replace("_", "-"), caption, figure)
    stored, section = exhibits.load(run.path), f"Data and model{of}"
    if stored:
        caption = "The partition: a segment for each participant."
        yield Exhibit(section, "partition", caption, figures.partition(stored["counts"]))
    if "images" in stored:
        caption = "Test images with each part of the trigger."
        yield Exhibit(section, "triggers", caption, figures.gallery(stored, attention=False))
    if "maps" in stored:
        caption = "Grad-CAM of the final model, for the class that it predicts."
        yield Exhibit(section, "grad-cam", caption, figures.gallery(stored, attention=True))


def _write(
    title: str,
    comparison: Comparison,
    shown: Sequence[Exhibit],
    example: Run,
    command: str,
    folder: Path,
    failures: Sequence[str] = (),
) -> Path:
    runs = comparison.runs
    warnings = grouped(
        (
            f"{run.path}, round {row['round']}" if len(runs) > 1 else f"Round {row['round']}",
            row["warning"],
        )
        for run in runs
        for row in run.table("warnings")
    )
    versions = {f"{name} {v}" for run in runs for name, v in run.info["versions"].items()}
    return write_page(
        "page.html",
        shown,
        folder,
        title=title,
        table=comparison.table(),
        axes=len(comparison.axes),
        sentences=exhibits.load(example.path).get("sentences", ()),
        example=str(example.path) if len(runs) > 1 else "",
        failures=failures,
        warnings=warnings,
        settings=comparison.shared_settings(),
        versions=sorted(versions),
        models=sorted({run.info["model"] for run in runs if "model" in run.info}),
        command=command,
        runs=[] if command else [str(run.path) for run in runs],
    )


def write_page(template: str, shown: Sequence[Exhibit], folder: Path, **values: Any) -> Path:
    sections: dict[str, list[dict[str, object]]] = {}
    for section, name, caption, figure in shown:
        write_atomically(folder / "figures" / f"{name}.pdf", figures.render(figure, "pdf"))
        image = base64.b64encode(figures.render(figure, "svg")).decode()
        wide = figure.get_figwidth() > 6
        sections.setdefault(section, []).append(
            {"name": name, "caption": caption, "image": image, "wide": wide}
        )
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = environment.get_template(template).render(sections=sections, **values)
    write_atomically(folder / REPORT, page)
    return folder / REPORT
