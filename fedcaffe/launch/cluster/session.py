"""A connection to a Ray cluster, and what each of our tasks or actors asks of it."""

from __future__ import annotations

import logging
import os
import socket
import time
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Sequence

from fedcaffe.engines.kind import EngineKind
from fedcaffe.nets.spec import require
from fedcaffe.version import __version__
from layers.loading.settings import InputError

log = logging.getLogger("fedcaffe")

PATIENCE_SECONDS = 600
"""How long to wait for a node that fits. A cloud may take minutes to start one."""
RETRIES = 5
"""How often lost work is done again. Work that always ends its process must not go on for ever."""


class Session:
    """Each task or actor is one `user` of a CPU, `memory` bytes and perhaps a GPU."""

    def __init__(
        self, address: str, engine: EngineKind, gpus: Sequence[int] | None, memory: int, user: str
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            self.ray: Any = import_module("ray")
        except ImportError as error:
            raise InputError('--ray needs Ray: in the checkout, pip install ".[ray]"') from error
        self._is_ours, self._user = False, user
        self._connect(address)
        self._needs = {"CPU": 1, "GPU": int(bool(gpus)), "memory": memory}
        if not (self.room() or self._gains_a_node()):
            self.close()
            raise InputError(f"--ray {address}: {self.lack()}")
        # Caffe is usually a CPU build, so it takes a GPU only when asked to.
        if gpus is None and engine.prefers_gpus:
            self._take_gpus_if_any()
        self.gpus = [0] if self._needs["GPU"] else []
        """As a task sees them. Ray shows it only its own."""

    def remote(self, work: Any, **options: Any) -> Any:
        """A function or a class, as Ray's decorator makes it."""
        return self.ray.remote(
            num_cpus=1,
            num_gpus=self._needs["GPU"],
            memory=self._needs["memory"],
            scheduling_strategy="SPREAD",
            **options,
        )(work)

    def _connect(self, address: str) -> None:
        """Join the cluster, unless the calling program has a session, which is then its own."""
        if self.ray.is_initialized():
            own = self.ray.get_runtime_context().gcs_address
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
            self.ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            self.close()
            if "version" in str(error).lower():
                problem = "install the cluster's versions of Ray and Python here"
                raise InputError(f"--ray {address}: {problem}. {error}") from error
            raise InputError(f"--ray {address}: cannot join a cluster there ({error})") from error

    def _gains_a_node(self) -> bool:
        """Queue a task and wait, since an autoscaler adds nodes for queued tasks only."""
        minutes = PATIENCE_SECONDS / 60
        log.warning("So far %s. Waiting up to %g minutes for one", self.lack(""), minutes)
        probe = self.remote(_do_nothing).remote()
        ready, _ = self.ray.wait([probe], timeout=PATIENCE_SECONDS)
        self.ray.cancel(probe)
        return bool(ready)

    def _take_gpus_if_any(self) -> None:
        self._needs["GPU"] = 1
        if not self.room():
            self._needs["GPU"] = 0
            log.info("No node has a GPU, so it runs on CPUs. --gpu 0 asks an autoscaler for GPUs")

    def room(self) -> int:
        """How many users the living nodes hold at once."""
        needs = [(name, need) for name, need in self._needs.items() if need]
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        return sum(int(min(node.get(name, 0) // need for name, need in needs)) for node in nodes)

    def lack(self, remedy: str = "; add such a node, or make the runs smaller") -> str:
        gpu, memory = ", a GPU" * self._needs["GPU"], self._needs["memory"] / 2**30
        needed = f"a CPU{gpu} and the {memory:.1f} GiB of memory"
        return f"no node has {needed} that {self._user} needs{remedy}"

    def next_to_end(self, running: list[Any]) -> Any:
        """Wait for a call to end. None is if no node that fits is left: Ray would wait for ever."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            ready, _ = self.ray.wait(running, timeout=min(PATIENCE_SECONDS, 10))
            if ready:
                return ready[0]
            if self.room():
                deadline = time.monotonic() + PATIENCE_SECONDS
        return None

    def close(self) -> None:
        if self._is_ours:
            self.ray.shutdown()


def require_version(drivers: str) -> None:
    """Refuse, on a node, to work for another version of FedCaffe."""
    require(
        drivers == __version__, f"a node has FedCaffe {__version__}, and this machine {drivers}"
    )


def _do_nothing() -> None:
    """Stands in the queue for real work."""


def _same_place(address: str, other: str) -> bool:
    """Whether two `host:port` addresses may be one. A machine knows itself by several names."""
    (host, _, port), (other_host, _, other_port) = address.rpartition(":"), other.rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    return port == other_port and (host == other_host or host.startswith("127."))
