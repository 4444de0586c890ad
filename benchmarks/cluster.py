"""One run on two Ray hosts of one core each, beside the same run on two local workers."""

from __future__ import annotations

import json
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import fedcaffe
from benchmarks.hosts import ADDRESS, Hosts, isolated

COHORTS = {10: 40, 1000: 8}
"""With the rounds of each. The first half is not timed, so that every worker has started."""


def _settings(cohort: int) -> dict[str, Any]:
    """MnistNet at batch 32, with about 60 images a participant."""
    shares = {"participants": 1000, "partition": "equal", "batch_size": 32}
    scoring = {"evaluation": {"images": 2000, "parts": False}, "report": False}
    return {"layers.data": shares, "cohort": cohort, "rounds": COHORTS[cohort], **scoring}


def _run(hosts: Hosts, cohort: int, data: str | None, ray: str | None) -> tuple[Any, Any]:
    """The medians of a round's seconds, bytes out and bytes in; and the last weights."""
    marks = []
    weights: list[np.ndarray] = []

    def mark(round: fedcaffe.Round) -> None:
        marks.append((time.perf_counter(), *hosts.traffic()))
        weights[:] = [round.weights.copy()]

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"engine": "torch", "gpu": "none", "workers": 2, "ray": ray}
        given = {"settings": _settings(cohort), "data": data, "out": Path(folder, "run")}
        fedcaffe.train("mnist", "clean", on_round=mark, **options, **given)  # type: ignore[arg-type]
    return np.median(np.diff(marks[len(marks) // 2 :], axis=0), axis=0), weights[0]


def _measure(data: str | None, passes: int) -> list[list[Any]]:
    hosts, rows = Hosts(), []
    hosts.add()
    hosts.add()
    for cohort in COHORTS:
        pairs = [[_run(hosts, cohort, data, ray) for ray in (None, ADDRESS)] for _ in range(passes)]
        local, spread = np.median([[figures for figures, _ in pair] for pair in pairs], axis=0)
        is_same = all(np.array_equal(one[1], other[1]) for one, other in pairs)
        times = local[0], spread[0], spread[0] / local[0]
        rows.append([cohort, *times, *spread[1:] / 1e6, is_same])
    return rows


def rows(data: str | None, passes: int) -> Any:
    result = isolated(__name__, json.dumps([data, passes]))
    if result.returncode:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
