"""Where the time of one compiled training step goes, on one core."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import work
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.pytorch.kernels.compiler import Call
from fedcaffe.engines.pytorch.kernels.recording import Recording

_SECONDS = 3


def profile(workload: str, data: str | None) -> dict[str, float]:
    """By kernel, its median seconds in a step on a full batch."""
    calls: list[Call] = []
    note = Recording._note

    def noting(recording: Recording, call: Call) -> None:
        note(recording, call)
        calls.append(call._replace(tensors=[]))  # Or its buffers could not be lent again.

    with Engine("torch", [], 1) as engine, mock.patch.object(Recording, "_note", noting):
        simulation = work.simulation_of(workload, data, engine)
        engine.open(simulation.workload)
        largest = int(simulation.roster.sizes.argmax())
        task = replace(simulation.roster.honest_task(1, largest), steps=1, rate_factor=0)
        engine.train(simulation.initial_weights(), [task])
        repeats, deadline = [], time.perf_counter() + _SECONDS
        while time.perf_counter() < deadline:
            repeats.append([_timed(call) for call in calls])
    seconds: Any = Counter()
    for call, median in zip(calls, np.median(repeats, axis=0)):
        module = call.source.__module__.rpartition(".")[2]
        seconds[f"{module}.{call.source.__name__.lstrip('_')}"] += median
    return dict(seconds.most_common())


def _timed(call: Call) -> float:
    started = time.perf_counter()
    call.run()
    return time.perf_counter() - started
