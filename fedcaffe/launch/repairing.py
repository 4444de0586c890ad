"""Repairs the model of a stored run, and leaves the run as it is."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from threadpoolctl import threadpool_limits

from fedcaffe.config.experiment import MAX_ROUNDS
from fedcaffe.config.formats import REPAIR_INFO
from fedcaffe.config.from_python import plain
from fedcaffe.config.overrides import flattened, merge, nested
from fedcaffe.config.project import EXPERIMENT, Data, ProjectFiles, read_project
from fedcaffe.config.roles import Role, only, without
from fedcaffe.engines.engine import Engine, parse_gpus
from fedcaffe.launch.driver import with_shortcuts
from fedcaffe.launch.scoring import final_model, require_same_scoring
from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.nets.spec import require
from fedcaffe.runs import checkpoint, records
from fedcaffe.runs.files import csv_bytes, default_folder, is_vacant, locked, write_atomically
from fedcaffe.runs.own_files import own_modules, require_same_files
from fedcaffe.runs.reader import UNREPAIRED, Run
from fedcaffe.runs.resolved import SOLVER, flat_settings
from fedcaffe.runs.resuming import require_same_module
from fedcaffe.runs.writer import save_final
from fedcaffe.simulation.prepared.setup import prepare
from fedcaffe.simulation.rounds.evaluation import evaluate
from fedcaffe.simulation.rounds.repairing import repaired
from fedcaffe.simulation.rounds.state import ADVERSARY
from layers.loading.settings import InputError
from layers.user_code.trust import trusting

log = logging.getLogger("fedcaffe")


def repair(
    run: Run | str | Path,
    method: Any = None,
    *,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    engine: str = "auto",
    gpu: str | int | Sequence[int] | None = None,
    workers: int | None = None,
    data: Data = None,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Run `fedcaffe repair`. It gives the rows of `repair.csv`: before the repair, and after.

    `method` is the setting `repair`, as a name, a class or an instance. By default it is the run's
    own, or else `fine_tune`. The repaired model goes into the new folder `out`.
    """
    run = run if isinstance(run, Run) else Run(run)
    given = nested(plain(with_shortcuts(settings, repair=method)))
    for key in without(flattened(given), Role.REPAIR):
        raise InputError(f"--set {key}: only the settings of repair can change")
    model = final_model(run)
    if "repair.name" in run.settings:
        model = run.path / UNREPAIRED
    else:
        given = merge({"repair": "fine_tune"}, given)
    folder = default_folder(f"{run.info['name']}-repaired", False) if out is None else Path(out)
    require(is_vacant(folder), f"{folder}: is not empty; give another --out")
    with trusting(trust_code):
        files = run.path / SOLVER, run.path / EXPERIMENT
        project = _starting_from(model, read_project(*files, given, data, train_warmup=True))
    require(project.experiment.repair, "repair: give a name")
    with project.code, Engine(engine, parse_gpus(gpu), workers) as chosen, threadpool_limits(1):
        simulation = prepare(project, chosen)
        require_same_scoring(run, simulation)
        is_own_data = simulation.checksums() == run.info["data"]
        require(is_own_data, f"{run.path}: ran on other data, which has its root set; give that")
        require_same_files(run, project, "train the run again")
        require_same_module(run, simulation)
        chosen.open(simulation.workload)
        adversary = checkpoint.read_owned(run.path).get(ADVERSARY, {})
        last = simulation.initial_weights()
        kept = repaired(simulation, chosen, last, run.last_round)
        with simulation.drawing("scores", run.last_round):
            before, after = (evaluate(simulation, chosen, each, adversary) for each in (last, kept))
        header = records.headers(simulation)[records.REPAIR]
        rows = records.repair_rows(simulation, run.last_round, before, after)
        with locked(folder):
            _describe(run, project, folder)
            write_atomically(folder / records.REPAIR, csv_bytes([header, *rows]))
            save_final(folder, simulation.workload, kept)
    log.info("The repaired model is in %s", folder)
    return [dict(zip(header, row)) for row in rows]


def _starting_from(model: Path, project: ProjectFiles) -> ProjectFiles:
    """The project from this model on, without its defence, whose work is done."""
    experiment = project.experiment
    changes = {"weights": str(model), "rounds": MAX_ROUNDS, "defence": Mean(name="mean")}
    return replace(project, experiment=experiment.model_copy(update=changes))


def _describe(run: Run, project: ProjectFiles, folder: Path) -> None:
    """Record which run was repaired, how, and with which code of the user's."""
    settings = only(flat_settings(project), Role.REPAIR)
    for name, source in own_modules(project, settings).items():
        write_atomically(folder / name, source.content)
    record = {"run": str(run.path), "settings": settings}
    write_atomically(folder / REPAIR_INFO, json.dumps(record, indent=1) + "\n")
