"""Scores a stored model again, on its own trigger and test images or on others."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from threadpoolctl import threadpool_limits

from fedcaffe.config import feed, migration
from fedcaffe.config.experiment import MAX_ROUNDS, Attack, ExperimentSettings
from fedcaffe.config.from_python import plain
from fedcaffe.config.overrides import flattened, nested
from fedcaffe.config.own_code import require_as_handed
from fedcaffe.config.project import EXPERIMENT, Data, ProjectFiles, read_project
from fedcaffe.config.recorded import recorded_in
from fedcaffe.engines.engine import Engine, parse_gpus
from fedcaffe.launch.driver import with_shortcuts
from fedcaffe.methods.clients.calls import is_personal
from fedcaffe.methods.state import MethodState
from fedcaffe.nets.schema import TEST, copy_of
from fedcaffe.nets.spec import require
from fedcaffe.nets.text_models import VOCABULARY
from fedcaffe.runs import checkpoint, records
from fedcaffe.runs.own_files import require_same_files
from fedcaffe.runs.reader import FINAL, Run
from fedcaffe.runs.resolved import SOLVER
from fedcaffe.runs.resuming import require_same_module
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from fedcaffe.simulation.rounds import evaluation
from fedcaffe.simulation.rounds.round import final_weights, scores_of
from fedcaffe.simulation.rounds.state import ADVERSARY
from layers.data import datasets
from layers.data.datasets.arrays import Names
from layers.loading.settings import InputError
from layers.user_code.trust import trusting

log = logging.getLogger("fedcaffe")

_KEPT = (
    "seed",
    "model",
    "model_output",
    "normalize",
    "evaluation",
    "precision",
    "kernels",
)
_UNDEALT = {
    "participants": 1,
    "participant": 0,
    "partition": "equal",
    "holdout": 0,
    "withheld": None,
}
_BACKDOOR = r"attack\.extra_data|layers\.[^.]+\.trigger"
_DATA = r"layers\.[^.]+\.(dataset|root|resize|table|text|top_folders_are_classes)"
_SCORING = (
    rf"{_BACKDOOR}|model|model_output|normalize|precision|kernels|evaluation\.(images|parts)"
    rf"|{_DATA}|layers\.[^.]+\.(target|sources)"
)


def evaluate(
    run: Run | str | Path | None = None,
    *,
    solver: str | Path | None = None,
    params: str | Path | None = None,
    weights: str | Path | None = None,
    engine: str = "auto",
    gpu: str | int | Sequence[int] | None = None,
    workers: int | None = None,
    data: Data = None,
    settings: Mapping[str, Any] | None = None,
    model: Any = None,
    trust_code: bool = False,
) -> dict[str, float | None]:
    """Run `fedcaffe evaluate`. It gives the columns of `metrics.csv` that are scores."""
    given = with_shortcuts(settings, model=model)
    settings = plain(given)
    keys = list(flattened(nested(settings)))
    for key in keys:
        require(_is(key, _SCORING), f"--set {key}: changes no score of a model that is trained")
    is_own_model = weights is None
    if run is None:
        require(weights, "give a run, or --weights with --solver")
    else:
        require(solver is None and params is None, "give a run, or --solver and --params")
        run = run if isinstance(run, Run) else Run(run)
        solver, params = run.path / SOLVER, run.path / EXPERIMENT
        weights = weights or final_model(run, ", or give --weights")
    file = Path(str(weights)).expanduser()
    require(not file.is_dir(), f"{file}: is a folder; name the file of weights in it")
    require(file.is_file(), f"the weights file {file} is not there")
    has_other_data = data is not None or any(_is(key, _DATA) for key in keys)
    with trusting(trust_code):
        project = read_project(solver, params, settings, data, train_warmup=True)
        if run is not None and has_other_data and (run.path / VOCABULARY).is_file():
            settings = {**_as_it_reads_text(run, project), **settings}
            project = read_project(solver, params, settings, data, train_warmup=True)
    require_as_handed(project.code, given)
    if run is not None and is_own_model and is_personal(project.experiment.client):
        with trusting(trust_code), Engine(engine, parse_gpus(gpu), workers) as chosen:
            return _own_models_scores(run, settings, data, chosen)
    is_own_backdoor = run is not None and not any(_is(key, _BACKDOOR) for key in keys)
    project = _for_scoring(project, file, is_own_backdoor)
    with project.code, Engine(engine, parse_gpus(gpu), workers) as chosen:
        simulation = prepare(project, chosen)
        adversary: MethodState = {}
        if run is not None:
            _compare_data(run, simulation, not has_other_data)
            require_same_files(run, project, "score with --solver and --weights")
            if is_own_model:
                require_same_module(run, simulation)
            if project.experiment.attack.method != Attack().method:
                adversary = _adversarys_state(run)
        chosen.open(simulation.workload)
        with threadpool_limits(1), simulation.drawing("scores", run.last_round if run else 0):
            found = simulation.initial_weights()
            scores = evaluation.evaluate(simulation, chosen, found, adversary)
    if scores.warning:
        log.warning(scores.warning)
    return records.measures(simulation, scores)


def _as_it_reads_text(run: Run, project: ProjectFiles) -> dict[str, Any]:
    """Settings under which other texts get the run's own token ids, and its order of classes."""
    classes = run.info.get("names", {}).get("classes") or None
    text = {"tokenizer": str((run.path / VOCABULARY).absolute()), "words": None, "classes": classes}
    layers = (each for each in project.net.message.layer if feed.is_ours(each, feed.DATA))
    return {f"layers.{each.name}.text.{key}": text[key] for each in layers for key in text}


