"""One worker of a run, as a Ray actor. It builds the workload from the run's own files."""

from __future__ import annotations

import pickle
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
from threadpoolctl import threadpool_info

from fedcaffe.engines.engine import Engine
from fedcaffe.engines.processes import attempted
from fedcaffe.engines.worker import Habits
from fedcaffe.launch.cluster.folders import Files, unpack
from fedcaffe.launch.cluster.session import require_version
from fedcaffe.launch.study import Study
from fedcaffe.simulation.prepared.setup import prepare
from layers.data.datasets import cache


class Assignment(NamedTuple):
    """All that an actor needs for a run."""

    engine: str
    gpus: list[int]
    files: Files
    study: Study
    checksum: str
    data: Any
    """Ray's reference to the arrays. A node fetches them only if its cache lacks them."""


class Equipment(NamedTuple):
    """What a worker's rounding depends on."""

    versions: dict[str, str]
    processor: str


class Actor:
    """Each method gives the pickle of what `attempted` gives."""

    def __init__(self) -> None:
        self._exits = ExitStack()

    def open(self, version: str, assignment: Assignment) -> bytes:
        return _pickled(lambda: self._open(version, assignment))

    def _open(self, version: str, assignment: Assignment) -> Equipment:
        require_version(version)
        fetch = import_module("ray").get
        data = cache.keep(assignment.checksum, lambda: fetch(assignment.data)).folder
        scratch = tempfile.TemporaryDirectory(prefix="fedcaffe-")
        self._folder = Path(self._exits.enter_context(scratch))
        unpack(assignment.files, self._folder)
        project = assignment.study.project(self._folder, data)
        self._exits.enter_context(project.code)
        self._engine = self._exits.enter_context(Engine(assignment.engine, assignment.gpus, 1))
        self._engine.open(prepare(project, self._engine, fits_this_machine=False).workload)
        kinds = sorted({each.get("architecture", "") for each in threadpool_info()})
        return Equipment(self._engine.versions, " ".join(filter(None, kinds)))

    def work(self, weights: np.ndarray, job: bytes) -> bytes:
        """The job is a pickle, as only the run's own code knows the user's classes in it."""
        return _pickled(lambda: self._engine.results([weights], [pickle.loads(job)])[0])

    def habits(self) -> bytes:
        return _pickled(self._habits)

    def _habits(self) -> Habits:
        (habits,) = self._engine.crew.habits()
        return habits._replace(reads=habits.reads.outside(self._folder))

    def close(self) -> None:
        self._exits.close()


def _pickled(work: Callable[[], Any]) -> bytes:
    return pickle.dumps(attempted(work), pickle.HIGHEST_PROTOCOL)
