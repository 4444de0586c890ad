"""Builds the `Context` that the server's methods are handed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.methods.defences.base import Context, Defence
from fedcaffe.methods.network import Network
from fedcaffe.nets.subsets import Subset
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.network import SharedNetwork
from layers.data.batches import Examples

_AS_IS = slice(None)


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
        return Context(
            round=self.round,
            ids=self.ids,
            samples=roster.sizes[self.ids],
            layout=shared.layout,
            weights=shared.taken_from(weights),
            compared=defence.compared_columns(shared.layout),
            random=random,
            server_rate=self.settings.server_rate,
            base_lr=rule.base_lr * roster.rate_factor(self.round),
            weight_decay=rule.weight_decay,
            network=SharedNetwork(self.network, shared, weights),
            root_set=simulation.root_set,
            train_on_root=partial(self.root_update, weights),
            server_optimizer=self.settings.server_optimizer.name or "sgd",
            epoch_steps=roster.epoch_steps,
            most_strikers=roster.most_strikers,
            data_of=self._data_of,
        )

    def root_update(self, weights: np.ndarray, order: np.ndarray | slice = _AS_IS) -> np.ndarray:
        """The shared part of the update from training these global weights on the root set."""
        network = SharedNetwork(self.network, self.shared, weights)
        images, labels = self.simulation.root_set()
        update = network.train(self.shared.taken_from(weights), images[order], labels[order])
        return update if np.isfinite(update).all() else np.zeros_like(update)

    def _data_of(self, participant: int) -> Examples:
        source = self.simulation.source
        return source.examples_of(source.shares[participant])
