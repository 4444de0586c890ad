"""The rounds that every contender runs: the same cohorts, images and triggers."""

from __future__ import annotations

import math
from typing import Any, Iterator

import numpy as np

from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.machine import cores
from fedcaffe.nets.workload import PhaseNet
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from fedcaffe.simulation.rounds.evaluation import measured_images, measured_parts
from layers.poisoning.poison import Poisoner

# A full CIFAR round takes peers minutes, so the CPU's is a slice: a participant for each core.
_CIFAR_SLICE = {
    "layers.data": {"partition": "equal", "participants": 97, "holdout": 336},
    "cohort": cores(),
    "local_epochs": 1,
    "evaluation.images": 400,
}
# The standard table's protocol on MNIST, whose images have the same size as Fashion-MNIST's.
_STANDARD = {"layers.data.dataset": "mnist"}
# The LOAN data needs a login, so its net gets random rows of the same width.
_LOAN = {
    "layers.data": {"dataset": "benchmarks.work:loans", "partition": "equal", "participants": 20},
    "layers.poison.trigger": {"name": "features", "parts": [{0: 1}]},
}
WORKLOADS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "standard": ("mnist", "standard", _STANDARD),
    "mnist": ("mnist", "clean", {}),
    "loan": ("loan", "clean", _LOAN),
    "cifar10": ("cifar10", "clean", {}),
    "cifar10-slice": ("cifar10", "clean", _CIFAR_SLICE),
    "text": ("banking77", "clean", {"cohort": 4, "evaluation": {"images": 400, "parts": False}}),
}
ROUNDS = range(1, 5)
"""The first is not timed."""


def loans(split: str) -> tuple[np.ndarray, np.ndarray]:
    """A participant's 16,000 rows are about half of what the average state has."""
    count, random = (320_100, 1) if split == "train" else (80_000, 2)
    rows = np.random.RandomState(random).rand(count, 91).astype(np.float32)
    return rows, rows[:, :9].argmax(axis=1)


def rounds(twice: bool) -> list[int]:
    """A GPU or a compiler runs them twice, so that each size of batch is ready for the timing."""
    return [*ROUNDS] * (1 + twice)


def timed(times: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return times[1 - len(ROUNDS) :]


def simulation_of(workload: str, data: str | None, engine: Engine, **settings: Any) -> Simulation:
    preset, params, own = WORKLOADS[workload]
    data = None if workload == "loan" else data
    return prepare(read_project(preset, params, {**own, **settings}, data), engine)


def cohort(simulation: Simulation, round: int) -> list[int]:
    return simulation.roster.cohort(simulation.roster.span(round))


def dealt(simulation: Simulation, ids: list[int], ranks: int) -> list[list[int]]:
    """The largest first, each to the rank with the fewest images so far."""
    sizes = simulation.roster.sizes
    hands: list[list[int]] = [[] for _ in range(ranks)]
    for id in sorted(ids, key=lambda id: -sizes[id]):
        min(hands, key=lambda hand: sizes[hand].sum()).append(id)
    return hands


def test_sets(simulation: Simulation) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The clean test images, then those of the trigger and of each part, with their labels."""
    poison, indices = simulation.workload.poison, measured_images(simulation)
    assert poison is not None
    images, labels = simulation.test_source.pixels(indices), simulation.test_source.labels[indices]
    yield images, labels
    others = images[labels != poison.label]
    for part in measured_parts(simulation):
        yield Poisoner(poison, False).draw(others, part), np.full(len(others), poison.label)


def _forward_operations(side: PhaseNet) -> float:
    """Multiplications and additions for one image, in convolutions and inner products."""
    graph, total = side.graph, 0
    for node in (node for node in graph.nodes if node.type in ("Convolution", "InnerProduct")):
        outputs = math.prod(graph.shapes[node.outputs[0]][1:])
        total += 2 * outputs * math.prod(graph.params[node.params[0]].spec.shape[1:])
    return total


def size_of_a_round(simulation: Simulation) -> tuple[float, int, float]:
    """Images trained on, images evaluated, and the operations that this takes done plainly."""
    held = np.mean(
        [simulation.roster.sizes[cohort(simulation, round)].sum() for round in ROUNDS[1:]]
    )
    trained = float(held * simulation.experiment.local_epochs)
    evaluated = sum(len(labels) for _, labels in test_sets(simulation))
    return (
        trained,
        evaluated,
        (3 * trained + evaluated) * _forward_operations(simulation.workload.train),
    )
