"""FedCaffe's own rounds. It runs in real Caffe's Python too."""

from __future__ import annotations

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

from threadpoolctl import threadpool_limits

from benchmarks import work
from fedcaffe.engines.availability import real_caffe
from fedcaffe.engines.engine import Engine
from fedcaffe.launch.driver import advance
from fedcaffe.runs.writer import open_run
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.evaluation import evaluate
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState


def rounds(
    workload: str,
    data: str | None,
    engine: str,
    workers: int | None,
    gpu: bool = False,
    **settings: Any,
) -> list[tuple[float, float]]:
    """Seconds of training and of evaluation in each round."""
    with Engine(engine, [0] * gpu, workers) as chosen, threadpool_limits(1):
        simulation = work.simulation_of(workload, data, chosen, **settings)
        chosen.open(simulation.workload)
        state, times = ServerState.first(simulation), []
        for round in work.rounds(gpu):
            outcome = run_round(simulation, chosen, replace(state, round=round - 1))
            state, started = outcome.state, time.perf_counter()
            evaluate(simulation, chosen, state.weights)
            times.append((outcome.seconds, time.perf_counter() - started))
    return work.timed(times)


def _whole_rounds(
    simulation: Simulation, engine: Engine, count: int, ready: Callable[[], Any]
) -> float:
    """Seconds for each of `count` rounds after the first, rows and checkpoint included."""
    engine.open(simulation.workload)
    with tempfile.TemporaryDirectory() as folder, open_run(
        simulation, Path(folder), False
    ) as writer:
        advance([writer], engine, until=1)
        ready()
        started = time.perf_counter()
        advance([writer], engine, until=1 + count)
        return (time.perf_counter() - started) / count


def overhead(data: str | None) -> tuple[float, float]:
    """Seconds for a round on real Caffe, and for the solver.step and forward calls in it."""
    caffe, spent = real_caffe(), []

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return wrapper

    caffe.Net.forward = timed(caffe.Net.forward)
    caffe._caffe.Solver.step = timed(caffe._caffe.Solver.step)
    with Engine("caffe", [], 1) as engine:
        return _whole_rounds(
            work.simulation_of("mnist", data, engine), engine, 2, spent.clear
        ), sum(spent) / 2


def population(data: str | None, participants: int) -> float:
    """Seconds a round when each participant holds five images, so that overheads show."""
    shares = {
        "partition": "equal",
        "participants": participants,
        "holdout": 60_000 - 5 * participants,
    }
    settings = {"layers.data": shares, "evaluation.images": 200}
    with Engine("torch", [], 1) as engine:
        return _whole_rounds(
            work.simulation_of("mnist", data, engine, **settings), engine, 40, time.time
        )
