"""Says how far a sweep has come, and what has failed."""

from __future__ import annotations

import datetime
import logging
import math
import time
from pathlib import Path
from typing import Callable, Collection, Iterator, TypeVar

from fedcaffe.launch.sweeps.jobs import Executor, Job
from fedcaffe.runs.alike import kind_of

log = logging.getLogger("fedcaffe")

T = TypeVar("T")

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


def time_left(seconds: float, done: int, count: int, at_once: int) -> datetime.timedelta:
    """In waves, since the jobs beside one that ends are nearly done too."""
    waves_done, waves = math.ceil(done / at_once), math.ceil(count / at_once)
    return datetime.timedelta(seconds=int(seconds / waves_done * (waves - waves_done)))


def run_jobs(
    executor: Executor, jobs: list[Job], what: str, on_finished: OnFinished | None = None
) -> dict[Path, str]:
    failures: dict[Path, str] = {}
    kinds: set[str] = set()
    ended_jobs, started, at_once = [], time.monotonic(), max(executor.at_once(), 1)

    def ended(job: Job, failure: str | None) -> None:
        ended_jobs.append(job)
        done = len(ended_jobs)
        left = time_left(time.monotonic() - started, done, len(jobs), at_once)
        if failure is None:
            if on_finished:
                on_finished(job.folders[0])
            bar = ("#" * (_BAR * done // len(jobs))).ljust(_BAR, ".")
            log.info(
                "%s %d/%d  %s left  [%s]  %s", what, done, len(jobs), left, bar, job.folders[0]
            )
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
