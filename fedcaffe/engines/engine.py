"""An engine: real Caffe or PyTorch, on a crew of workers."""

from __future__ import annotations

import logging
import sys
from functools import cached_property, partial
from typing import Any, Sequence

import numpy as np

from fedcaffe.engines.caffe.kind import RealCaffe
from fedcaffe.engines.crew import Crew, Job
from fedcaffe.engines.kind import EngineKind
from fedcaffe.engines.local_crew import LocalCrew
from fedcaffe.engines.pytorch.kind import PyTorch
from fedcaffe.engines.tasks import Inspection, Marks, Request, Task, Trained, TrainedRows
from fedcaffe.engines.worker import Worker
from fedcaffe.errors import RunError
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import Probe
from fedcaffe.nets.schema import Message
from fedcaffe.nets.spec import Spec, Unsupported, require
from fedcaffe.nets.workload import Workload
from layers.loading.settings import InputError, suggest
from layers.user_code.study import UserCode

log = logging.getLogger("fedcaffe")

_KINDS = {kind.name: kind for kind in (RealCaffe(), PyTorch())}
ENGINES = ("auto", *_KINDS)
_BATCHES_A_JOB = 2
_JOBS_A_WORKER = 8
_BYTES_A_JOB = 2**23


def choose_kind(name: str) -> EngineKind:
    """The engine of this name. `auto` is the first that this Python has."""
    require(name in ENGINES, f"unknown engine '{name}'{suggest(name, ENGINES)}")
    lacks = []
    for kind in [_KINDS[name]] if name in _KINDS else _KINDS.values():
        lack = kind.lack()
        if lack is None:
            return kind
        lacks.append(lack)
    raise InputError(f"in {sys.executable}, {', and '.join(lacks)}")


