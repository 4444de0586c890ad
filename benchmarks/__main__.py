"""python -m benchmarks [--data DIR] [--passes N] [PART ...]

The parts are standard, mnist, loan, cifar10, steps, a3fl, ray, text, distilbert, overhead,
population, frozen, aggregation and gpu.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import sys
import time
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from benchmarks import aggregation, cluster, hosts, trigger_search, work
from benchmarks.child import Measured, measure
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.machine import cores

CAFFE_PYTHON = shutil.which(os.environ.get("CAFFE_PYTHON") or ".caffe/bin/python")
ROUNDS = ("standard", "mnist", "loan", "cifar10")
TEXT = ("text", "distilbert")
PARTS = (*ROUNDS, *TEXT, "steps", "a3fl", "ray", "overhead", "population", "frozen", "aggregation")
CLOSE = 1.25
STAGES = ("Training, s", "Evaluation, s", "Round, s")


def show(title: str, header: list[str], rows: Any) -> None:
    print(f"\n{title}\n\n{tabulate(rows, header, 'github', floatfmt='.3g')}", flush=True)


def multiply_rate(device: str) -> float:
    """The best float32 matrix-multiply rate of NumPy or PyTorch, in operations a second."""
    size = 8192 if device == "cuda" else 2048
    square, best = torch.rand(size, size, device=device), np.inf
    operands: list[Any] = [square, square.numpy()] if device == "cpu" else [square]
    for operand in operands * 5:
        started = time.perf_counter()
        float((operand @ operand)[0, 0])
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def cpu_contenders() -> dict[str, dict[str, Any]]:
    count = cores()
    ours = {"function": "ours.rounds", "engine": "torch", "workers": count}
    tuned = {"function": "peers.plain_loop", "channels_last": True}
    contenders: dict[str, dict[str, Any]] = {
        "torch engine": ours,
        "torch engine, kernels: false": {**ours, "kernels": False},
        "plain loop": {"function": "peers.plain_loop"},
        f"channels-last, {count} threads": tuned,
        f"channels-last, {count} processes": {**tuned, "ranks": count},
        f"pfl, channels-last, {count} processes": {
            **tuned,
            "function": "peers.pfl",
            "ranks": count,
        },
    }
    if shutil.which(os.environ.get("CXX", "g++")):
        compiled = {**tuned, "ranks": count, "compiled": True}
        contenders[f"torch.compile, channels-last, {count} processes"] = compiled
    if CAFFE_PYTHON:
        contenders["real Caffe"] = {**ours, "python": CAFFE_PYTHON, "engine": "caffe"}
    return contenders


def gpu_contenders() -> dict[str, dict[str, Any]]:
    ours = {"function": "ours.rounds", "engine": "torch", "workers": 1}
    plain = {"function": "peers.plain_loop"}
    ways: dict[str, dict[str, Any]] = {
        "torch engine": ours,
        "plain loop": plain,
        "plain loop, channels-last": {**plain, "channels_last": True},
    }
    return {
        f"{precision}: {name}": {**arguments, "gpu": True, "precision": precision}
        for precision in ("float32", "tf32", "bfloat16")
        for name, arguments in ways.items()
    }


def compare(
    workload: str, data: str | None, contenders: dict[str, Any], device: str, passes: int
) -> None:
    """Contenders take turns, so that a slow spell of the machine falls on all of them."""
    trained, evaluated, operations = work.size_of_a_round(
        work.simulation_of(workload, data, Engine("torch"))
    )
    rate = multiply_rate(device)
    measured: dict[str, list[Measured]] = {name: [] for name in contenders}
    for number in range(passes):
        for name in _close(contenders, measured) if number and device == "cpu" else contenders:
            measured[name].append(measure(**contenders[name], workload=workload, data=data))
            print(f"{workload}, {name}: {_seconds(measured[name])[-1].round(2)} s", file=sys.stderr)
    seconds = {name: _seconds(results) for name, results in measured.items()}
    rows = []
    for name, results in measured.items():
        medians = np.median(seconds[name], axis=0)
        memory = np.max([result[1:] for result in results], axis=0)
        rows.append([name, *medians, 100 * operations / medians[-1] / rate, *memory])
    header = ["", *STAGES, "Multiply rate, %", "Process, GB", "All, GB"]
    title = f"{workload}: {trained:,.0f} images trained on, {evaluated:,} evaluated"
    show(f"{title}; {device} multiplies at {rate / 1e9:,.0f} GFLOP/s", header, rows)
    if device == "cpu":
        peers = [seconds[name] for name in _close(contenders, measured) if name != "torch engine"]
        ratios = np.min(peers, axis=0) / seconds["torch engine"]
        overall = np.median(peers, axis=1).min(axis=0) / np.median(seconds["torch engine"], axis=0)
        rows = [[f"pass {number}", *row] for number, row in enumerate(ratios, 1)]
        header = ["", "Training", "Evaluation", "Round"]
        show("Times as fast as the fastest peer", header, [*rows, ["of the medians", *overall]])


def _close(contenders: dict[str, Any], measured: dict[str, list[Measured]]) -> list[str]:
    """Ours, and the peers whose first pass came near the best in some stage. These go on."""
    peers = [name for name in contenders if "peers" in contenders[name]["function"]]
    firsts = np.array([_seconds(measured[name])[0] for name in peers])
    is_close = (firsts <= CLOSE * firsts.min(axis=0)).any(axis=1)
    return ["torch engine", *itertools.compress(peers, is_close)]


def _seconds(results: list[Measured]) -> np.ndarray:
    """For each pass, the mean of each stage."""
    means = np.mean([result.result for result in results], axis=1)
    return np.column_stack([means, means.sum(axis=1)])


def compare_searches(passes: int) -> None:
    """Ours and a plain loop, on all cores as in one run, and on one core as in a sweep."""
    rows = []
    for count in dict.fromkeys([cores(), 1]):
        contenders: list[dict[str, Any]] = [
            {"function": "trigger_search.ours", "workers": count},
            {"function": "trigger_search.plain_loop", "threads": count},
            {"function": "trigger_search.plain_loop", "threads": count, "channels_last": False},
        ]
        seconds = [[measure(**each).result for each in contenders] for _ in range(passes)]
        ours, *plain = np.median(seconds, axis=0)
        rows.append([count, ours, *plain, min(plain) / ours])
    header = ["Cores", "Ours, s", "Channels-last, s", "Plain, s", "Times as fast"]
    show(f"A3FL's trigger search on the demo, {trigger_search.PASSES} passes", header, rows)


def compare_on_text(data: str | None, passes: int) -> None:
    count = cores()
    ours = {"function": "ours.rounds", "engine": "torch", "workers": count}
    plain = {"function": "text.plain_loop"}
    contenders: dict[str, dict[str, Any]] = {
        "torch engine": ours,
        "torch engine, kernels: false": {**ours, "kernels": False},
        f"plain loop, {count} threads": plain,
        f"plain loop, {count} processes": {**plain, "ranks": count},
        f"sorted by length, {count} processes": {**plain, "ranks": count, "by_length": True},
    }
    measured: dict[str, list[Measured]] = {name: [] for name in contenders}
    for _, name in itertools.product(range(passes), contenders):
        measured[name].append(measure(**contenders[name], workload="text", data=data))
    seconds = {name: _seconds(results) for name, results in measured.items()}
    rows = []
    for name, own in seconds.items():
        ratios = own[:, -1] / seconds["torch engine"][:, -1]
        rows.append([name, *np.median(own, axis=0), ", ".join(f"{each:.2f}" for each in ratios)])
    show("A round of LoRA on BANKING77", ["", *STAGES, "Times ours, in each pass"], rows)


def run(part: str, data: str | None, passes: int) -> None:
    if part in ROUNDS:
        compare(part.replace("10", "10-slice"), data, cpu_contenders(), "cpu", passes)
    elif part == "text":
        compare_on_text(data, passes)
    elif part == "distilbert":
        rows = []
        for workers in (1, 2):
            size, _, memory = measure(
                "text.large_cohort", shares_once=True, data=data, workers=workers
            )
            rows.append([workers, memory, size])
        show("A cohort of 50 on DistilBERT", ["Workers", "All, GB", "Checkpoint, MB"], rows)
    elif part == "a3fl":
        compare_searches(passes)
    elif part == "ray" and not hosts.can_isolate():
        print("\nThe Ray benchmark needs Linux's unshare and ip, and leave to make namespaces.")
    elif part == "ray":
        header = ["Cohort", "Local, s", "Ray, s", "Ratio", "Out, MB", "In, MB", "Same model"]
        show("A round on two hosts, and on two local workers", header, cluster.rows(data, passes))
    elif part == "steps":
        for workload in ("standard", "loan", "cifar10-slice"):
            seconds = measure("steps.profile", workload=workload, data=data).result
            total = sum(seconds.values())
            shares = [[name, 1000 * own, 100 * own / total] for name, own in seconds.items()]
            show(f"A step of {workload}: {1000 * total:.3g} ms", ["Kernel", "ms", "%"], shares)
    elif part == "gpu":
        for workload in ("mnist", "cifar10"):
            compare(workload, data, gpu_contenders(), "cuda", passes)
    elif part == "overhead" and CAFFE_PYTHON:
        (whole, bare), memory, _ = measure("ours.overhead", CAFFE_PYTHON, data=data)
        header = ["Round, s", "solver.step and forward, s", "Ratio", "Process, GB"]
        show("The driver's overhead on real Caffe", header, [[whole, bare, whole / bare, memory]])
    elif part == "population":
        sizes = (100, 1000, 10_000)
        rows = [
            [size, *measure("ours.population", data=data, participants=size)[:2]] for size in sizes
        ]
        show("A cohort of 10", ["Participants", "Round, s", "Process, GB"], rows)
    elif part == "frozen":
        rows = []
        for traced, workers in itertools.product((True, False), (1, 2)):
            sizes, _, memory = measure(
                "frozen.run", shares_once=True, traced=traced, workers=workers
            )
            rows.append([traced, workers, memory, *sizes])
        header = ["Traced", "Workers", "All, GB", "Head, kB", "Checkpoint, kB"]
        show("A cohort of 200 on 20 million frozen weights", header, rows)
    elif part == "aggregation":
        header = ["Defence", "Updates", "Ours, s", "Flower, s", "Ratio", "Memory / matrix"]
        show(f"Aggregating {aggregation.PARAMETERS:,} parameters", header, aggregation.rows())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("parts", nargs="*", default=PARTS)
    options = parser.parse_args()
    for unknown in set(options.parts) - {*PARTS, "gpu"}:
        parser.error(f"no benchmark '{unknown}'")
    for part in options.parts:
        run(part, options.data, options.passes)
