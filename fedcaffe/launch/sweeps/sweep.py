"""Runs a sweep: checks every cell, trains shared warm-ups once, then finishes each run."""

from __future__ import annotations

import json
import logging
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Sized

from fedcaffe.config.formats import INFO
from fedcaffe.config.from_python import plain
from fedcaffe.config.overrides import as_flags
from fedcaffe.config.project import Data, data_name
from fedcaffe.config.recorded import recorded_in
from fedcaffe.config.roles import Role, only
from fedcaffe.engines.engine import Engine, choose_kind, parse_gpus
from fedcaffe.errors import RunError
from fedcaffe.launch.driver import with_shortcuts
from fedcaffe.launch.study import Study
from fedcaffe.launch.sweeps.cluster import RayExecutor
from fedcaffe.launch.sweeps.grid import Cell, Grid, read_sweep
from fedcaffe.launch.sweeps.jobs import Executor, Job, LocalExecutor
from fedcaffe.launch.sweeps.progress import Bar, OnFinished, run_jobs, with_progress
from fedcaffe.launch.sweeps.stored import MARK, Sweep
from fedcaffe.nets.spec import require
from fedcaffe.runs.files import default_folder, is_vacant, locked, write_atomically
from fedcaffe.runs.reader import Run
from fedcaffe.runs.resolved import flat_settings
from fedcaffe.runs.resuming import check_resume, refuse_lost_protocol
from fedcaffe.runs.similar_messages import grouped
from fedcaffe.runs.writer import open_run
from fedcaffe.simulation.prepared.fitting import NEEDS_FIXED_COHORT
from fedcaffe.simulation.prepared.resources import needs, worker_count
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from layers.data import datasets
from layers.loading.settings import InputError
from layers.user_code.trust import trusting

log = logging.getLogger("fedcaffe")

_MOST_SHARING = 200  # Each run that shares a warm-up holds a file open.


class Means(NamedTuple):
    """What the runs run on."""

    engine: str
    gpus: Sequence[int] | None
    workers: int | None
    ray: str | None


def sweep(
    file: str | Path | None = None,
    *,
    grid: Mapping[str, Any] | None = None,
    solver: str | Path | None = None,
    seeds: Sequence[int] | None = None,
    engine: str = "auto",
    gpu: str | int | Sequence[int] | None = None,
    workers: int | None = None,
    data: Data = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    ray: str | None = None,
    model: Any = None,
    defence: Any = None,
    attack: Any = None,
    client: Any = None,
    repair: Any = None,
    trust_code: bool = False,
) -> Sweep:
    """Run `fedcaffe sweep`. `grid` is a sweep file's, and needs no file.

    As in `train`, a plug-in may be a class or an instance, in `grid` too.
    """
    # Matplotlib is slow to import, and workers never need it.
    from fedcaffe.launch.sweeps.results import write_results

    given: dict[str, Any] = {"solver": solver, "seeds": seeds, "grid": grid}
    methods = {"defence": defence, "attack": attack, "client": client, "repair": repair}
    given["settings"] = with_shortcuts(settings, model=model, **methods)
    read = read_sweep(file, **plain(given))
    folder = default_folder(read.name, resume) if out is None else Path(out)
    means = Means(engine, parse_gpus(gpu), workers, ray)
    with trusting(trust_code):
        cells = applicable_cells(read, data)
    running = finished(read, cells, folder.absolute(), data, resume, means)
    with datasets.remembering(), trusting(trust_code), running as failures:
        log.info("Writing the report")
        command = _command(read, data, choose_kind(engine).name)
        report = write_results(read, cells, folder.absolute(), failures, command)
    if report:
        log.info("Report: %s", report)
    require_no_failures(failures, len(cells))
    return Sweep(folder)


def applicable_cells(grid: Grid, data: Data) -> list[Cell]:
    """The grid's cells, but for those of a table whose defence cannot work under its protocol."""
    cells = grid.cells()
    if not grid.is_table:
        return cells
    one_each = {cell.labels: cell for cell in cells}
    left_out = [labels for labels, cell in one_each.items() if grid.is_inapplicable(cell, data)]
    for defence in dict.fromkeys(labels[0] for labels in left_out):
        log.warning("%s is not applicable: %s", defence, NEEDS_FIXED_COHORT)
    kept = [cell for cell in cells if cell.labels not in left_out]
    return kept or cells  # With nothing left, the first cell is refused by name.


def require_no_failures(failures: Sized, count: int) -> None:
    if failures:
        raise RunError(
            f"{len(failures)} of {count} runs failed; --resume tries them again. After a change to "
            "your code, give another --out instead"
        )


@contextmanager
def finished(
    grid: Grid,
    cells: Sequence[Cell],
    folder: Path,
    data: Data,
    resume: bool,
    means: Means,
    on_finished: OnFinished | None = None,
    on_warmed_up: OnFinished | None = None,
) -> Iterator[dict[Path, str]]:
    """Runs the cells, and gives the failures while it still holds the folder."""
    engine, gpus, workers, ray = means
    is_sweep = (folder / MARK).is_file()
    require(resume or not is_sweep, f"{folder}: holds a sweep; add --resume, or give another --out")
    require(is_sweep or is_vacant(folder), f"{folder}: is not empty; give another --out")
    require(workers is None or workers > 0, f"workers must be at least 1, not {workers}")
    with Engine(engine, gpus, workers=1) as checker:
        simulations = {
            folder / cell.folder: _checked(grid, cell, folder, data, checker)
            for cell in with_progress(cells, "Checking")
        }
        found = (
            (str(c), w)
            for c, simulation in zip(cells, simulations.values())
            for w in simulation.warnings()
        )
        for line in grouped(found):
            log.warning(line)
        executor = _executor(list(simulations.values()), checker, workers, ray)
    with closing(executor), locked(folder):
        _refuse_changed_runs(simulations)
        write_atomically(folder / MARK, json.dumps(grid.file.model_dump(), indent=1, default=str))
        yield _run_all(simulations, executor, on_finished, on_warmed_up)


