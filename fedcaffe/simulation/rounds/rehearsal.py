"""`context.try_defence`: the server's aggregation, run for the attackers on a copy of its state."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Sequence

import numpy as np

from fedcaffe.methods.attacks.defence_copy import DefenceCopy, Tried, following, gradient_ratio
from fedcaffe.methods.defences import stages
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.matrix import clip_factors, finite_rows, norms, on_host
from fedcaffe.nets.spec import require
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.remembering import (
    RememberingNetwork,
    SharedProducts,
    TriedUpdates,
)
from fedcaffe.simulation.rounds.server_view import ServerView
from fedcaffe.simulation.rounds.state import ServerState, Submissions, owner_of
from layers.draws import keyed_random
from layers.loading.plugins import is_built_in
from layers.loading.settings import InputError
from layers.user_code.hidden_state import Watch


@dataclass(frozen=True)
class Rehearsal(DefenceCopy):
    """`ids` is the cohort, and `striking` a mask of it. `trained` is there once it has trained."""

    simulation: Simulation
    network: RememberingNetwork
    state: ServerState
    round: int
    ids: np.ndarray
    striking: np.ndarray
    trained: Submissions | None = None

    def __call__(self, rows: np.ndarray, draw: int = 0) -> Tried:
        rows, count = self.checked(rows), int(self.striking.sum())
        if len(rows) == count and self.trained is not None:
            return self._among_the_honest(rows, draw)
        require(
            len(rows) > count or self.striking.all(),
            f"try_defence needs rows for the other participants after the {count} strikers': "
            "they have not trained yet, and context.clean_updates imitates them",
        )
        return self.among(rows[count:])(rows[:count], draw)

    def among(self, others: np.ndarray) -> DefenceCopy:
        others, places = self.checked(others), np.flatnonzero(~self.striking)
        if self.simulation.experiment.draws_each:  # Attackers know only the mean cohort.
            others = others[: len(places)]
        require(
            len(others) <= len(places),
            f"try_defence got {len(others)} rows for the {len(places)} other participants",
        )
        return _AmongOthers(self, places[: len(others)], others, None)

    def root_update(self, imitations: int = 0) -> np.ndarray | None:
        simulation, weights = self.simulation, self.state.weights
        settings, shared = simulation.experiment, simulation.shared
        if not any(each.needs_root_set for each in self.state.defences_in_force(settings).values()):
            return None
        view = ServerView(simulation, settings, shared, self.network, self.round, self.ids)
        random = keyed_random(settings.seed, "imitate root", self.round)
        orders = [random.permutation(len(simulation.source.root_set)) for _ in range(imitations)]
        updates = [view.root_update(weights, each) for each in orders]
        update = np.mean(updates, axis=0) if imitations else view.root_update(weights)
        return shared.put_in(update, np.zeros_like(weights))

    @cached_property
    def _among_the_honest(self) -> DefenceCopy:
        assert self.trained is not None
        places, gradients = np.flatnonzero(self.trained.rows[1]), self.trained.gradients
        gradients = None if gradients is None else on_host(gradients[places])
        return _AmongOthers(self, places, on_host(self.trained.updates[places]), gradients)

    def checked(self, given: np.ndarray) -> np.ndarray:
        is_one_round = self.simulation.experiment.local_rounds == 1
        require(is_one_round, "try_defence takes one round's updates, so local_rounds must be 1")
        rows, size = np.asarray(given, np.float32), self.simulation.workload.layout.size
        fits = rows.ndim == 2 and rows.shape[1] == size
        require(fits, f"try_defence needs rows of {size} values, not shape {rows.shape}")
        return rows

    def gradients_for(self, rows: np.ndarray, are_strikers: bool) -> np.ndarray:
        """The summed gradients that would go with these updates."""
        if self.trained is None or self.trained.gradients is None:
            return -rows / np.float32(self.simulation.workload.rule.base_lr or 1)
        gradients = on_host(self.trained.gradients[self.striking])
        updates = on_host(self.trained.updates[self.striking])
        count = self.simulation.workload.layout.parameters
        if are_strikers:
            return following(gradients, updates, rows, count)
        return -rows * np.float32(gradient_ratio(gradients[:, :count], updates[:, :count]))


class _AmongOthers(DefenceCopy):
    """Keeps a matrix in the cohort's order, in which each try replaces the strikers' rows."""

    def __init__(
        self,
        rehearsal: Rehearsal,
        places: np.ndarray,
        others: np.ndarray,
        gradients: np.ndarray | None,
    ) -> None:
        self._rehearsal, simulation = rehearsal, rehearsal.simulation
        self._settings, self._shared = simulation.experiment, simulation.shared
        self._defences = rehearsal.state.defences_in_force(self._settings)
        *_, self._rule = self._defences.values()
        self._compared = self._rule.compared_columns(self._shared.layout)
        self._count = int(rehearsal.striking.sum())
        places = np.concatenate([np.flatnonzero(rehearsal.striking), places])
        self._rows = np.argsort(np.argsort(places))
        """Where each given row lies in the matrix."""
        ids = rehearsal.ids[np.sort(places)]
        self._view = ServerView(
            simulation, self._settings, self._shared, rehearsal.network, rehearsal.round, ids
        )
        self._updates = np.zeros((len(ids), self._shared.layout.size), np.float32)
        self._gradients = np.zeros_like(self._updates) if self._settings.needs_gradients else None
        self._factors, self._finite = np.ones(len(ids)), np.ones(len(ids), bool)
        if self._gradients is not None and gradients is None:
            gradients = rehearsal.gradients_for(others, are_strikers=False)
        self._put(self._rows[self._count :], others, gradients)
        self._products = SharedProducts(self._updates[:, self._compared], self._rows[: self._count])
        self._watch = Watch()
        for key, defence in self._defences.items():
            self._watch.add(key, defence)

    def among(self, others: np.ndarray) -> DefenceCopy:
        return self._rehearsal.among(others)

    def root_update(self, imitations: int = 0) -> np.ndarray | None:
        return self._rehearsal.root_update(imitations)

    def __call__(self, rows: np.ndarray, draw: int = 0) -> Tried:
        rehearsal, rows = self._rehearsal, self._rehearsal.checked(rows)
        require(
            len(rows) == self._count,
            f"try_defence needs a row for each of the {self._count} strikers, not {len(rows)}",
        )
        gradients = None
        if self._gradients is not None:
            gradients = rehearsal.gradients_for(rows, are_strikers=True)
        self._put(self._rows[: self._count], rows, gradients)
        with rehearsal.simulation.drawing(f"try {draw}", rehearsal.round):
            verdict = self._verdict(draw)
        self._refuse_hidden_state()
        step = self._shared.put_in(verdict.step, np.zeros_like(rehearsal.state.weights))
        return Tried(step, (verdict.weights * self._factors)[self._rows])

    @np.errstate(over="ignore", invalid="ignore")
    def _put(self, rows: np.ndarray, updates: np.ndarray, gradients: np.ndarray | None) -> None:
        """Receive some updates as the server does: screened, and clipped."""
        if not len(rows):
            return
        updates = self._shared.taken_from(updates)
        self._finite[rows] = finite_rows(updates)
        if clip := self._settings.clip:
            factors = clip_factors(norms(updates[:, self._compared]), clip)
            self._factors[rows] = np.where(self._finite[rows], factors, 1)
        scales = self._factors[rows, None].astype(np.float32)
        self._updates[rows] = updates * scales if clip else updates
        if self._gradients is not None and gradients is not None:
            self._gradients[rows] = self._shared.taken_from(gradients) * scales

    @np.errstate(over="ignore", invalid="ignore")
    def _verdict(self, draw: int) -> stages.Verdict:
        rehearsal, ids = self._rehearsal, self._view.ids
        random = keyed_random(self._settings.seed, "try defence", rehearsal.round, draw)
        context = replace(
            self._view.context(rehearsal.state.weights, random, self._rule),
            updates=TriedUpdates(self._updates, self._compared, self._products.now),
            gradients=self._gradients,
            has_stages=len(self._defences) > 1,
            once=rehearsal.network.results,
        )
        defences = _copies(list(self._defences.values()))
        kept = (rehearsal.state.of(owner_of(key), ids) for key in self._defences)
        states = [{key: values.copy() for key, values in state.items()} for state in kept]
        return stages.on_rows(self._finite, defences, states, self._updates, context)

    def _refuse_hidden_state(self) -> None:
        for path in self._watch.findings().overwritten:
            raise InputError(
                f"your defence changes {path} as it runs, so an attack cannot try a copy of it "
                "without changing the real one. Keep that value in the defence's state"
            )


def _copies(defences: Sequence[Defence]) -> list[Defence]:
    """A user's defence may keep values on itself."""
    return [each if is_built_in(each) else each.model_copy(deep=True) for each in defences]
