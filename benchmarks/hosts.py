"""A Ray cluster of separate hosts on one Linux machine, which nothing outside can reach.

`isolated` runs a program in a network of its own, where `Hosts` makes it the head. Each further
host has its own network, processes, temporary files and cache, and a cable to the head's switch.
Nodes start through Ray's own classes, since `ray start` joins none while Ray is held to loopback.
"""

from __future__ import annotations

import atexit
import json
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Sequence

HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
_APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_ISOLATED = _APART + ([] if getattr(os, "geteuid", int)() == 0 else ["--map-root-user"])
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Notice a dead node in seconds, and not in the usual half minute.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    # The same for a task on a silent host, which usually takes seven minutes.
    "RAY_grpc_client_keepalive_time_ms": "2000",
    "RAY_grpc_client_keepalive_timeout_ms": "10000",
}
_STORE_BYTES = 2**29
_PATIENCE_SECONDS = 120


def can_isolate() -> bool:
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode == 0


def isolated(module: str, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a Python module. All that it starts ends with it."""
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:
        own = {"RAY_TMPDIR": scratch, "PYTHONPATH": str(Path(__file__).absolute().parents[1])}
        own.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())  # Its hosts share it.
        command = [*_ISOLATED, sys.executable, "-m", module, *arguments]
        environment = {**os.environ, **_ENVIRONMENT, **own}
        return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def _ip(words: str) -> str:
    return subprocess.run(
        ["ip", *words.split()], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def _start_node(address: str, cpus: int, **options: Any) -> Any:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    resources = {"num_cpus": cpus, "num_gpus": 0, "object_store_memory": _STORE_BYTES}
    ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0}
    settings: dict[str, Any] = {**resources, **ports, **options, "include_dashboard": False}
    return Node(RayParams(node_ip_address=address, **settings), head=address == HEAD)


class Hosts:
    """The head, which has no CPU to give, and is where the calling program runs.

    The other hosts see the `hidden` folders as empty.
    """

    def __init__(self, hidden: Sequence[Path] = ()) -> None:
        import ray

        for words in ("link set lo up", "link add switch type bridge", "link set switch up"):
            _ip(words)
        _ip(f"address add {HEAD}/24 dev switch")
        self._head = _start_node(HEAD, 0, gcs_server_port=6379)
        self._hidden = [str(folder) for folder in hidden]
        self.hosts: list[subprocess.Popen[str]] = []
        ray.init(ADDRESS, _node_ip_address=HEAD, logging_level=logging.ERROR, log_to_driver=False)
        atexit.register(ray.shutdown)  # Before the head ends, or Ray takes that for a failure.

    def add(self, cpus: int = 1) -> None:
        """Start a host, and wait until it is a node."""
        number = len(self.hosts)
        command = [*_APART, sys.executable, "-m", __name__, str(number), str(cpus), *self._hidden]
        host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert host.stdin and host.stdout
        self.hosts.append(host)
        host.stdout.readline()
        _ip(f"link add cable{number} type veth peer name eth0 netns {host.pid}")
        _ip(f"link set cable{number} master switch up")
        print(file=host.stdin, flush=True)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _address(number) not in self._living():
            if host.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"host {number} did not join the cluster")
            time.sleep(0.1)

    def _living(self) -> list[str]:
        import ray

        return [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]

    def lose(self, number: int) -> None:
        """As in a power cut: it falls silent first, and so says goodbye to nobody."""
        _ip(f"link set cable{number} down")
        self.hosts[number].kill()

    def traffic(self) -> tuple[int, int]:
        """The bytes that have gone to the hosts, and come from them."""
        links = json.loads(_ip("-json -statistics link show master switch"))
        sent, received = ([link["stats64"][way]["bytes"] for link in links] for way in ("tx", "rx"))
        return sum(sent), sum(received)


def _address(number: int) -> str:
    return f"10.77.0.{number + 2}"


def _serve(number: int, cpus: int, hidden: Sequence[str]) -> None:
    own = os.environ["RAY_TMPDIR"]
    for folder in [*hidden, own, "/dev/shm"]:
        subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
    os.chdir(own)
    os.environ.update(TMPDIR=own, FEDCAFFE_CACHE=os.path.join(own, "cache"))
    print("apart", flush=True)
    input()
    for words in (
        "link set lo up",
        f"address add {_address(number)}/24 dev eth0",
        "link set eth0 up",
    ):
        _ip(words)
    node = _start_node(_address(number), cpus, gcs_address=ADDRESS)
    while node.live_processes():
        time.sleep(1)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
