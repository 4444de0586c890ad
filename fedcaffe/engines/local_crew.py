"""Workers on this machine: one in this process, or several in its children."""

from __future__ import annotations

import itertools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Sequence

import numpy as np

from fedcaffe.engines.crew import Crew, Job, Keep, RecentModels
from fedcaffe.engines.kind import EngineKind, Place
from fedcaffe.engines.processes import Local, share_out
from fedcaffe.engines.worker import Habits, Worker
from fedcaffe.nets.workload import Workload

log = logging.getLogger("fedcaffe")


class LocalCrew(Crew):
    """`sharers` is how many crews use the same GPUs at once.

    Unless its size `is_asked`, a crew that finds a GPU by itself shrinks to one worker.
    """

    def __init__(
        self, kind: EngineKind, size: int, is_asked: bool, gpus: Sequence[int] | None, sharers: int
    ) -> None:
        self._kind, self._is_asked, self._sharers = kind, is_asked, sharers
        self.size, self.gpus = size, gpus
        self._hosts: list[Any] = []
        numbers = itertools.count()
        self._models = RecentModels(lambda weights: next(numbers))
        self._held: dict[Any, set[int]] = {}
        """The numbers of the models that each host has."""
        self._starting: dict[Any, Future[Any]] = {}

    def open(self, workload: Workload) -> None:
        self._workload = workload
        if not self._hosts:
            self._start(self.size)
            found = share_out(self._hosts, self._hosts, lambda _, host: host.call("start"))[0]
            self._place_workers(found)
        placed = list(zip(self._hosts, self._places))
        share_out(self._hosts, placed, lambda _, pair: self._open(workload, *pair))

    def _start(self, size: int) -> None:
        factory = partial(Worker, self._kind)
        for _ in range(size):
            self._hosts.append(self._kind.host(factory, size == 1, bool(self.gpus)))
        self.size = self._first_size = size
        self.is_in_process = isinstance(self._hosts[0], Local)

    def grow(self, size: int) -> None:
        """Start further workers on the CPU without waiting, and take on those that have started.

        When they join is a matter of timing, so they get none of the user's code, which may keep
        values of its own.
        """
        if size <= len(self._hosts) or self._hosts[0].call("has_users_code"):
            return
        for _ in range(size - len(self._hosts) - len(self._starting)):
            host = self._kind.host(partial(Worker, self._kind), alone=False, on_gpu=False)
            thread = ThreadPoolExecutor(1)
            self._starting[host] = thread.submit(host.call, "start")
            thread.shutdown(wait=False)
        for host in [host for host, start in self._starting.items() if start.done()]:
            self._hosts.append(host)
            self._places.append(None)
            self._starting.pop(host).result()
            self._open(self._workload, host, None)
            self.size, self.is_in_process = len(self._hosts), False

    def _place_workers(self, found: int) -> None:
        if self.gpus is None and self._kind.prefers_gpus:
            self.gpus = [0] if found else []
            if not found:
                log.info("PyTorch finds no GPU, so it runs on the CPU")
            elif not self._is_asked and self.size > 1:
                self.close()
                self._start(1)
        gpus = list(self.gpus or [])
        for gpu in gpus:
            self._kind.check_gpu(gpu, found)
        self._places = [gpus[i % len(gpus)] if gpus else None for i in range(self.size)]

    def _open(self, workload: Workload, host: Any, gpu: int | None) -> None:
        if not isinstance(host, Local):
            host.call("use_code", workload.code)  # First, as the workload may hold its classes.
        sharers = self._sharers * self._places.count(gpu)
        host.call("open", workload, Place(gpu, sharers))

    def run(self, models: Sequence[np.ndarray], jobs: Sequence[Job], keep: Keep) -> None:
        numbers = [] if self.is_in_process else self._models.published(models)
        loaded: dict[Any, int] = {}

        def work(host: Any, index: int) -> None:
            job = jobs[index]
            if loaded.get(host) != job.model:
                loaded[host] = job.model
                if isinstance(host, Local):
                    host.call("load", models[job.model])
                else:
                    self._load(host, numbers[job.model], models[job.model])
            keep(index, host.call(job.method, *job.arguments))

        has_grown = self.size > self._first_size
        is_users = has_grown and any(job.has_users_code for job in jobs)
        share_out(
            self._hosts[: self._first_size] if is_users else self._hosts, range(len(jobs)), work
        )

    def _load(self, host: Any, number: int, weights: np.ndarray) -> None:
        held = self._held.get(host, set()).intersection(self._models.kept)
        host.call("load_numbered", number, None if number in held else weights, held)
        self._held[host] = held | {number}

    def habits(self) -> list[Habits]:
        return [host.call("habits") for host in self._hosts[: self._first_size]]

    def versions(self) -> dict[str, str]:
        return dict(self._hosts[0].call("versions"))

    def close(self) -> None:
        for host in [*self._hosts, *self._starting]:
            host.close()
        self._hosts, self._starting = [], {}
