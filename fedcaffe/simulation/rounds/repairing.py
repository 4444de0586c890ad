"""Runs the experiment's repair on a model."""

from __future__ import annotations

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.methods import repairs
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.network import EngineNetwork
from layers.draws import keyed_random


def is_repair_due(simulation: Simulation, round: int) -> bool:
    """Whether the round ends the run or the attack, which is when a table scores a run."""
    experiment = simulation.experiment
    ends_attack = experiment.attack.stop in simulation.roster.span(round)
    return experiment.repair is not None and (round >= experiment.rounds or ends_attack)


def repaired(simulation: Simulation, engine: Engine, weights: np.ndarray, round: int) -> np.ndarray:
    """The model that would be kept if the run ended with these weights, in this round."""
    repair, workload = simulation.experiment.repair, simulation.workload
    if repair is None:
        return weights
    context = repairs.RepairContext(
        layout=workload.layout,
        weights=weights,
        network=EngineNetwork(simulation, engine, round),
        root_set=simulation.root_set,
        random=keyed_random(workload.seed, "repair", round),
        base_lr=workload.rule.base_lr,
        epoch_steps=simulation.roster.epoch_steps,
    )
    with simulation.drawing("repair", round):
        return repairs.repaired(repair, context)