def _own_models_scores(
    run: Run, settings: Mapping[str, Any], data: Data, engine: Engine
) -> dict[str, float | None]:
    """Score the participants' own models, which takes the whole federation and its data."""
    files = run.path / SOLVER, run.path / EXPERIMENT
    project = read_project(*files, settings, data, recorded=recorded_in(run.path))
    for key in (key for key in flattened(nested(settings)) if _is(key, _BACKDOOR)):
        raise InputError(f"--set {key}: give --weights too, to score the global model on that")
    with project.code, threadpool_limits(1):
        simulation = prepare(project, engine)
        require(
            simulation.checksums() == run.info["data"],
            f"{run.path}: its participants' own models are scored on its own data; for other "
            "data, give --weights, to score the global model",
        )
        require_same_files(run, project, "score with --solver and --weights")
        require_same_module(run, simulation)
        engine.open(simulation.workload)
        state = checkpoint.read_state(run.path, simulation)
        state = replace(state, weights=final_weights(simulation, engine, state))
        return records.measures(simulation, scores_of(simulation, engine, state))


def require_same_scoring(run: Run, simulation: Simulation) -> None:
    """Refuse a model of an earlier release whose labels or trigger would now be others."""
    is_same_data = simulation.checksums() == run.info["data"]
    if cause := migration.lost_scoring_rule(run.info, simulation.workload, is_same_data):
        raise InputError(
            f"{run.path}: cannot be scored as it was, as {cause}. To score it under today's rule, "
            "give your own files as --solver, and its final.caffemodel as --weights"
        )


def _compare_data(run: Run, simulation: Simulation, is_meant_to_be_its_own: bool) -> None:
    require_same_scoring(run, simulation)
    trained = Names(**run.info.get("names", {}))
    simulation.test_source.dataset.arrays.names.require_like(trained, "the data to score on")
    if simulation.checksums() == run.info["data"]:
        return
    layers = simulation.project.net_in(TEST).message.layer
    for data in (feed.read_param_str(each, "") for each in layers if feed.is_ours(each, feed.DATA)):
        name, root = data.get("dataset", ""), data.get("root")
        require(
            data.get("table") or not datasets.is_prepared_by_itself(name, root),
            f"{root}: a raw loan.csv numbers its text and scales its columns by its own rows, and "
            "is not the file that the run had; give that file, or files prepared for each state",
        )
    if is_meant_to_be_its_own:
        log.warning("The data differs from what %s ran on, so these are not its scores", run.path)


def _is(key: str, pattern: str) -> bool:
    return bool(re.match(rf"({pattern})(\.|$)", key))


def final_model(run: Run, otherwise: str = "") -> Path:
    is_trained = run.has_all_rounds and (run.path / FINAL).is_file()
    require(is_trained, f"{run.path}: is unfinished; --resume finishes it{otherwise}")
    return run.path / FINAL


def _adversarys_state(run: Run) -> MethodState:
    """With any trigger that it has learned."""
    path = run.path / checkpoint.CHECKPOINT
    require(path.is_file(), f"{path} is not there, and holds what the attack has learned")
    return checkpoint.read_owned(run.path).get(ADVERSARY, {})


def _for_scoring(project: ProjectFiles, weights: Path, is_own_backdoor: bool) -> ProjectFiles:
    """The project without its federation, whose checks another data set need not pass."""
    experiment = project.experiment
    method = experiment.attack.method if is_own_backdoor else Attack().method
    attack = Attack(method=method, extra_data=experiment.attack.extra_data)
    kept = {key: getattr(experiment, key) for key in _KEPT}
    kept.update(attack=attack, cohort=1, rounds=MAX_ROUNDS, weights=str(weights))
    alone = ExperimentSettings(**kept)
    net = copy_of(project.net.message)
    for layer in (layer for layer in net.layer if feed.is_ours(layer, feed.DATA)):
        feed.write_param_str(layer, {**feed.read_param_str(layer, ""), **_UNDEALT})
    return replace(project, net=replace(project.net, message=net), experiment=alone)
