"""Runs a sweep's jobs on Ray. Folders and data travel with the tasks: no disk is shared.

A task advances its runs for a slice of time and sends the folders back, so a lost node costs at
most one slice. A slice ends early if what it saves would be too much to send at once.
"""

from __future__ import annotations

import logging
import os
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Dict, Sequence

from fedcaffe.engines.kind import EngineKind
from fedcaffe.launch.sweeps.jobs import Ended, Job, Runner
from fedcaffe.nets.spec import require
from fedcaffe.runs import checkpoint, tensorboard_log
from fedcaffe.runs.checkpoint import CHECKPOINT
from fedcaffe.runs.files import LOCK, write_atomically
from fedcaffe.runs.reader import FINAL, REPORT, UPDATES, Run
from fedcaffe.runs.writer import drop_set_aside, set_aside
from fedcaffe.version import __version__
from layers.data.datasets import Dataset, cache
from layers.data.datasets.arrays import SplitArrays
from layers.loading.settings import InputError

log = logging.getLogger("fedcaffe")

Files = Dict[str, bytes]

SLICE_SECONDS = 300
SLICE_BYTES = 2**28
PATIENCE_SECONDS = 600
"""How long to wait for a node that fits a run. A cloud may take minutes to start one."""
_LEAST_QUEUE = 4
_RETRIES = 5
# Each of these says that what comes before it is complete.
_WRITTEN_LAST = ["", CHECKPOINT, FINAL, REPORT]
_LOCAL = (LOCK, "__pycache__", tensorboard_log.FOLDER)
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
    packed: list[Files], job: Job, arrays: SplitArrays, checksum: str, options: dict[str, Any]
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


def _do_nothing() -> None:
    """Stands in the queue for a run."""


def _same_place(address: str, other: str) -> bool:
    """Whether two `host:port` addresses may be one. A machine knows itself by several names."""
    (host, _, port), (other_host, _, other_port) = address.rpartition(":"), other.rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    return port == other_port and (host == other_host or host.startswith("127."))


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
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            self._ray: Any = import_module("ray")
        except ImportError as error:
            raise InputError('--ray needs Ray: in the checkout, pip install ".[ray]"') from error
        self._is_ours = False
        self._connect(address)
        self._needs = {"CPU": 1, "GPU": int(bool(gpus)), "memory": memory}
        if not (self._fits() or self._gains_a_node()):
            self.close()
            raise InputError(f"--ray {address}: {self._lack()}")
        # Caffe is usually a CPU build, so it takes a GPU only when asked to.
        if gpus is None and engine.prefers_gpus:
            self._take_gpus_if_any()
        on_gpu = bool(self._needs["GPU"])
        self._options = {
            "engine": engine.name,
            "gpus": [0] if on_gpu else [],  # Ray shows a task only its own.
            "seconds": SLICE_SECONDS,
            "rounds": max(SLICE_BYTES // max(saved, 1), 1),
            "version": __version__,
        }
        self._task = self._remote(_work_on_node)
        self._data = {checksum: self._ray.put(each.arrays) for checksum, each in data.items()}

    def _remote(self, work: Callable[..., Any]) -> Any:
        return self._ray.remote(
            num_cpus=1,
            num_gpus=self._needs["GPU"],
            memory=self._needs["memory"],
            max_retries=_RETRIES,
            scheduling_strategy="SPREAD",
        )(work)

    def _connect(self, address: str) -> None:
        """Join the cluster, unless the calling program has a session, which is then its own."""
        if self._ray.is_initialized():
            own = self._ray.get_runtime_context().gcs_address
            require(
                address == "auto" or address.startswith("ray://") or _same_place(address, own),
                f"--ray {address}: this program has called ray.init() for the cluster at {own}; "
                "give that address or auto, or call ray.shutdown() first",
            )
            return
        if address.startswith("ray://") and not find_spec("grpc"):
            raise InputError(f'--ray {address}: a ray:// address needs pip install "ray[client]"')
        self._is_ours = True
        try:
            self._ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            self.close()
            if "version" in str(error).lower():
                problem = "install the cluster's versions of Ray and Python here"
                raise InputError(f"--ray {address}: {problem}. {error}") from error
            raise InputError(f"--ray {address}: cannot join a cluster there ({error})") from error

    def _gains_a_node(self) -> bool:
        """Queue a task and wait, since an autoscaler adds nodes for queued tasks only."""
        minutes = PATIENCE_SECONDS / 60
        log.warning("So far %s. Waiting up to %g minutes for one", self._lack(""), minutes)
        probe = self._remote(_do_nothing).remote()
        ready, _ = self._ray.wait([probe], timeout=PATIENCE_SECONDS)
        self._ray.cancel(probe)
        return bool(ready)

    def _take_gpus_if_any(self) -> None:
        self._needs["GPU"] = 1
        if not self._fits():
            self._needs["GPU"] = 0
            log.info(
                "No node has a GPU, so the runs take CPUs. --gpu 0 asks an autoscaler for GPUs"
            )

    def _fits(self) -> bool:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        needs = self._needs.items()
        return any(all(node.get(name, 0) >= need for name, need in needs) for node in nodes)

    def _lack(self, remedy: str = "; add such a node, or make the runs smaller") -> str:
        gpu, memory = ", a GPU" * self._needs["GPU"], self._needs["memory"] / 2**30
        return f"no node has a CPU{gpu} and the {memory:.1f} GiB of memory that a run needs{remedy}"

    def _next_to_end(self, running: list[Any]) -> Any:
        """Wait for a task to end. None is if no node that fits is left: Ray would wait for ever."""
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
            # Each holds its folders in memory, but an autoscaler must see a queue to add nodes.
            most = 2 * self._ray.cluster_resources().get("CPU", 0) + _LEAST_QUEUE
            while waiting and len(running) < most:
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
                checkpoint.tidy(folder)
                if Run(folder).settings.get("tensorboard"):
                    tensorboard_log.TensorBoardLog(Run(folder)).close()
            if done:
                ended(job, None)
            else:
                waiting.append(job)

    def close(self) -> None:
        if self._is_ours:
            self._ray.shutdown()
