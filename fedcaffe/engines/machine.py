"""The cores and memory that this process may really use."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Iterator

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    import joblib  # Slow to import. It knows of affinity and of containers' CPU quotas.

    return int(joblib.cpu_count())


def available_bytes() -> int:
    return int(min([psutil.virtual_memory().available, *_group_limits()]))


def address_space_left() -> float:
    """What `ulimit -v` leaves to this one process."""
    if sys.platform != "linux":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit < 0 else limit - psutil.Process().memory_info().vms


def _group_limits() -> Iterator[int]:
    """Of this process's control group, v1 or v2, and of each above it, where Slurm puts them."""
    lines = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.is_file() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # It is not mounted here, or says "max".
                yield int((_GROUPS / controllers / folder / file).read_text())
