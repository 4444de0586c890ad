"""Reads the weights that a run starts from, and sets the frozen ones apart."""

from __future__ import annotations

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedcaffe.config import migration, presets
from fedcaffe.config.dba import checkpoints
from fedcaffe.config.formats import FROZEN
from fedcaffe.config.project import ProjectFiles
from fedcaffe.nets.caffemodel import read_blobs
from fedcaffe.nets.spec import require
from fedcaffe.nets.subsets import Frozen, checksum_of, frozen_keys
from fedcaffe.nets.workload import Workload
from fedcaffe.simulation.prepared.text_weights import require_same_meaning
from layers.loading.settings import InputError

WARMUP_STEP = "warmup_step"
_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError)


class Start(NamedTuple):
    round: int = 0
    """The last of the rounds that the weights take the place of."""
    weights: np.ndarray | None = None
    unused: tuple[str, ...] = ()
    """The names in the file that have no place in the net."""
    last_step: np.ndarray | None = None
    """What that round added to the weight vector, if they are a table's stored warm-up."""


def started(project: ProjectFiles, workload: Workload) -> tuple[Workload, Start]:
    """The workload with its frozen tensors out of the weight vector, and the other weights."""
    whole, graphs = workload.layout, (workload.train.graph, workload.test.graph)
    keys = frozen_keys(whole, graphs)
    start = _whole_start(project, workload)
    values = _first_values(workload, keys)
    if start.weights is not None:
        values = {key: whole.entries[key].of(start.weights).copy() for key in keys}
    if project.stored_frozen:
        stored = _read_tensors(project.stored_frozen)
        values.update({key: stored[key] for key in keys if key in stored})
    frozen = Frozen.of(whole, values)
    require(frozen.layout.parameters, f"{project.net.path}: every parameter is frozen")
    if start.weights is not None:
        start = start._replace(weights=frozen.taken_from(start.weights))
    if start.last_step is not None and len(start.last_step) != frozen.layout.size:
        start = start._replace(last_step=None)  # This net freezes other tensors.
    return replace(workload, frozen=frozen), start


def _first_values(workload: Workload, keys: list[str]) -> dict[str, np.ndarray]:
    graph, seed = workload.train.graph, workload.seed
    return {key: workload.layout.first_values(key, graph, seed) for key in keys}


def _whole_start(project: ProjectFiles, workload: Workload) -> Start:
    experiment = project.experiment
    if not experiment.weights:
        return Start()
    path = Path(experiment.weights)
    require(not path.is_dir(), f"{path}: is a folder; name the file of weights in it")
    if not path.is_file():
        rounds = experiment.warmup.rounds or experiment.rounds
        raise InputError(
            f"the weights file {path} is not there. Add --train-warmup to train the clean rounds "
            f"in this run, or make it as the final.caffemodel of: fedcaffe train --solver "
            f"'{project.solver_path}' --set attack.attackers=0 --train-warmup --rounds {rounds}"
        )
    require_same_meaning(path, workload)
    if path.suffix == ".npz":
        start = _from_checkpoint(path, workload)
    else:
        start = Start(experiment.warmup.rounds, *_from_model(path, workload))
    require(
        np.isfinite(np.asarray(start.weights)).all(), f"{path}: holds values that are not finite"
    )
    is_left = start.round < experiment.rounds
    require(is_left, f"{path}: is of round {start.round}, so rounds must be above that")
    return start


def _from_checkpoint(path: Path, workload: Workload) -> Start:
    """A run's own checkpoint. Its methods' state is left behind."""
    try:
        with np.load(path) as stored:
            round, weights = int(stored["round"]), stored["weights"]
            keys, checksum = stored.get("frozen", np.zeros(0)), stored.get("frozen_checksum")
            step = stored.get(WARMUP_STEP)
    except _DAMAGE as error:
        raise InputError(f"{path}: cut off, or no run's checkpoint ({error})") from error
    whole = workload.layout
    for key in set(keys.tolist()) - whole.entries.keys():
        raise InputError(f"{path}: is of a net that has '{key}', and this one does not")
    frozen = Frozen.of(whole, _frozen_beside(path, workload, keys.tolist(), checksum))
    weights, size = migration.with_integers(weights, workload), frozen.layout.size
    require(weights.shape == (size,), f"{path}: holds {weights.size:,} weights, the net {size:,}")
    return Start(round, frozen.completed(weights.astype(np.float32)), last_step=step)


def _frozen_beside(
    path: Path, workload: Workload, keys: list[str], checksum: int | None
) -> dict[str, np.ndarray]:
    """The tensors that a checkpoint leaves out. The net's own will do if they are the same."""
    values = _first_values(workload, keys)
    if keys and checksum_of(values) != checksum:
        file = frozen_file_of(path)
        values = _read_tensors(file) if file else {}
        require(
            checksum_of(values) == checksum,
            f"{path}: lacks its frozen tensors; put its run's {FROZEN} beside it, or give the "
            "run's final.caffemodel",
        )
    return values


def frozen_file_of(checkpoint: Path) -> Path | None:
    """The file of a checkpoint's frozen tensors. A copy of another run's has its own."""
    names = f"{checkpoint.stem}_{FROZEN}", FROZEN
    return presets.first_file([checkpoint.with_name(name) for name in names])


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as stored:
            return {
                key: stored[f"arr_{index}"] for index, key in enumerate(stored["keys"].tolist())
            }
    except _DAMAGE as error:
        raise InputError(f"{path}: cut off or damaged ({error})") from error


def _from_model(path: Path, workload: Workload) -> tuple[np.ndarray, tuple[str, ...]]:
    layout, architecture = workload.layout, workload.architecture
    if not checkpoints.is_checkpoint(path):
        blobs = migration.with_integer_blobs(read_blobs(path), workload)
    elif architecture:
        state = checkpoints.fitted(checkpoints.read(path).state_dict, architecture.stored)
        unused = tuple(name for name in state if name not in architecture.stored)
        return architecture.weights_of(state, path), unused
    else:
        blobs = checkpoints.to_blobs(checkpoints.read(path).state_dict, layout)
    unused = tuple(name for name in blobs if name not in layout.layers)
    return layout.from_blobs(blobs, path), unused
