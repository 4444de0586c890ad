"""The server's part in one round: the defences' hooks, the aggregate, and the step."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, ContextManager, Iterable, Iterator, Sequence

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.methods.defences import calls
from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.methods.defences.base import MODEL_NOISE, Context, Defence, add_noise
from fedcaffe.methods.matrix import norms
from fedcaffe.methods.optimizers import SGD, advance
from fedcaffe.methods.training import Hook
from fedcaffe.nets.subsets import Subset
from fedcaffe.simulation.prepared.fitting import as_assignments
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.aggregation import Decision, decide
from fedcaffe.simulation.rounds.cohort import Hooks, honest_updates
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.rounds.server_view import ServerView
from fedcaffe.simulation.rounds.state import OPTIMIZER, ServerState, Submissions, owner_of
from layers.draws import keyed_random
from layers.loading.plugins import overrides

log = logging.getLogger("fedcaffe")


class Server:
    """The server in `round`, which is the last of those that are aggregated together."""

    def __init__(self, simulation: Simulation, engine: Engine, round: int) -> None:
        self._simulation, self._engine, self._round = simulation, engine, round
        self._settings, self._shared = simulation.experiment, simulation.shared
        if round <= self._settings.warmup.rounds:
            plain: dict[str, Any] = {"clip": None, "noise": 0, "defence": Mean()}
            plain.update(server_optimizer=SGD(), server_rate=self._settings.warmup.server_rate)
            self._settings = self._settings.model_copy(update=plain)
            self._shared = Subset.without(simulation.workload.layout, ())
        self._defences = self._settings.defences
        self._ids = np.array(simulation.roster.cohort(simulation.roster.span(round)), int)

    def calibrate(self, state: ServerState) -> ServerState:
        """Measure the norm of honest updates, once, if a defence has options that follow it."""
        waiting = [key for key, defence in self._defences.items() if defence.left_to_the_norm()]
        waiting = [key for key in waiting if state.usual_norm(key) is None]
        if waiting:
            before = replace(state, round=self._simulation.roster.span(self._round)[0] - 1)
            with self._drawing("calibration"):
                updates = honest_updates(self._simulation, self._engine, before)
            for key in waiting:
                state = self._with_usual_norm(state, key, self._shared.taken_from(updates))
        self._defences = state.defences_in_force(self._settings)
        return state

    def _with_usual_norm(self, state: ServerState, key: str, updates: np.ndarray) -> ServerState:
        given = self._defences[key]
        lengths = norms(updates[:, given.compared_columns(self._shared.layout)])
        usual = np.median(lengths[np.isfinite(lengths)]) if np.isfinite(lengths).any() else 0
        if not usual:
            return state
        state = state.with_usual_norm(key, usual)
        defence = state.defences_in_force(self._settings)[key]
        derived = {f"{key}.{o}": f"{getattr(defence, o):.4g}" for o in given.left_to_the_norm()}
        log.info("%s follows honest updates: %s", defence.name, as_assignments(derived))
        return state

    def _having(self, hook: str) -> Iterator[tuple[str, Defence]]:
        """The defences that have their own version of a hook, each with the owner of its state."""
        for key, defence in self._defences.items():
            if overrides(defence, Defence, hook):
                yield owner_of(key), defence

    def broadcast(self, state: ServerState) -> ServerState:
        random = self._random("broadcast")
        for owner, defence in self._having("broadcast"):
            context = self._context(state.weights, random, defence)
            with self._drawing("broadcast"):
                weights, own = calls.broadcast(defence, context, state.of(owner, self._ids))
            state = replace(state.owning(owner, own, self._ids), weights=weights)
        return state

    def local_hooks(self, state: ServerState) -> Hooks:
        honest: dict[int, Hook] = {}
        striking: dict[int, Hook] = {}
        random = self._random("hooks")
        for owner, defence in self._having("local_hooks"):
            context = self._context(state.weights, random, defence)
            with self._drawing("hooks"):
                found = calls.local_hooks(defence, context, state.of(owner, self._ids))
            for hooks in (honest, striking) if defence.binds_attackers else (honest,):
                for id, hook in found.items():
                    hooks[id] = Hook(hooks.get(id, Hook(())).parts + hook.parts)
        return Hooks(honest, striking)

    def finalize(self, state: ServerState) -> np.ndarray:
        weights, random = state.weights, self._random("finalize")
        for owner, defence in self._having("finalize"):
            context = self._context(weights, random, defence)
            with self._drawing("finalize"):
                weights = calls.finalize(defence, context, state.of(owner, self._ids))
        return weights

    def voters(self, state: ServerState) -> Iterable[np.ndarray]:
        """The models whose vote is scored. `state` has the model that `finalize` gave."""
        random = self._random("voters")
        for owner, defence in self._having("voters"):
            context = self._context(state.weights, random, defence)
            yield from calls.voters(defence, context, state.of(owner, self._ids))

    def aggregate(
        self, state: ServerState, sent: Submissions, unmoved: Sequence[slice] = ()
    ) -> tuple[Decision, ServerState]:
        """The decision, and the state with the new weights. `sent` may be clipped in place."""
        settings, shared, defences = self._settings, self._shared, list(self._defences.values())
        owners = [owner_of(key) for key in self._defences]
        context = self._context(state.weights, self._random("defence"), defences[-1])
        context = replace(context, ids=sent.ids, samples=self._simulation.roster.sizes[sent.ids])
        if settings.needs_gradients and sent.gradients is not None:
            context = replace(context, gradients=shared.taken_from(sent.gradients))
        states = [state.of(owner, sent.ids) for owner in owners]
        with self._drawing("defence"):
            updates = shared.taken_from(sent.updates)
            decision = decide(updates, context, defences, states, settings.clip)
        # A filter's noise goes with the step that it does not take.
        noises = [own.pop(MODEL_NOISE, None) for own in decision.states]
        for owner, own in zip(owners, decision.states):
            state = state.owning(owner, own, sent.ids)

        stepping = replace(context, gradients=None, random=self._random("optimizer"))
        optimizer, own = settings.server_optimizer, state.of(OPTIMIZER)
        with self._drawing("optimizer"):
            weights, own = advance(optimizer, decision.step, stepping, own)
        if noises[-1] is not None:
            add_noise(weights, float(noises[-1]), context)
        noisy = replace(context, random=self._random("noise"))
        decision.warnings.extend(settle(weights, settings.noise, noisy))
        weights = shared.put_in(weights, state.weights)
        for span in unmoved:
            weights[span] = state.weights[span]
        return decision, replace(state.owning(OPTIMIZER, own), weights=weights)

    def _drawing(self, stream: str) -> ContextManager[None]:
        return self._simulation.drawing(stream, self._round)

    def _random(self, stream: str) -> np.random.RandomState:
        """Each purpose has a random stream of its own."""
        return keyed_random(self._settings.seed, stream, self._round)

    def _context(
        self, weights: np.ndarray, random: np.random.RandomState, defence: Defence
    ) -> Context:
        network = EngineNetwork(self._simulation, self._engine, self._round)
        view = ServerView(
            self._simulation, self._settings, self._shared, network, self._round, self._ids
        )
        return view.context(weights, random, defence)


def settle(weights: np.ndarray, noise: float, context: Context) -> list[str]:
    """Add the server's noise and floor the variances, in place. It gives any warning."""
    if noise:
        add_noise(weights, noise, context)
    floored = []
    for entry in context.layout.entries.values():
        if entry.role == "variance" and (weights[entry.span] < 0).any():
            np.maximum(weights[entry.span], 0, out=weights[entry.span])
            floored.append(entry.layer)
    if not floored:
        return []
    return [f"a variance fell below zero, and was floored, in {', '.join(floored)}"]
