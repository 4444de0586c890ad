"""The state after a run's last whole round, and how far each table had got by then."""

from __future__ import annotations

import io
import json
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcaffe.config import migration
from fedcaffe.config.formats import FROZEN
from fedcaffe.methods.state import MethodState
from fedcaffe.nets.subsets import Frozen
from fedcaffe.runs import participant_files
from fedcaffe.runs.files import replacing, stored_arrays
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.state import OPTIMIZER, ServerState, owner_of
from layers.loading.settings import InputError

CHECKPOINT = "checkpoint.npz"
_PARTICIPANTS = "participant_files"


class Mark(NamedTuple):
    """What a table holds. An older checkpoint knows its size alone."""

    size: int
    rows: int | None = None
    checksum: int | None = None

    @classmethod
    def of(cls, content: bytes) -> Mark:
        return cls(0, 0, 0).after(content)

    def after(self, added: bytes) -> Mark:
        assert self.rows is not None and self.checksum is not None
        rows = self.rows + added.count(b"\n")
        return Mark(self.size + len(added), rows, zlib.crc32(added, self.checksum))

    def matches(self, content: bytes) -> bool:
        return len(content) == self.size and self.checksum in (None, zlib.crc32(content))


class Progress(NamedTuple):
    round: int
    tables: dict[str, Mark]
    columns: tuple[str, ...] = ()
    """Those that `on_round` has added to the metrics."""


def read_progress(folder: Path) -> Progress | None:
    if not (folder / CHECKPOINT).is_file():
        return None
    with stored_arrays(folder / CHECKPOINT) as stored:
        sizes = json.loads(str(stored["tables"]))
        checks = json.loads(str(stored.get("table_checks", "{}")))
        marks = {name: Mark(size, *checks.get(name, ())) for name, size in sizes.items()}
        columns = json.loads(str(stored.get("columns", "[]")))
        return Progress(int(stored["round"]), marks, tuple(columns))


def read_owned(folder: Path) -> dict[str, MethodState]:
    """Each owner's state, which is stored as `<owner>.<key>`."""
    owned: dict[str, MethodState] = {}
    with stored_arrays(folder / CHECKPOINT) as stored:
        for owner, _, key in (name.partition(".") for name in stored if "." in name):
            owned.setdefault(owner, {})[key] = stored[f"{owner}.{key}"]
    return owned


def read_state(folder: Path, simulation: Simulation) -> ServerState:
    path, workload = folder / CHECKPOINT, simulation.workload
    with stored_arrays(path) as stored:
        state = ServerState(int(stored["round"]), stored["weights"], stored["last_step"])
        names, checksum = stored.get(_PARTICIPANTS), stored.get("frozen_checksum")
    state = replace(state, owned=read_owned(folder))
    if names is None:
        state = _migrated(state, simulation)
    else:
        state = replace(state, participants=participant_files.open_store(folder, names.tolist()))
    for vector in (state.weights, state.last_step):
        if (vector.shape, vector.dtype) != ((workload.layout.size,), np.float32):
            raise InputError(
                f"{path}: holds {vector.size:,} {vector.dtype} weights, and the net has "
                f"{workload.layout.size:,} float32; put this run's own checkpoint back"
            )
    if checksum is not None and checksum != workload.frozen.checksum:
        raise InputError(f"{path}: was trained with other frozen tensors; put its {FROZEN} back")
    return state


def _migrated(state: ServerState, simulation: Simulation) -> ServerState:
    experiment, workload = simulation.experiment, simulation.workload
    methods: dict[str, Any] = {owner_of(key): each for key, each in experiment.defences.items()}
    for owner, method in {**methods, OPTIMIZER: experiment.server_optimizer}.items():
        state = state.owning(owner, *migration.stored_state(state.of(owner), method, workload))
    weights = migration.stored_weights(state.weights, workload)
    last_step = migration.stored_changes(state.last_step, workload)
    return replace(state, weights=weights, last_step=last_step)


def _listed_files(folder: Path) -> list[str]:
    if not (folder / CHECKPOINT).is_file():
        return []
    with stored_arrays(folder / CHECKPOINT) as stored:
        return list(stored.get(_PARTICIPANTS, ()))


def write(folder: Path, progress: Progress, state: ServerState, frozen: Frozen) -> ServerState:
    """Replace the checkpoint. It gives the state that reads the participants' from the folder."""
    store, names = state.participants, participant_files.names_of(state.participants)
    if names:
        store = participant_files.write_new(folder, store, _listed_files(folder))
    arrays: dict[str, Any] = {
        "round": progress.round,
        "tables": json.dumps({name: mark.size for name, mark in progress.tables.items()}),
        "table_checks": json.dumps({name: mark[1:] for name, mark in progress.tables.items()}),
        "columns": json.dumps(progress.columns),
        "weights": state.weights,
        "last_step": state.last_step,
        _PARTICIPANTS: np.array(names, str),
    }
    if frozen.values:
        arrays.update(frozen=list(frozen.values), frozen_checksum=frozen.checksum)
    for owner, own in state.owned.items():
        arrays.update({f"{owner}.{key}": values for key, values in own.items()})
    with replacing(folder / CHECKPOINT) as stream:
        np.savez(stream, **arrays)
    participant_files.remove_others(folder, names)
    return replace(state, participants=store)


def tidy(folder: Path) -> None:
    """Remove the participants' files that the checkpoint does not list."""
    participant_files.remove_others(folder, _listed_files(folder))


def frozen_file(frozen: Frozen) -> bytes:
    stream = io.BytesIO()
    np.savez(stream, *frozen.values.values(), keys=list(frozen.values))
    return stream.getvalue()
