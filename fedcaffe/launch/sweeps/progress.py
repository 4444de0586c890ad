"""Says how far a sweep has come, and what has failed."""

from __future__ import annotations

import datetime
import logging
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Collection, Iterator, Mapping, TypeVar

from fedcaffe.launch.sweeps.jobs import Executor, Job
from fedcaffe.runs.records import METRICS
from fedcaffe.runs.similar_messages import kind_of

log = logging.getLogger("fedcaffe")

T = TypeVar("T")

BAR_SECONDS = 30.0
_PROGRESS_SECONDS = 3
_BAR = 20

OnFinished = Callable[[Path], None]
"""Is given each run's folder as it is finished."""


def with_progress(items: Collection[T], doing: str) -> Iterator[T]:
    log.info("%s %d run%s", doing, len(items), "s" * (len(items) > 1))
    said = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - said > _PROGRESS_SECONDS:
            log.info("%s %d/%d", doing, done, len(items))
            said = time.monotonic()
        yield item


class Bar:
    """One bar and estimate for all of a sweep's jobs, by the rounds that their folders hold."""

    def __init__(self, rounds: Mapping[Job, range]) -> None:
        self._rounds = rounds
        self._ended: set[tuple[Path, ...]] = set()
        self._total = sum(map(len, rounds.values()))
        self._started = time.monotonic()
        self._done, self._seconds = 0, 0.0

    def end(self, job: Job) -> None:
        self._ended.add(job.folders)

    def line(self) -> str:
        done = sum(map(self._done_by, self._rounds))
        # Ray sends rounds back in slices, so the pace is taken when some arrive.
        if done > self._done:
            self._done, self._seconds = done, time.monotonic() - self._started
        filled = "#" * (_BAR * self._done // max(self._total, 1))
        line = f"[{filled:.<{_BAR}}]  {self._done}/{self._total} rounds"
        if not self._done:
            return line
        left = self._seconds / self._done * (self._total - self._done)
        return f"{line}  {datetime.timedelta(seconds=int(left))} left"

    @contextmanager
    def shown(self) -> Iterator[None]:
        stopped = threading.Event()

        def show() -> None:
            while not stopped.wait(BAR_SECONDS):
                log.info("%s", self.line())

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _done_by(self, job: Job) -> int:
        rounds = self._rounds[job]
        if job.folders in self._ended:
            return len(rounds)
        reached = _last_recorded_round(job.folders[0])
        return len(range(rounds.start, min(reached + 1, rounds.stop)))


def _last_recorded_round(folder: Path) -> int:
    """Not from the checkpoint, which Windows cannot replace while it is being read."""
    try:
        rows = (folder / METRICS).read_bytes()
    except OSError:  # A damaged folder is for its run to report.
        return 0
    return max(map(int, re.findall(rb"\n(\d+),", rows)), default=0)


def run_jobs(
    executor: Executor, jobs: list[Job], what: str, bar: Bar, on_finished: OnFinished | None = None
) -> dict[Path, str]:
    failures: dict[Path, str] = {}
    kinds: set[str] = set()
    ended_jobs = []

    def ended(job: Job, failure: str | None) -> None:
        ended_jobs.append(job)
        bar.end(job)
        done = len(ended_jobs)
        if failure is None:
            if on_finished:
                on_finished(job.folders[0])
            log.info("%s %d/%d  %s", what, done, len(jobs), job.folders[0])
            return
        failures[job.folders[0]] = failure
        kind = kind_of(failure.replace(str(job.folders[0]), ""))
        if kind in kinds:
            log.info("%s %d/%d  failed as above  %s", what, done, len(jobs), job.folders[0])
        else:
            log.warning("%s %s failed: %s", what, job.folders[0], failure)
        kinds.add(kind)

    if jobs:
        log.info("Starting %d %s%s", len(jobs), what, "s" * (len(jobs) > 1))
        executor.run(jobs, ended)
    return failures
