"""Builds the `Context` that the server's methods are handed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.methods.defences.base import Context, Defence
from fedcaffe.methods.network import Network
from fedcaffe.nets.subsets import Subset
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.network import SharedNetwork
from layers.data.batches import Examples


@dataclass(frozen=True)
class ServerView:
    """What the server knows in one round. A warm-up has its own `settings` and `shared`."""

    simulation: Simulation
    settings: ExperimentSettings
    shared: Subset
    network: Network
    round: int
    ids: np.ndarray

    def context(
        self, weights: np.ndarray, random: np.random.RandomState, defence: Defence
    ) -> Context:
        """What a defence sees of these global weights: all but the participants' private ones."""
        simulation, shared = self.simulation, self.shared
        roster, rule = simulation.roster, simulation.workload.rule
        network = SharedNetwork(self.network, shared, weights)
        seen = shared.taken_from(weights)

        def train_on_root() -> np.ndarray:
            update = network.train(seen, *simulation.root_set())
            return update if np.isfinite(update).all() else np.zeros_like(update)

        return Context(
            round=self.round,
            ids=self.ids,
            samples=roster.sizes[self.ids],
            layout=shared.layout,
            weights=seen,
            compared=defence.compared_columns(shared.layout),
            random=random,
            server_rate=self.settings.server_rate,
            base_lr=rule.base_lr * roster.rate_factor(self.round),
            weight_decay=rule.weight_decay,
            network=network,
            root_set=simulation.root_set,
            train_on_root=train_on_root,
            server_optimizer=self.settings.server_optimizer.name or "sgd",
            epoch_steps=roster.epoch_steps,
            most_strikers=roster.most_strikers,
            data_of=self._data_of,
        )

    def _data_of(self, participant: int) -> Examples:
        source = self.simulation.source
        return source.examples_of(source.shares[participant])
