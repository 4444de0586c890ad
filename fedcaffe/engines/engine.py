"""An engine: real Caffe or PyTorch, on workers in this process or in children."""

from __future__ import annotations

import logging
import sys
from functools import cached_property, partial
from typing import Any, Sequence

import numpy as np

from fedcaffe.engines.caffe.kind import RealCaffe
from fedcaffe.engines.kind import EngineKind, Place
from fedcaffe.engines.processes import Local, share_out
from fedcaffe.engines.pytorch.kind import PyTorch
from fedcaffe.engines.tasks import Inspection, Request, Task, Trained
from fedcaffe.engines.worker import Habits, Worker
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
        self._hosts: list[Any] = []
        self._workload: Workload | None = None
        self._prober: Any = None
        self.device = "cpu"
        self.worker_count = workers or 1
        """How many `open` starts."""

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *failure: object) -> None:
        for host in filter(None, [self._prober, *self._hosts]):
            host.close()
        self._prober, self._hosts = None, []

    def _host(self, alone: bool) -> Any:
        return self.kind.host(partial(Worker, self.kind), alone, bool(self.gpus))

    def prober(self, code: UserCode) -> Probe:
        def probe(layer: Message, bottoms: Sequence[Shape]) -> Spec:
            self.kind.check_layer(layer, bottoms)
            # What aborts must not take the driver with it.
            self._prober = self._prober or self._host(alone=not self.kind.aborts)
            try:
                spec: Spec = self._prober.call("probe", layer.SerializeToString(), bottoms, code)
            except RunError as error:
                raise Unsupported(f"Caffe could not set it up: {error}") from error
            return spec

        return probe

    def open(self, workload: Workload) -> None:
        """Start the workers, unless they are running, and give them the workload."""
        self._workload = workload
        if self._prober:
            self._prober.close()
            self._prober = None
        if not self._hosts:
            count = self.worker_count
            self._hosts = [self._host(alone=count == 1) for _ in range(count)]
            found = share_out(self._hosts, self._hosts, lambda _, host: host.call("start"))[0]
            self._place_workers(found)
        on_gpu = self.kind.prefers_gpus and bool(self.gpus)
        if workload.precision == "tf32" and not on_gpu:
            log.warning("precision: tf32 has no effect on the CPU, which computes in float32")
        self._takes_cohorts = on_gpu
        placed = list(zip(self._hosts, self._places))
        with workload.code:
            share_out(self._hosts, placed, lambda _, pair: self._open(workload, *pair))

    def _place_workers(self, found: int) -> None:
        if self.gpus is None and self.kind.prefers_gpus:
            self.gpus = [0] if found else []
            if not found:
                log.info("PyTorch finds no GPU, so it runs on the CPU")
            elif self.workers is None and len(self._hosts) > 1:
                for host in self._hosts:
                    host.close()
                self._hosts = [self._host(alone=True)]
        gpus = list(self.gpus or [])
        for gpu in gpus:
            self.kind.check_gpu(gpu, found)
        self._places = [gpus[i % len(gpus)] if gpus else None for i in range(len(self._hosts))]
        self.device = f"gpu {','.join(map(str, gpus))}" if gpus else "cpu"

    def _open(self, workload: Workload, host: Any, gpu: int | None) -> None:
        if not isinstance(host, Local):
            host.call("use_code", workload.code)  # First, as the workload may hold its classes.
        sharers = self._sharers * self._places.count(gpu)
        host.call("open", workload, Place(gpu, sharers))

    @cached_property
    def versions(self) -> dict[str, str]:
        return dict(self._hosts[0].call("versions"))

    def description(self) -> str:
        count = len(self._hosts)
        return f"{self.name} on {self.device}, {count} worker{'s' * (count > 1)}"

    def _map(
        self, method: str, weights: np.ndarray, jobs: Sequence[Any], *options: Any
    ) -> list[Any]:
        loaded = set()

        def work(host: Any, job: Any) -> Any:
            if host not in loaded:
                host.call("load", weights)
                loaded.add(host)
            return host.call(method, job, *options)

        assert self._workload is not None
        with self._workload.code:
            return share_out(self._hosts, jobs, work)

    def habits(self) -> list[Habits]:
        """What the user's code has done in each worker since it began."""
        return [host.call("habits") for host in self._hosts]

    def train(self, weights: np.ndarray, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        """With `on_device`, the matrices stay tensors where one device in this process has all."""
        if self._takes_cohorts and len(self._hosts) == 1:
            stays = on_device and isinstance(self._hosts[0], Local)
            trained: list[Trained] = self._map("train", weights, [tasks], stays)
            return trained[0]
        # Longest first, so that workers finish together.
        order = sorted(range(len(tasks)), key=lambda index: -tasks[index].steps)
        count = min(len(self._hosts), len(tasks)) if self._takes_cohorts else len(tasks)
        groups = [order[start::count] for start in range(count)]
        parts = self._map("train", weights, [[tasks[i] for i in group] for group in groups])
        return Trained.joined(parts, [index for group in groups for index in group])

    def logits(self, weights: np.ndarray, requests: Sequence[Request]) -> list[np.ndarray]:
        assert self._workload is not None
        side = self._workload.test
        shapes = [(len(request.parts), len(request.images), side.classes) for request in requests]
        results = [np.full(shape, np.nan, np.float32) for shape in shapes]
        if not np.isfinite(weights).all():  # Caffe's max pooling would hide that.
            return results
        jobs, places = [], []
        for request, result in zip(requests, results):
            size = side.data.batch_size * _BATCHES_A_JOB
            if self._takes_cohorts:
                size = max(size, -(-len(request.images) // len(self._hosts)))
            for start in range(0, len(request.images), size):
                jobs.append(request._replace(images=request.images[start : start + size]))
                places.append(result[:, start : start + size])
        for place, logits in zip(places, self._map("logits", weights, jobs)):
            place[...] = logits
        return results

    def inspect(self, weights: np.ndarray, inspection: Inspection) -> list[np.ndarray]:
        assert self._workload is not None
        side, count = self._workload.test, len(inspection.images)
        shapes = [(count, *side.graph.shapes[value][1:]) for value in inspection.taps]
        if not (count and np.isfinite(weights).all()):
            return [np.full(shape, np.nan, np.float32) for shape in shapes]
        size = side.data.batch_size
        jobs = [inspection.rows(slice(start, start + size)) for start in range(0, count, size)]
        return [np.concatenate(parts) for parts in zip(*self._map("inspect", weights, jobs))]


def parse_gpus(given: str | int | Sequence[int] | None) -> list[int] | None:
    if given is None or not isinstance(given, (str, int)):
        return None if given is None else list(given)
    ids = [] if given == "none" else [id.strip() for id in str(given).split(",")]
    require(
        all(id.isdecimal() for id in ids), f"--gpu takes ids such as 0,1 or none, not '{given}'"
    )
    return list(dict.fromkeys(map(int, ids)))
