"""Shows a run's saved updates to another defence, without training any participant."""

from __future__ import annotations

import logging
import re
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Mapping

from threadpoolctl import threadpool_limits

from fedcaffe.config import migration
from fedcaffe.config.project import EXPERIMENT, read_project
from fedcaffe.config.roles import Role, without
from fedcaffe.engines.engine import Engine
from fedcaffe.methods.defences.base import Defence
from fedcaffe.nets.spec import require
from fedcaffe.runs.files import stored_arrays
from fedcaffe.runs.own_files import require_same_files
from fedcaffe.runs.reader import UPDATES, Run
from fedcaffe.runs.records import DEFENCE_HEADER, defence_row
from fedcaffe.runs.resolved import SOLVER
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from fedcaffe.simulation.rounds.attack import Attackers
from fedcaffe.simulation.rounds.server import Server
from fedcaffe.simulation.rounds.state import ServerState, Submissions
from layers.loading.plugins import is_built_in, overrides
from layers.loading.settings import InputError

log = logging.getLogger("fedcaffe")


def replay(
    run: Run, settings: Mapping[str, Any], engine: Engine, data: str | None = None
) -> dict[str, list[list[Any]]]:
    """Tables of what the defence decides. Each round starts from the run's own global model."""
    for key in without(settings, Role.DEFENCE):
        raise InputError(f"--set {key}: a replay can change only defence, clip and noise")
    named = (run.path / UPDATES).glob("round_*.npz")
    files = sorted((f for f in named if re.fullmatch(r"round_\d+", f.stem)), key=_round_of)
    require(files, f"{run.path}: has no saved updates; train with --set save_updates=true")
    project = read_project(run.path / SOLVER, run.path / EXPERIMENT, settings, data)
    simulation = prepare(project, engine)
    require_same_files(run, project, "train the run again")
    if simulation.checksums() != run.info["data"]:
        log.warning("The data differs from what %s ran on", run.path)
    defences = simulation.experiment.defences.values()
    if any(overrides(defence, Defence, "broadcast", "local_hooks") for defence in defences):
        log.warning("A replay shows aggregation alone, and this defence also changes training")
    engine.open(simulation.workload)
    rounds: list[list[Any]] = [DEFENCE_HEADER]
    participants: list[list[Any]] = [["round", "participant", "attacker", "weight", "distance"]]
    after = ServerState.first(simulation)
    with threadpool_limits(1), project.code:
        for file in files:
            state, sent = _saved_round(file, simulation, engine)
            server = Server(simulation, engine, sent.round)
            state = replace(state, owned=after.owned, participants=after.participants)
            decision, after = server.aggregate(server.calibrate(state), sent)
            if any(own.keys() - {"score"} for own in decision.states):
                _require_no_gap(files, simulation)
            rounds.append(defence_row(sent, decision))
            columns = sent.ids, sent.striking * 1, decision.participant_weights, decision.distances
            participants += [[sent.round, *row] for row in zip(*(c.tolist() for c in columns))]
    return {"defence": rounds, "participants": participants}


def _saved_round(
    file: Path, simulation: Simulation, engine: Engine
) -> tuple[ServerState, Submissions]:
    with stored_arrays(file, "; train the run again, or remove it and the later ones") as stored:
        values = {field.name: stored[field.name] for field in fields(Submissions)}
        weights, last_step = stored["weights"], stored.get("last_step")
    sent = Submissions(**{**values, "round": _round_of(file)})
    if len(weights) != simulation.workload.layout.size:
        narrowed = partial(migration.stored_changes, workload=simulation.workload)
        weights = migration.stored_weights(weights, simulation.workload)
        last_step = None if last_step is None else narrowed(last_step)
        gradients = None if sent.gradients is None else narrowed(sent.gradients)
        sent = replace(sent, updates=narrowed(sent.updates), gradients=gradients)
    shape = (len(sent.ids), simulation.workload.layout.size)
    require(sent.updates.shape == shape, f"{file}: its updates are another net's")
    state = ServerState(sent.round - 1, weights, weights if last_step is None else last_step)
    experiment = simulation.experiment
    if last_step is not None and experiment.needs_gradients and sent.striking.any():
        require(
            experiment.local_rounds == 1 and is_built_in(experiment.attack.method),
            f"{file}: has the gradients as trained, and how the attackers would send them cannot "
            f"be worked out from it; train with this defence instead",
        )
        Attackers(simulation, engine, state, sent.round, sent.ids.tolist()).send_gradients(sent)
    return state, sent


def _require_no_gap(files: list[Path], simulation: Simulation) -> None:
    """A defence with a memory would go on as if the missing round had never been."""
    round = simulation.experiment.warmup.rounds
    for file in files:
        round = simulation.roster.span(round + 1)[-1]
        require(_round_of(file) == round, f"{file.parent}: has lost round_{round}.npz")


def _round_of(file: Path) -> int:
    return int(file.stem.partition("_")[2])
