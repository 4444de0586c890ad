"""A sweep's unit of work: run folders that have their files, advanced together."""

from __future__ import annotations

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Callable, Optional, Protocol, Sequence

from fedcaffe.config.experiment import MAX_ROUNDS
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.processes import Child, share_out
from fedcaffe.errors import RunError
from fedcaffe.launch.driver import advance, finish
from fedcaffe.runs.resolved import stored_project
from fedcaffe.runs.writer import open_run
from fedcaffe.simulation.prepared.setup import prepare
from layers.loading import python_objects
from layers.loading.settings import InputError
from layers.user_code import trust


@dataclass(frozen=True)
class Job:
    folders: tuple[Path, ...]
    until: int | None = None
    """The last of the rounds that several runs share. None finishes a single run."""
    model: tuple[str, bytes] | None = None
    """The name and the pickle of a model that only the sweep's own process has."""
    data: Path | None = None
    """What a user's function gave, so that it is not called again."""
    workers: int = 1
    vouchers: frozenset[str] = frozenset()
    """The code that the sweep has let run. A node knows nothing of its user."""
    code_folders: tuple[Path, ...] = ()
    """The study's, for modules that its code imports by a computed name."""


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
        trust.accept(job.vouchers)
        if job.model:
            python_objects.unpack(*job.model)
        data = data or job.data
        engine = Engine(engine_name, gpus, workers=1, sharers=self._gpu_sharers)
        with engine, ExitStack() as stack:
            projects = [stored_project(folder, data, job.code_folders) for folder in job.folders]
            simulations = [prepare(project, engine) for project in projects]
            opened = [open_run(*pair, resume=True) for pair in zip(simulations, job.folders)]
            writers = [stack.enter_context(each) for each in opened]
            leader = min(writers, key=lambda writer: writer.round)
            engine.worker_count = min(job.workers, leader.simulation.experiment.cohort_size)
            engine.open(leader.simulation.workload)
            last = job.until or simulations[0].experiment.rounds
            state = advance(writers, engine, min(last, leader.state().round + most_rounds), seconds)
            done = state.round >= last
            if done and job.until is None:
                finish(writers[0], engine, state)
            return done

    def close(self) -> None:
        """Each job closes its own engine."""


class _Slot:
    """One process that runs jobs, replaced after a failure."""

    def __init__(self, gpus: Sequence[int] | None) -> None:
        self.gpus = gpus
        self.child: Child | None = None

    def close(self) -> None:
        child, self.child = self.child, None
        if child:
            child.close()


class LocalExecutor:
    """Whole runs side by side, which wastes less than sharing each round among the cores."""

    def __init__(self, engine: str, gpus: Sequence[int], count: int) -> None:
        self._engine, self._is_on_cpu = engine, not gpus
        self._new_runner = partial(Runner, math.ceil(count / len(gpus)) if gpus else 1)
        self._slots = [_Slot([gpus[i % len(gpus)]] if gpus else gpus) for i in range(count)]

    def run(self, jobs: Sequence[Job], ended: Ended) -> None:
        """Every run waits for the warm-ups, so the last of those share the cores left idle."""
        count = len(self._slots)
        last = len(jobs) % count
        if not (self._is_on_cpu and all(job.until for job in jobs) and 0 < last <= count / 2):
            self._run(self._slots, jobs, ended)
            return
        self._run(self._slots, jobs[:-last], ended)
        for slot in self._slots[last:]:
            slot.close()  # The workers need its memory.
        widened = [replace(job, workers=count // last) for job in jobs[-last:]]
        self._run(self._slots[:last], widened, ended)

    def _run(self, slots: Sequence[_Slot], jobs: Sequence[Job], ended: Ended) -> None:
        def work(slot: _Slot, job: Job) -> None:
            slot.child = slot.child or Child(self._new_runner)
            try:
                slot.child.call("work", job, self._engine, slot.gpus)
            except (InputError, RunError, MemoryError) as error:
                if slot.child:  # Otherwise the sweep itself was stopped.
                    slot.close()
                    ended(job, str(error))
            else:
                ended(job, None)

        share_out(slots, jobs, work)

    def close(self) -> None:
        for slot in self._slots:
            slot.close()
