"""Runs one contender in processes of its own, and watches their memory."""

from __future__ import annotations

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import psutil


class Measured(NamedTuple):
    result: Any
    largest_process: float
    """Peak resident memory, in GB."""
    all_processes: float


def _rank_environments(ranks: int) -> list[dict[str, str]]:
    """What torchrun would set, on loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"TORCHELASTIC_RUN_ID": "bench", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared.update(
        WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo"
    )
    each = [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    return [{key: str(value) for key, value in values.items()} for values in each]


def _resident(process: psutil.Process, shares_once: bool) -> int:
    return int(process.memory_full_info().pss if shares_once else process.memory_info().rss)


def measure(
    function: str,
    python: str = sys.executable,
    ranks: int = 1,
    shares_once: bool = False,
    **arguments: Any,
) -> Measured:
    """Call a benchmark's function. With `shares_once`, pages that processes share count once."""
    command = [python, "-m", "benchmarks.child", function, json.dumps(arguments)]
    largest = total = 0
    with tempfile.TemporaryFile("w+") as out:
        environments = _rank_environments(ranks) if ranks > 1 else [{}]
        outputs = [out, *[subprocess.DEVNULL] * (ranks - 1)]
        children = [
            psutil.Popen(command, stdout=output, env={**os.environ, **own})
            for output, own in zip(outputs, environments)
        ]
        while any(child.poll() is None for child in children):
            with suppress(psutil.NoSuchProcess):
                family = [each for child in children for each in (child, *child.children(True))]
                sizes = [_resident(process, shares_once) for process in family]
                largest, total = max(largest, *sizes), max(total, sum(sizes))
            time.sleep(0.1)
        if failed := max(abs(child.returncode) for child in children):
            raise subprocess.CalledProcessError(failed, command)
        out.seek(0)
        return Measured(json.loads(out.readlines()[-1]), largest / 1e9, total / 1e9)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Barely trained models draw a warning in every round.
    module, name = sys.argv[1].split(".")
    print(
        json.dumps(getattr(import_module(f"benchmarks.{module}"), name)(**json.loads(sys.argv[2])))
    )