def _refuse_changed_runs(simulations: dict[Path, Simulation]) -> None:
    """Before any folder is touched, so that a refusal leaves the whole sweep as it was."""
    begun = [folder for folder in simulations if (folder / INFO).is_file()]
    for folder in with_progress(begun, "Reading") if begun else ():
        check_resume(simulations[folder], folder)


def _checked(grid: Grid, cell: Cell, folder: Path, data: Data, engine: Engine) -> Simulation:
    own = folder / cell.folder
    # A new seed keeps the options of the seeds that it is averaged with.
    others = (recorded_in(other, resumes=False) for other in sorted(own.parent.glob("seed-*")))
    recorded = recorded_in(own) or next(filter(None, others), None)
    try:
        project = grid.project(cell, data, recorded)
        refuse_lost_protocol(project, own)
        return prepare(project, engine)
    except InputError as error:
        raise InputError(f"{grid.path or grid.name} ({cell}): {error}") from error


def _executor(
    simulations: list[Simulation], engine: Engine, workers: int | None, ray: str | None
) -> Executor:
    if ray is not None:
        one_each = all(len(set(simulation.checksums().values())) == 1 for simulation in simulations)
        require(one_each, "--ray needs the same data set in both phases")
        data = {
            simulation.source.dataset.checksum: simulation.source.dataset
            for simulation in simulations
        }
        if workers is not None:
            log.warning(
                "--workers has no effect with --ray, which runs as many as the cluster fits"
            )
        memory = max(
            sum(needs(simulation.workload, simulation.experiment)) for simulation in simulations
        )
        saved = max(map(_saved_bytes, simulations))
        return RayExecutor(ray, engine.kind, engine.gpus, data, memory, saved)
    engine.open(simulations[0].workload)  # It finds the GPUs, and refuses one that is missing.
    gpus = engine.gpus or []
    counts = [
        worker_count(s.workload, s.experiment, workers, gpus, whole_runs=True) for s in simulations
    ]
    return LocalExecutor(engine.name, gpus, min(counts))


def _saved_bytes(simulation: Simulation) -> int:
    """The most that a round adds to a run's folder, its rows aside."""
    experiment = simulation.experiment
    vectors = (2 * experiment.cohort_size + 2) * experiment.save_updates
    return 4 * simulation.workload.layout.size * (vectors + bool(experiment.save_rounds))


def _command(grid: Grid, data: Data, engine: str) -> list[str]:
    file = grid.file
    words = [
        "fedcaffe",
        "sweep",
        grid.name if grid.is_shipped else str(grid.path or MARK),
        "--engine",
        engine,
    ]
    words += ["--seeds", *map(str, file.seeds)]
    words += ["--solver", file.solver] if file.solver else []
    words += ["--data", data_name(data)] if data else []
    return words + as_flags(grid.overrides)


def _warmup_key(simulation: Simulation) -> str:
    """The same for runs whose clean opening rounds train alike."""
    kept = only(flat_settings(simulation.project), Role.SEED, Role.TRAINING)
    # Users' layers and partitions shape the warm-up too, and are found through these folders.
    return json.dumps([kept, simulation.checksums(), simulation.project.code.folders], default=str)


def _run_all(
    simulations: dict[Path, Simulation],
    executor: Executor,
    on_finished: OnFinished | None,
    on_warmed_up: OnFinished | None,
) -> dict[Path, str]:
    sharing: dict[tuple[str, int], list[Path]] = {}
    reached: dict[Path, int] = {}
    for folder, simulation in with_progress(simulations.items(), "Setting up"):
        with open_run(simulation, folder, resume=True) as writer:
            experiment = simulation.experiment
            shared = min(experiment.warmup.rounds, experiment.rounds)
            reached[folder] = max(writer.round, simulation.start.round)
            if reached[folder] < shared:
                sharing.setdefault((_warmup_key(simulation), shared), []).append(folder)
    warmups: dict[Job, range] = {}
    for (_, until), group in sharing.items():
        for start in range(0, len(group) - 1, _MOST_SHARING):
            folders = group[start : start + _MOST_SHARING]
            first = min(reached[folder] for folder in folders) + 1
            warmups[_job(simulations, folders, until)] = range(first, until + 1)
            reached.update(dict.fromkeys(folders, until))
    runs: dict[Job, range] = {}
    for folder, simulation in simulations.items():
        if not Run(folder).finished:
            rounds = range(reached[folder] + 1, simulation.experiment.rounds + 1)
            runs[_job(simulations, [folder])] = rounds
        elif on_finished:
            on_finished(folder)
    bar = Bar({**warmups, **runs})
    with bar.shown():
        # A shared warm-up that fails is tried again by each run, so that only those at fault fail.
        run_jobs(executor, list(warmups), "shared warm-up", bar, on_warmed_up)
        return run_jobs(executor, list(runs), "run", bar, on_finished)


def _job(simulations: dict[Path, Simulation], folders: list[Path], until: int | None = None) -> Job:
    simulation = simulations[folders[0]]
    source = simulation.source
    is_shared = len(set(simulation.checksums().values())) == 1
    is_made = is_shared and datasets.is_function(source.settings.dataset)
    data = source.dataset.folder if is_made else None
    return Job(tuple(folders), Study.of(simulation), until, data)
