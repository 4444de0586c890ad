"""The server's part in one round: the defence's hooks, the aggregate, and the step."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, ContextManager, Iterable, Sequence

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.methods.defences import calls
from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.methods.defences.base import MODEL_NOISE, Context, Defence, add_noise
from fedcaffe.methods.matrix import norms
from fedcaffe.methods.optimizers import SGD, advance
from fedcaffe.methods.training import Hook
from fedcaffe.simulation.aggregation import Decision, decide
from fedcaffe.simulation.fitting import as_assignments
from fedcaffe.simulation.network import EngineNetwork
from fedcaffe.simulation.setup import Simulation
from fedcaffe.simulation.state import DEFENCE, OPTIMIZER, SERVER, ServerState, Submissions
from layers.batches import Examples
from layers.draws import keyed_random
from layers.plugins import overrides

log = logging.getLogger("fedcaffe")


class Server:
    def __init__(self, simulation: Simulation, engine: Engine, round: int) -> None:
        """`round` is the last of those that are aggregated together."""
        self._simulation, self._engine, self._round = simulation, engine, round
        self._network = EngineNetwork(simulation, engine, round)
        self._settings = settings = simulation.experiment
        if round <= settings.warmup.rounds:
            plain: dict[str, Any] = {"clip": None, "noise": 0, "defence": Mean()}
            plain.update(server_optimizer=SGD(), server_rate=settings.warmup.server_rate)
            self._settings = settings.model_copy(update=plain)
        self._defence = self._settings.defence
        self._ids = np.array(simulation.roster.cohort(simulation.roster.span(round)))

    def calibrate(self, state: ServerState) -> ServerState:
        """Measure the norm of honest updates, once, if the defence has options that follow it."""
        options = self._defence.left_to_the_norm()
        if options and "usual_norm" not in state.of(SERVER):
            lengths = norms(self._honest_updates(state.weights)[:, self._compared()])
            usual = np.median(lengths[np.isfinite(lengths)]) if np.isfinite(lengths).any() else 0
            if usual:
                state = state.owning(SERVER, {**state.of(SERVER), "usual_norm": np.array(usual)})
                defence = state.defence_in_force(self._defence)
                derived = {key: f"{getattr(defence, key):.4g}" for key in options}
                log.info("%s follows honest updates: %s", defence.name, as_assignments(derived))
        self._defence = state.defence_in_force(self._defence)
        return state

    def _honest_updates(self, weights: np.ndarray) -> np.ndarray:
        """What the cohort would send if nobody struck, as in a trial run without attackers."""
        roster = self._simulation.roster
        updates = np.zeros((len(self._ids), len(weights)), np.float32)
        for round in roster.span(self._round):
            tasks = [roster.honest_task(round, id) for id in self._ids.tolist()]
            tasks = [replace(task, start=weights + row) for task, row in zip(tasks, updates)]
            updates += self._engine.train(weights, tasks).updates
        return updates

    def _compared(self) -> slice:
        layout = self._simulation.workload.layout
        return slice(None if self._defence.statistics else layout.parameters)

    def broadcast(self, state: ServerState) -> ServerState:
        if not overrides(self._defence, Defence, "broadcast"):
            return state
        context = self._context(state, "broadcast")
        with self._drawing("broadcast"):
            weights, own = calls.broadcast(self._defence, context, state.of(DEFENCE))
        return replace(state.owning(DEFENCE, own), weights=weights)

    def local_hooks(self, state: ServerState) -> dict[int, Hook]:
        if not overrides(self._defence, Defence, "local_hooks"):
            return {}
        context = self._context(state, "hooks")
        with self._drawing("hooks"):
            return calls.local_hooks(self._defence, context, state.of(DEFENCE))

    def finalize(self, state: ServerState) -> np.ndarray:
        if not overrides(self._defence, Defence, "finalize"):
            return state.weights
        context = self._context(state, "finalize")
        with self._drawing("finalize"):
            return calls.finalize(self._defence, context, state.of(DEFENCE))

    def voters(self, state: ServerState) -> Iterable[np.ndarray]:
        """`state` has the model that `finalize` gave."""
        if not overrides(self._defence, Defence, "voters"):
            return ()
        return calls.voters(self._defence, self._context(state, "voters"), state.of(DEFENCE))

    def aggregate(
        self, state: ServerState, sent: Submissions, unmoved: Sequence[slice] = ()
    ) -> tuple[Decision, ServerState]:
        """The decision, and the state with the new weights. `sent` may be clipped in place."""
        settings, context = self._settings, self._context(state, "defence", sent)
        options = settings.clip, not settings.format1
        with self._drawing("defence"):
            decision = decide(sent.updates, context, self._defence, state.of(DEFENCE), *options)
        # In format 1 the noise drew from the defence's stream.
        noisy = context if settings.format1 else self._context(state, "noise")
        stepping = self._context(state, "optimizer")
        optimizer, own = settings.server_optimizer, state.of(OPTIMIZER)
        with self._drawing("optimizer"):
            weights, own = advance(optimizer, decision.step, stepping, own)
        if MODEL_NOISE in decision.state:
            add_noise(weights, float(decision.state.pop(MODEL_NOISE)), context)
        decision.warnings.extend(settle(weights, settings.noise, noisy))
        for span in unmoved:
            weights[span] = state.weights[span]
        state = state.owning(DEFENCE, decision.state).owning(OPTIMIZER, own)
        return decision, replace(state, weights=weights)

    def _drawing(self, stream: str) -> ContextManager[None]:
        return self._simulation.drawing(stream, self._round)

    def _context(self, state: ServerState, stream: str, sent: Submissions | None = None) -> Context:
        """Each purpose has a random `stream` of its own."""
        roster, workload = self._simulation.roster, self._simulation.workload
        ids = self._ids if sent is None else sent.ids
        return Context(
            round=self._round,
            ids=ids,
            samples=roster.sizes[ids],
            layout=workload.layout,
            weights=state.weights,
            compared=self._compared(),
            random=keyed_random(self._settings.seed, stream, self._round),
            server_rate=self._settings.server_rate,
            base_lr=workload.rule.base_lr * roster.rate_factor(self._round),
            weight_decay=workload.rule.weight_decay,
            image_shape=workload.test.image_shape,
            train_on_root=lambda: self._train_on_root(state.weights),
            logits=self._network.logits,
            gradients=sent.gradients if sent and self._defence.needs_gradients else None,
            network=self._network,
            root_set=self._root_set,
            server_optimizer=self._settings.server_optimizer.name or "sgd",
            epoch_steps=roster.epoch_steps,
        )

    def _root_set(self) -> Examples:
        source = self._simulation.source
        return source.examples_of(source.root_set)

    def _train_on_root(self, weights: np.ndarray) -> np.ndarray:
        update = self._network.train(weights, *self._root_set())
        return update if np.isfinite(update).all() else np.zeros_like(update)


def settle(weights: np.ndarray, noise: float, context: Context) -> list[str]:
    """Add the server's noise and floor the variances, in place. It gives any warning."""
    if noise:
        add_noise(weights, noise, context)
    floored = []
    for entry in context.layout.entries.values():
        if entry.role == "variance" and (weights[entry.span] < 0).any():
            np.maximum(weights[entry.span], 0, out=weights[entry.span])
            floored.append(entry.layer)
    return [f"a variance fell below zero, and was floored, in {', '.join(floored)}"] * bool(floored)
