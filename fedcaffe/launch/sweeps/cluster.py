"""Runs a sweep's jobs on Ray. Folders and data travel with the tasks: no disk is shared.

A task advances its runs for a slice of time and sends the folders back, so a lost node costs at
most one slice. A slice ends early if what it saves would be too much to send at once.
"""

from __future__ import annotations

import logging
import os
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Dict, Sequence

from fedcaffe.engines.kind import Kind
from fedcaffe.launch.sweeps.jobs import Ended, Job, Runner
from fedcaffe.runs import board
from fedcaffe.runs.checkpoint import CHECKPOINT
from fedcaffe.runs.files import LOCK, write_atomically
from fedcaffe.runs.reader import FINAL, REPORT, UPDATES, Run
from fedcaffe.runs.writer import drop_set_aside, set_aside
from fedcaffe.version import __version__
from layers.datasets import Dataset, cache
from layers.datasets.arrays import Arrays
from layers.settings import InputError

Files = Dict[str, bytes]

SLICE_SECONDS = 300
SLICE_BYTES = 2**28
PATIENCE_SECONDS = 120
"""How long to wait for a node that fits a run, after the last one has left."""
_RETRIES = 5
# Each of these says that what comes before it is complete.
_WRITTEN_LAST = ["", CHECKPOINT, FINAL, REPORT]
_LOCAL = (LOCK, "__pycache__", board.FOLDER)
# No later round reads these.
_OUTPUTS = (
    UPDATES,
    "round_*.caffemodel",
    "*final.caffemodel",
    "*final.pt",
    "*report.html",
    "figures",
)


def _pack(folders: Sequence[Path], skipped: Sequence[str] = ()) -> list[Files]:
    """Runs that share a warm-up hold the same checkpoint, and equal files are sent once."""
    contents: dict[bytes, bytes] = {}
    packed: list[Files] = [{} for _ in folders]
    for files, folder in zip(packed, folders):
        for path in (path for path in folder.rglob("*") if path.is_file()):
            name = path.relative_to(folder).as_posix()
            if not any(
                Path(part).match(p) for part in name.split("/") for p in [*_LOCAL, *skipped]
            ):
                content = path.read_bytes()
                files[name] = contents.setdefault(content, content)
    return packed


def _unpack(files: Files, folder: Path) -> None:
    for name in sorted(files, key=lambda n: _WRITTEN_LAST.index(n if n in _WRITTEN_LAST else "")):
        write_atomically(folder / name, files[name])


def _work_on_node(
    packed: list[Files], job: Job, arrays: Arrays, checksum: str, options: dict[str, Any]
) -> tuple[list[Files], bool]:
    if options["version"] != __version__:
        raise InputError(f"a node has FedCaffe {__version__}, and the sweep {options['version']}")
    data = cache.keep(checksum, lambda: arrays).folder
    with tempfile.TemporaryDirectory(prefix="fedcaffe-") as scratch:
        folders = tuple(Path(scratch, str(index)) for index in range(len(packed)))
        for files, folder in zip(packed, folders):
            _unpack(files, folder)
        arguments = options["engine"], options["gpus"], data, options["seconds"], options["rounds"]
        done = Runner().work(replace(job, folders=folders), *arguments)
        return _pack(folders), done


class RayExecutor:
    def __init__(
        self,
        address: str,
        engine: Kind,
        gpus: Sequence[int] | None,
        data: dict[str, Dataset],
        memory: int,
        saved: int,
    ) -> None:
        """`data` is by checksum. A run needs `memory` bytes, and saves `saved` more each round."""
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            self._ray: Any = import_module("ray")
        except ImportError as error:
            raise InputError('--ray needs Ray: in the checkout, pip install ".[ray]"') from error
        self._connect(address)
        has_gpus = self._ray.cluster_resources().get("GPU", 0) >= 1
        if gpus and not has_gpus:
            self.close()
            raise InputError(f"--gpu: the cluster at {address} has no GPUs")
        # Caffe is usually a CPU build, so it takes a GPU only when asked to.
        on_gpu = bool(gpus) or (gpus is None and has_gpus and engine.prefers_gpus)
        self._options = {
            "engine": engine.name,
            "gpus": [0] if on_gpu else [],  # Ray shows a task only its own.
            "seconds": SLICE_SECONDS,
            "rounds": max(SLICE_BYTES // max(saved, 1), 1),
            "version": __version__,
        }
        self._needs = {"CPU": 1, "GPU": int(on_gpu), "memory": memory}
        if not self._fits():
            self.close()
            raise InputError(f"--ray {address}: {self._lack()}")
        self._task = self._ray.remote(
            num_cpus=1,
            num_gpus=int(on_gpu),
            memory=memory,
            max_retries=_RETRIES,
            scheduling_strategy="SPREAD",
        )(_work_on_node)
        self._data = {checksum: self._ray.put(each.arrays) for checksum, each in data.items()}

    def _connect(self, address: str) -> None:
        if address.startswith("ray://") and not find_spec("grpc"):
            raise InputError(f'--ray {address}: a ray:// address needs pip install "ray[client]"')
        try:
            self._ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            self.close()
            if "version" in str(error).lower():
                problem = "install the cluster's versions of Ray and Python here"
                raise InputError(f"--ray {address}: {problem}. {error}") from error
            raise InputError(f"--ray {address}: no cluster answers there ({error})") from error

    def _fits(self) -> bool:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        needs = self._needs.items()
        return any(all(node.get(name, 0) >= need for name, need in needs) for node in nodes)

    def _lack(self) -> str:
        gpu, memory = ", a GPU" * self._needs["GPU"], self._needs["memory"] / 2**30
        return (
            f"no node has a CPU{gpu} and the {memory:.1f} GiB of memory that a run needs; "
            "add such a node, or make the runs smaller"
        )

    def _next_to_end(self, running: list[Any]) -> Any:
        """None if no node that fits is left: Ray itself would wait for ever."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            ready, _ = self._ray.wait(running, timeout=min(PATIENCE_SECONDS, 10))
            if ready:
                return ready[0]
            if self._fits():
                deadline = time.monotonic() + PATIENCE_SECONDS
        return None

    def _submit(self, job: Job) -> Any:
        checksum = Run(job.folders[0]).info["data"]["train"]
        packed = _pack(job.folders, _OUTPUTS)
        return self._task.remote(packed, job, self._data[checksum], checksum, self._options)

    def run(self, jobs: Sequence[Job], ended: Ended) -> None:
        waiting = list(jobs)[::-1]
        running: dict[Any, Job] = {}
        while waiting or running:
            # Only as many as can run soon, since each holds its folders in memory.
            while waiting and len(running) <= self._ray.cluster_resources().get("CPU", 0):
                job = waiting.pop()
                running[self._submit(job)] = job
            ready = self._next_to_end(list(running))
            if ready is None:
                for job in [*running.values(), *waiting]:
                    ended(job, self._lack())
                return
            job = running.pop(ready)
            try:
                packed, done = self._ray.get(ready)
            except self._ray.exceptions.RayError as error:
                ended(job, str(getattr(error, "cause", None) or error))
                continue
            for files, folder in zip(packed, job.folders):
                set_aside(folder)
                _unpack(files, folder)
                drop_set_aside(folder)
                if Run(folder).settings.get("tensorboard"):
                    board.Board(Run(folder)).close()
            if done:
                ended(job, None)
            else:
                waiting.append(job)

    def close(self) -> None:
        self._ray.shutdown()