class Engine:
    """Trains and scores on workers.

    `gpus`: None takes a GPU if PyTorch finds one, and an empty list is the CPU.
    `sharers` is how many engines use the same GPUs at once.
    """

    def __init__(
        self,
        name: str = "auto",
        gpus: Sequence[int] | None = None,
        workers: int | None = None,
        sharers: int = 1,
    ) -> None:
        require(workers is None or workers > 0, f"workers must be at least 1, not {workers}")
        self.kind = choose_kind(name)
        self.name = self.kind.name
        self.gpus, self.workers = gpus, workers
        self._sharers = sharers
        self._crew: Crew | None = None
        self._workload: Workload | None = None
        self._prober: Any = None
        self.worker_count = workers or 1
        """How many `open` starts."""

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *failure: object) -> None:
        for each in filter(None, [self._prober, self._crew]):
            each.close()
        self._prober = self._crew = None

    def prober(self, code: UserCode) -> Probe:
        def probe(layer: Message, bottoms: Sequence[Shape]) -> Spec:
            self.kind.check_layer(layer, bottoms)
            if self._prober is None:
                alone = not self.kind.aborts  # What aborts must not take the driver with it.
                self._prober = self.kind.host(partial(Worker, self.kind), alone, bool(self.gpus))
            try:
                spec: Spec = self._prober.call("probe", layer.SerializeToString(), bottoms, code)
            except RunError as error:
                raise Unsupported(f"Caffe could not set it up: {error}") from error
            return spec

        return probe

    def hire(self, crew: Crew) -> None:
        """Use this crew in place of workers on this machine, and close it in the end."""
        self._crew = crew

    def open(self, workload: Workload) -> None:
        """Start the workers, unless they are running, and give them the workload."""
        self._workload = workload
        if self._prober:
            self._prober.close()
            self._prober = None
        if self._crew is None:
            sizing = self.worker_count, self.workers is not None
            self._crew = LocalCrew(self.kind, *sizing, self.gpus, self._sharers)
        with workload.code:
            self._crew.open(workload)
        self.gpus = self._crew.gpus
        self._takes_cohorts = self.kind.prefers_gpus and bool(self.gpus)
        if workload.precision == "tf32" and not self._takes_cohorts:
            log.warning("precision: tf32 has no effect on the CPU, which computes in float32")

    @property
    def crew(self) -> Crew:
        assert self._crew is not None
        return self._crew

    @property
    def device(self) -> str:
        return f"gpu {','.join(map(str, self.gpus))}" if self.gpus else "cpu"

    @cached_property
    def versions(self) -> dict[str, str]:
        return self.crew.versions()

    def description(self) -> str:
        count = self.crew.size
        return f"{self.name} on {self.device}, {count} worker{'s' * (count > 1)}{self.crew.place}"

    def results(self, models: Sequence[np.ndarray], jobs: Sequence[Job]) -> list[Any]:
        results: list[Any] = [None] * len(jobs)
        with self._opened.code:
            self.crew.run(models, jobs, results.__setitem__)
        return results

    @property
    def _opened(self) -> Workload:
        assert self._workload is not None
        return self._workload

    def train(self, weights: np.ndarray, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        """With `on_device`, the matrices stay tensors where one device in this process has all."""
        if len(tasks) == 1 or (self._takes_cohorts and self.crew.size == 1):
            stays = on_device and self._takes_cohorts and self.crew.is_in_process
            trained: Trained = self.results([weights], [Job("train", (tasks, stays))])[0]
            return trained
        groups = self._groups(tasks, weights.nbytes)
        jobs = [Job("train", ([tasks[index] for index in group],)) for group in groups]
        rows = TrainedRows(tasks, len(weights))
        with self._opened.code:
            self.crew.run([weights], jobs, lambda job, part: rows.put(groups[job], part))
        return rows.trained

    def _groups(self, tasks: Sequence[Task], row_bytes: int) -> list[list[int]]:
        """The tasks of each job. The longest go first, so that workers finish together."""
        order, size = sorted(range(len(tasks)), key=lambda i: -tasks[i].steps), self.crew.size
        if self._takes_cohorts:
            return [order[start::size] for start in range(min(size, len(tasks)))]
        # A message between processes has a cost of its own, which a large cohort's tasks can share.
        most = min(len(tasks) // (size * _JOBS_A_WORKER), _BYTES_A_JOB // row_bytes)
        count = 1 if self.crew.is_in_process else max(most, 1)
        return [order[start : start + count] for start in range(0, len(tasks), count)]

    def logits(self, weights: np.ndarray, requests: Sequence[Request]) -> list[np.ndarray]:
        side = self._opened.test
        shapes = [(len(request.parts), len(request.images), side.classes) for request in requests]
        results = [np.full(shape, np.nan, np.float32) for shape in shapes]
        if not np.isfinite(weights).all():  # Caffe's max pooling would hide that.
            return results
        return self._answered("logits", weights, requests, results)

    def marks(self, weights: np.ndarray, requests: Sequence[Request]) -> list[np.ndarray]:
        """For tokens: the `Marks` of each part, row and label. They are smaller than logits."""
        shape = self._opened.test.image_shape
        each_row = (shape[-1] if len(shape) == 2 else 1, len(Marks._fields))
        shapes = [(len(request.parts), len(request.images), *each_row) for request in requests]
        results = [np.empty(shape, np.float32) for shape in shapes]
        return self._answered("marks", weights, requests, results)

    def _answered(
        self, job: str, weights: np.ndarray, requests: Sequence[Request], results: list[np.ndarray]
    ) -> list[np.ndarray]:
        """The `results`, filled by workers that each take some images of a request."""
        jobs, places = [], []
        for request, result in zip(requests, results):
            size = self._opened.test.data.batch_size * _BATCHES_A_JOB
            if self._takes_cohorts:
                size = max(size, -(-len(request.images) // self.crew.size))
            for start in range(0, len(request.images), size):
                piece = request.only(slice(start, start + size))
                jobs.append(Job(job, (piece,)))
                places.append(result[:, start : start + size])
        for place, answer in zip(places, self.results([weights], jobs)):
            place[...] = answer
        return results

    def inspect(self, weights: np.ndarray, inspection: Inspection) -> list[np.ndarray]:
        return self.inspect_each([weights], inspection)[0]

    def inspect_each(
        self, models: Sequence[np.ndarray], inspection: Inspection
    ) -> list[list[np.ndarray]]:
        """For each model, an array for each tap. Several models run side by side."""
        side, count = self._opened.test, len(inspection.images)
        size, jobs = side.data.batch_size, []
        for number in (n for n, weights in enumerate(models) if np.isfinite(weights).all()):
            pieces = (inspection.rows(slice(at, at + size)) for at in range(0, count, size))
            jobs += [Job("inspect", (piece,), number) for piece in pieces]
        parts: list[list[Any]] = [[] for _ in models]
        for job, result in zip(jobs, self.results(models, jobs)):
            parts[job.model].append(result)
        shapes = [(count, *side.graph.shapes[value][1:]) for value in inspection.taps]
        return [_joined(own, shapes) for own in parts]


def _joined(parts: Sequence[list[np.ndarray]], shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Each tap's rows, or NaN for a model that was not run."""
    if not parts:
        return [np.full(shape, np.nan, np.float32) for shape in shapes]
    return [np.concatenate(pieces) for pieces in zip(*parts)]


def parse_gpus(given: str | int | Sequence[int] | None) -> list[int] | None:
    if given is None or not isinstance(given, (str, int)):
        return None if given is None else list(given)
    ids = [] if given == "none" else [id.strip() for id in str(given).split(",")]
    require(
        all(id.isdecimal() for id in ids), f"--gpu takes ids such as 0,1 or none, not '{given}'"
    )
    return list(dict.fromkeys(map(int, ids)))
