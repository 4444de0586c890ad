"""A sweep's unit of work: run folders that have their files, advanced together."""

from __future__ import annotations

import logging
import math
import os
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Callable, Iterator, Optional, Protocol, Sequence

from fedcaffe.config.experiment import MAX_ROUNDS
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.local_crew import LocalCrew
from fedcaffe.engines.processes import Child, share_out
from fedcaffe.errors import RunError
from fedcaffe.launch.driver import advance, finish
from fedcaffe.launch.study import Study
from fedcaffe.runs.writer import open_run
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from layers.loading.settings import InputError


@dataclass(frozen=True)
class Job:
    folders: tuple[Path, ...]
    study: Study
    until: int | None = None
    """The last of the rounds that several runs share. None finishes a single run."""
    data: Path | None = None
    """What a user's function gave, so that it is not called again."""
    cores: Path | None = None
    """A file whose size is the number of cores that the job may use by now."""


Ended = Callable[[Job, Optional[str]], None]
"""Hears of each job's end, with the reason if it failed."""


class Executor(Protocol):
    def run(self, jobs: Sequence[Job], ended: Ended) -> None: ...

    def close(self) -> None: ...


class Runner:
    def __init__(self, gpu_sharers: int = 1) -> None:
        self._gpu_sharers = gpu_sharers
        # Warnings from runs side by side would mingle. Each run's folder and the report have them.
        logging.getLogger("fedcaffe").addHandler(logging.NullHandler())

    def work(
        self,
        job: Job,
        engine_name: str,
        gpus: Sequence[int] | None,
        data: Path | None = None,
        seconds: float = math.inf,
        most_rounds: int = MAX_ROUNDS,
    ) -> bool:
        """Advance the job for about that long, or that far, and say whether it is done."""
        data = data or job.data
        engine = Engine(engine_name, gpus, workers=1, sharers=self._gpu_sharers)
        with engine, ExitStack() as stack:
            projects = [job.study.project(folder, data) for folder in job.folders]
            simulations = [prepare(project, engine) for project in projects]
            opened = [open_run(*pair, resume=True) for pair in zip(simulations, job.folders)]
            writers = [stack.enter_context(each) for each in opened]
            leader = min(writers, key=lambda writer: writer.round)
            engine.open(leader.simulation.workload)
            last = job.until or simulations[0].experiment.rounds
            until = min(last, leader.state().round + most_rounds)
            widen = partial(_use_spare_cores, job, leader.simulation, engine)
            state = advance(writers, engine, until, seconds, before_round=widen)
            done = state.round >= last
            if done and job.until is None:
                finish(writers[0], engine, state)
            return done

    def close(self) -> None:
        """Each job closes its own engine."""


def _use_spare_cores(job: Job, simulation: Simulation, engine: Engine) -> None:
    if job.cores and isinstance(engine.crew, LocalCrew):
        engine.crew.grow(min(job.cores.stat().st_size, simulation.experiment.cohort_size))


class _Slot:
    """One process that runs jobs, replaced after a failure."""

    def __init__(self, gpus: Sequence[int] | None) -> None:
        self.gpus = gpus
        self.child: Child | None = None

    def close(self) -> None:
        child, self.child = self.child, None
        if child:
            child.close()


class _Cores:
    """Shares all cores among the jobs under way, once no job waits for one."""

    def __init__(self, folder: Path, count: int, jobs: int) -> None:
        self._folder, self._count, self._waiting = folder, count, jobs
        self._files: list[Path] = []
        self._lock = threading.Lock()

    @contextmanager
    def share(self) -> Iterator[Path]:
        """A job's `cores`, while it runs."""
        with self._lock:
            self._waiting -= 1
            file = self._folder / str(self._waiting)
            file.write_bytes(b".")
            self._files.append(file)
            self._deal()
        try:
            yield file
        finally:
            with self._lock:
                self._files.remove(file)
                self._deal()

    @property
    def are_jobs_waiting(self) -> bool:
        return self._waiting > 0

    def _deal(self) -> None:
        for number, file in enumerate([] if self._waiting else self._files):
            share = len(range(number, self._count, len(self._files)))
            os.truncate(file, max(share, file.stat().st_size))


class LocalExecutor:
    """Whole runs side by side, which wastes less than sharing each round among the cores.

    The last ones take the cores of those that have ended.
    """

    def __init__(self, engine: str, gpus: Sequence[int], count: int) -> None:
        self._engine, self._is_on_cpu = engine, not gpus
        self._new_runner = partial(Runner, math.ceil(count / len(gpus)) if gpus else 1)
        self._slots = [_Slot([gpus[i % len(gpus)]] if gpus else gpus) for i in range(count)]

    def run(self, jobs: Sequence[Job], ended: Ended) -> None:
        def work(slot: _Slot, job: Job) -> None:
            with cores.share() as file:
                failure = self._failure_of(
                    slot, replace(job, cores=file) if self._is_on_cpu else job
                )
            if not (cores.are_jobs_waiting or job.until):
                slot.close()  # The others' workers need its memory.
            ended(job, failure)

        with tempfile.TemporaryDirectory(prefix="fedcaffe-") as scratch:
            cores = _Cores(Path(scratch), len(self._slots), len(jobs))
            share_out(self._slots, jobs, work)

    def _failure_of(self, slot: _Slot, job: Job) -> str | None:
        slot.child = slot.child or Child(self._new_runner)
        try:
            slot.child.call("work", job, self._engine, slot.gpus)
        except (InputError, RunError, MemoryError) as error:
            if slot.child is None:  # The sweep itself was stopped.
                raise
            slot.close()
            return str(error)
        return None

    def close(self) -> None:
        for slot in self._slots:
            slot.close()
