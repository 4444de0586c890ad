"""The state after a run's last whole round, and how far each table had got by then."""

from __future__ import annotations

import json
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from fedcaffe.methods.state import MethodState
from fedcaffe.nets.workload import Workload
from fedcaffe.runs.files import replacing
from layers.settings import InputError

CHECKPOINT = "checkpoint.npz"
_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, TypeError, TokenError)


class Mark(NamedTuple):
    """What a table holds. Format 1 knew its size alone."""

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


@contextmanager
def stored_arrays(path: Path, remedy: str = "") -> Iterator[Any]:
    """An .npz file of a run's. What goes wrong in the block is put down to the file."""
    try:
        with path.open("rb") as stream, np.load(stream) as stored:
            yield stored
    except _DAMAGE as error:
        raise InputError(f"{path}: cut off or damaged ({error}){remedy}") from error


def read_progress(folder: Path) -> Progress | None:
    if not (folder / CHECKPOINT).is_file():
        return None
    with stored_arrays(folder / CHECKPOINT) as stored:
        sizes = json.loads(str(stored["tables"]))
        checks = json.loads(str(stored.get("table_checks", "{}")))
        marks = {name: Mark(size, *checks.get(name, ())) for name, size in sizes.items()}
        columns = json.loads(str(stored.get("columns", "[]")))
        return Progress(int(stored["round"]), marks, tuple(columns))


def read_vectors(
    folder: Path, workload: Workload
) -> tuple[np.ndarray, np.ndarray, dict[str, MethodState]]:
    """The weights, the last step, and each owner's state, which is stored as `<owner>.<key>`."""
    owned: dict[str, MethodState] = {}
    with stored_arrays(folder / CHECKPOINT) as stored:
        weights, last_step = stored["weights"], stored["last_step"]
        for owner, _, key in (name.partition(".") for name in stored if "." in name):
            owned.setdefault(owner, {})[key] = stored[f"{owner}.{key}"]
    size, weights = workload.layout.size, workload.completed(weights)
    last_step = np.pad(last_step, (0, max(weights.size - last_step.size, 0)))
    for vector in (weights, last_step):
        if (vector.shape, vector.dtype) != ((size,), np.float32):
            raise InputError(
                f"{folder / CHECKPOINT}: holds {vector.size:,} {vector.dtype} weights, and the net "
                f"has {size:,} float32; put this run's own checkpoint back"
            )
    return weights, last_step, owned


def write(
    folder: Path,
    progress: Progress,
    weights: np.ndarray,
    last_step: np.ndarray,
    owned: Mapping[str, MethodState],
) -> None:
    arrays: dict[str, Any] = {
        "round": progress.round,
        "tables": json.dumps({name: mark.size for name, mark in progress.tables.items()}),
        "table_checks": json.dumps({name: mark[1:] for name, mark in progress.tables.items()}),
        "columns": json.dumps(progress.columns),
        "weights": weights,
        "last_step": last_step,
    }
    for owner, state in owned.items():
        arrays.update({f"{owner}.{key}": values for key, values in state.items()})
    with replacing(folder / CHECKPOINT) as stream:
        np.savez(stream, **arrays)
