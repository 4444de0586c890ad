"""Reads the weights that a run starts from."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedcaffe.config.dba import checkpoints
from fedcaffe.config.project import ProjectFiles
from fedcaffe.nets.caffemodel import read_blobs
from fedcaffe.nets.spec import require
from fedcaffe.nets.workload import Workload
from layers.settings import InputError


class Start(NamedTuple):
    round: int = 0
    """The last of the rounds that the weights take the place of."""
    weights: np.ndarray | None = None
    unused: tuple[str, ...] = ()
    """The names in the file that have no place in the net."""


def starting_weights(project: ProjectFiles, workload: Workload) -> Start:
    experiment = project.experiment
    if not experiment.weights:
        return Start()
    path = Path(experiment.weights)
    if not path.is_file():
        rounds = experiment.warmup.rounds or experiment.rounds
        raise InputError(
            f"the weights file {path} is not there. Add --train-warmup to train the clean rounds "
            f"in this run, or make it as the final.caffemodel of: fedcaffe train --solver "
            f"'{project.solver_path}' --set attack.attackers=0 --train-warmup --rounds {rounds}"
        )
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
    except (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError) as error:
        raise InputError(f"{path}: cut off, or no run's checkpoint ({error})") from error
    weights, size = workload.completed(weights), workload.layout.size
    require(weights.shape == (size,), f"{path}: holds {weights.size:,} weights, the net {size:,}")
    return Start(round, weights.astype(np.float32))


def _from_model(path: Path, workload: Workload) -> tuple[np.ndarray, tuple[str, ...]]:
    layout, architecture = workload.layout, workload.architecture
    if not checkpoints.is_checkpoint(path):
        blobs = read_blobs(path)
        blobs = architecture.completed_blobs(blobs) if architecture else blobs
    elif architecture:
        state = checkpoints.fitted(checkpoints.read(path).state_dict, architecture.stored)
        unused = tuple(name for name in state if name not in architecture.stored)
        return architecture.weights_of(state, path), unused
    else:
        blobs = checkpoints.to_blobs(checkpoints.read(path).state_dict, layout)
    unused = tuple(name for name in blobs if name not in layout.layers)
    return layout.from_blobs(blobs, path), unused
