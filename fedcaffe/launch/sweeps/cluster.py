"""Runs a sweep's jobs on Ray. Folders and data travel with the tasks: no disk is shared.

A task advances its runs for a slice of time and sends the folders back, so a lost node costs at
most one slice. A slice ends early if what it saves would be too much to send at once.
"""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

from fedcaffe.engines.kind import EngineKind
from fedcaffe.launch.cluster.folders import OUTPUTS, Files, pack, unpack
from fedcaffe.launch.cluster.session import RETRIES, Session, require_version
from fedcaffe.launch.sweeps.jobs import Ended, Job, Runner
from fedcaffe.runs import checkpoint, tensorboard_log
from fedcaffe.runs.reader import Run
from fedcaffe.runs.writer import drop_set_aside, set_aside
from fedcaffe.version import __version__
from layers.data.datasets import Dataset, cache
from layers.data.datasets.arrays import SplitArrays

SLICE_SECONDS = 300
SLICE_BYTES = 2**28
_LEAST_QUEUE = 4


def _work_on_node(
    packed: list[Files], job: Job, arrays: SplitArrays, checksum: str, options: dict[str, Any]
) -> tuple[list[Files], bool]:
    require_version(options["version"])
    data = cache.keep(checksum, lambda: arrays).folder
    with tempfile.TemporaryDirectory(prefix="fedcaffe-") as scratch:
        folders = tuple(Path(scratch, str(index)) for index in range(len(packed)))
        for files, folder in zip(packed, folders):
            unpack(files, folder)
        arguments = options["engine"], options["gpus"], data, options["seconds"], options["rounds"]
        done = Runner().work(replace(job, folders=folders), *arguments)
        return pack(folders), done


class RayExecutor:
    def __init__(
        self,
        address: str,
        engine: EngineKind,
        gpus: Sequence[int] | None,
        data: dict[str, Dataset],
        memory: int,
        saved: int,
    ) -> None:
        """`data` is by checksum. A run needs `memory` bytes, and saves `saved` more each round."""
        self._session = Session(address, engine, gpus, memory, "a run")
        self._ray = self._session.ray
        self._options = {
            "engine": engine.name,
            "gpus": self._session.gpus,
            "seconds": SLICE_SECONDS,
            "rounds": max(SLICE_BYTES // max(saved, 1), 1),
            "version": __version__,
        }
        self._task = self._session.remote(_work_on_node, max_retries=RETRIES)
        self._data = {checksum: self._ray.put(each.arrays) for checksum, each in data.items()}

    def _submit(self, job: Job) -> Any:
        checksum = Run(job.folders[0]).info["data"]["train"]
        packed = pack(job.folders, OUTPUTS)
        return self._task.remote(packed, job, self._data[checksum], checksum, self._options)

    def run(self, jobs: Sequence[Job], ended: Ended) -> None:
        waiting = list(jobs)[::-1]
        running: dict[Any, Job] = {}
        while waiting or running:
            # Each holds its folders in memory, but an autoscaler must see a queue to add nodes.
            most = 2 * self._ray.cluster_resources().get("CPU", 0) + _LEAST_QUEUE
            while waiting and len(running) < most:
                job = waiting.pop()
                running[self._submit(job)] = job
            ready = self._session.next_to_end(list(running))
            if ready is None:
                for job in [*running.values(), *waiting]:
                    ended(job, self._session.lack())
                return
            job = running.pop(ready)
            try:
                packed, done = self._ray.get(ready)
            except self._ray.exceptions.RayError as error:
                ended(job, str(getattr(error, "cause", None) or error))
                continue
            for files, folder in zip(packed, job.folders):
                set_aside(folder)
                unpack(files, folder)
                drop_set_aside(folder)
                checkpoint.tidy(folder)
                if Run(folder).settings.get("tensorboard"):
                    tensorboard_log.TensorBoardLog(Run(folder)).close()
            if done:
                ended(job, None)
            else:
                waiting.append(job)

    def close(self) -> None:
        self._session.close()
