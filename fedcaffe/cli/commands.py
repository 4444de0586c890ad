"""What each subcommand does. Its docstring is its help. Slow imports wait until they are needed."""

from __future__ import annotations

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fedcaffe.cli import overview
from fedcaffe.config import presets
from fedcaffe.config.formats import INFO
from fedcaffe.config.overrides import parse_assignments
from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.launch import driver, repairing, scoring
from fedcaffe.launch import export as exporting
from fedcaffe.launch import replay as replaying
from fedcaffe.launch.sweeps import sweep as sweeping
from fedcaffe.launch.sweeps.stored import MARK, RANK_MARK
from fedcaffe.nets import resnet as resnets
from fedcaffe.nets.spec import require
from fedcaffe.ranking import rank as ranking
from fedcaffe.ranking.request import label_of
from fedcaffe.runs.files import csv_bytes, default_folder, is_vacant, write_atomically
from fedcaffe.runs.reader import Run
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from layers.loading.yaml_text import parse_yaml

log = logging.getLogger("fedcaffe")
_NOT_PASSED = ("run", "set", "trust_code", "given")


def _arguments(options: Namespace) -> dict[str, Any]:
    """The flags, for the function of the command's name."""
    flags = {key: value for key, value in vars(options).items() if key not in _NOT_PASSED}
    return {**flags, "settings": parse_assignments(options.set)}


def train(options: Namespace) -> None:
    """Run a federated experiment."""
    driver.train(**_arguments(options))


def evaluate(options: Namespace) -> None:
    """Score a run's model, or a weights file, again."""
    arguments = _arguments(options)
    scores = scoring.evaluate(arguments.pop("folder"), **arguments)
    print(tabulate(scores.items(), tablefmt="plain", floatfmt=".4f", missingval="-"))


def repair(options: Namespace) -> None:
    """Repair a run's model with the server's root set, into a new folder."""
    arguments = _arguments(options)
    rows = repairing.repair(arguments.pop("folder"), **arguments)
    print(tabulate(rows, "keys", floatfmt=".4f", missingval="-"))


def _simulation(options: Namespace) -> Simulation:
    flags = {key: getattr(options, key) for key in ("weights", "rounds", "seed")}
    settings = driver.with_shortcuts(parse_assignments(options.set), **flags)
    files = options.solver, options.params
    project = read_project(*files, settings, options.data, options.train_warmup)
    with Engine(options.engine, workers=getattr(options, "workers", None)) as engine:
        return prepare(project, engine)


def check(options: Namespace) -> None:
    """Check an experiment without training, and print its shapes and settings."""
    simulation = _simulation(options)
    print(overview.simulation_summary(simulation), "", *simulation.notices(), sep="\n")
    for warning in simulation.warnings():
        log.warning(warning)
    print("All checks passed.")


def init(options: Namespace) -> None:
    """Copy a preset or a sweep out for editing."""
    folder = Path(options.folder or options.preset)
    presets.copy_out(options.preset, folder)
    sweep_file = folder / f"{options.preset}.yaml"
    then = (
        f"sweep {sweep_file}" if sweep_file.exists() else f"train --solver {folder}/solver.prototxt"
    )
    print(f"Copied to {folder}. Run it with: fedcaffe {then}")


def partition(options: Namespace) -> None:
    """Print who holds which images, and draw it."""
    plot = Path(options.plot) if options.plot else None
    require(not plot or plot.suffix.lower() in (".pdf", ".png"), f"{plot}: must be .pdf or .png")
    simulation = _simulation(options)
    with simulation.project.code:
        counts = simulation.class_counts()
    print(overview.partition_table(counts, simulation.source.names))
    if plot:
        from fedcaffe.runs.report import figures

        with figures.style():
            write_atomically(plot, figures.render(figures.partition(counts), plot.suffix[1:]))


def sweep(options: Namespace) -> None:
    """Run a grid of settings over several seeds."""
    sweeping.sweep(**_arguments(options))


def rank(options: Namespace) -> None:
    """Rank a defence or an attack among a table's stored results, or fill the table."""
    arguments = _arguments(options)
    for axis in ("defence", "attack"):
        methods = [_method(text, axis) for text in arguments[axis]]
        arguments[axis] = {label_of(method): method for method in methods}
    arguments["baselines"] = [_method(text, "baseline") for text in arguments.pop("baseline")]
    arguments["vary"] = parse_assignments([options.vary], "--vary") if options.vary else None
    ranking.rank(**arguments)


def _method(text: str, flag: str) -> Any:
    """A name, or else a list or a name with options, in YAML."""
    return parse_yaml(text, f"--{flag}") if text.startswith(("[", "{")) else text


def report(options: Namespace) -> None:
    """Compare runs on one page."""
    from fedcaffe.runs.report import comparison, pages

    runs = []
    for path in map(Path, options.runs):
        inside = [] if (path / INFO).is_file() else sorted(path.rglob(INFO))
        runs += [Run(file.parent) for file in inside] or [Run(path)]
    folder = Path(options.out) if options.out else default_folder("report", resume=False)
    is_other = any((folder / name).exists() for name in (INFO, MARK, RANK_MARK))
    require(not is_other, f"{folder}: its own report would be overwritten; give another --out")
    print(pages.write_comparison("Comparison", comparison.of_any(runs), folder))


def replay(options: Namespace) -> None:
    """Show a run's saved updates to another defence."""
    require(not options.out or is_vacant(Path(options.out)), f"{options.out}: is not empty")
    with Engine(options.engine, workers=1) as engine:
        settings = parse_assignments(options.set)
        tables = replaying.replay(Run(options.folder), settings, engine, options.data)
    print(tabulate(tables["defence"], "firstrow", floatfmt=".3f", missingval="-"))
    for name, rows in tables.items() if options.out else ():
        write_atomically(Path(options.out, f"{name}.csv"), csv_bytes(rows))


def export(options: Namespace) -> None:
    """Write a run's model as a PyTorch state dict."""
    for flag in ("engine", "data"):
        if getattr(options, flag) not in (None, "auto"):
            log.warning("--%s has no effect: export reads the run's weights alone", flag)
    exporting.export(Path(options.folder), Path(options.file), options.half)


def resnet(options: Namespace) -> None:
    """Print a ResNet's prototxt."""
    print(resnets.resnet(options.depth, options.style, options.deploy), end="")


def list_(options: Namespace) -> None:
    """Print every preset, defence, attack and setting."""
    print(overview.settings_reference(), end="")
