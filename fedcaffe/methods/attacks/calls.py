"""Calls an attack's parts, which may be a user's, and checks what they return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from fedcaffe.methods.attacks.base import (
    Adversary,
    AttackContext,
    Preview,
    Reserve,
    Searching,
    Sending,
    Strike,
)
from fedcaffe.methods.attacks.defence_copy import following
from fedcaffe.methods.attacks.sending import Scaling
from fedcaffe.methods.matrix import Matrix, scale_rows
from fedcaffe.methods.network import Inputs, as_examples
from fedcaffe.methods.state import MethodState, as_given, copied, own_copy, storable, with_state
from fedcaffe.methods.training import Hook, Training
from layers.data.batches import Examples
from layers.loading.plugins import Call, Choice, PluginError, calling, is_built_in, overrides
from layers.loading.settings import InputError
from layers.poisoning.poison import checked_stamp
from layers.poisoning.triggers import Stamp, Stamps, Trigger

RowMasks = Sequence[np.ndarray]
"""A mask of the strikers, then one of the honest participants."""


class Reserved(NamedTuple):
    indices: list[int]
    train: Examples
    test: Examples


@dataclass(frozen=True)
class Caller:
    context: AttackContext

    def _context_for(self, plugin: Choice) -> AttackContext:
        return self.context if is_built_in(plugin) else own_copy(self.context)

    def plan(self, adversary: Adversary, state: MethodState) -> tuple[Strike, MethodState]:
        with calling(adversary, "plan") as call:
            result = adversary.plan(self._context_for(adversary), as_given(state))
        strike, state = with_state(result, "Strike", call)
        call.require(isinstance(strike, Strike), "must return (Strike, state dict)")
        return self._checked(strike, call), state

    def after_training(
        self, adversary: Adversary, update: np.ndarray, state: MethodState
    ) -> MethodState:
        with calling(adversary, "after_training") as call:
            context = self._context_for(adversary)
            result = adversary.after_training(update.copy(), context, as_given(state))
        return storable(result, call)

    def observe(
        self, observer: Adversary | Searching, weights: np.ndarray, state: MethodState
    ) -> MethodState:
        with calling(observer, "observe") as call:
            context = self._context_for(observer)
            result = observer.observe(weights.copy(), context, as_given(state))
        return storable(result, call)

    def _checked(self, strike: Strike, call: Call) -> Strike:
        trainings = [] if strike.training is None else strike.training
        are_trainings = isinstance(trainings, (list, tuple)) and all(
            isinstance(each, Training) for each in trainings
        )
        call.require(are_trainings, "must give the Strike a list of Trainings")
        call.require(isinstance(strike.sending, (Sending, type(None))), "must give it a Sending")
        factor = call.numbers(strike.rate_factor, "its rate_factor", ())
        call.require(0 <= factor < np.inf, f"must give it a rate_factor from 0, not {factor}")
        network = self.context.network
        if strike.extra is not None:
            extra = _examples(strike.extra, network, call)
            strike = strike._replace(extra=extra)
        has_epochs = isinstance(strike.epochs, (int, np.integer)) and strike.epochs > 0
        call.require(strike.epochs is None or has_epochs, "must give it whole epochs, from 1")
        if strike.then is None:
            return strike
        call.require(isinstance(strike.then, Strike), "must give it a Strike as `then`")
        call.require(strike.then.sending is None, "must give the sending in the first stage")
        return strike._replace(then=self._checked(strike.then, call))

    def prepare(self, trainings: Sequence[Training]) -> Hook:
        parts = []
        for training in trainings:
            with calling(training, "prepare") as call:
                arrays = training.prepare(self._context_for(training))
            is_usable = arrays is None or isinstance(arrays, Mapping)
            call.require(is_usable, "must return a dict of arrays")
            parts.append((training, {} if arrays is None else arrays))
        return Hook(tuple(parts))

    def send(
        self, sending: Sending, updates: Matrix, gradients: Matrix | None, rows: RowMasks
    ) -> None:
        """Put what the strikers send in their rows."""
        if isinstance(sending, Scaling) and only_scales(sending):
            factors = self._factors(sending, updates, rows)
            with np.errstate(over="ignore", invalid="ignore"):
                for matrix in (matrix for matrix in (updates, gradients) if matrix is not None):
                    scale_rows(matrix, factors)
            return
        self._forge(sending, updates, rows)
        if gradients is not None:
            self.send_gradients(sending, gradients, rows)

    def search(
        self,
        sending: Searching,
        updates: np.ndarray,
        gradients: np.ndarray | None,
        rows: RowMasks,
        state: MethodState,
    ) -> MethodState:
        """As `send`, and it gives the sending's next state."""
        strikers, honest = rows
        with calling(sending, "search") as call, np.errstate(over="ignore", invalid="ignore"):
            context = self._context_for(sending)
            result = sending.search(updates[strikers], updates[honest], context, as_given(state))
        sent, state = with_state(result, "rows", call)
        if gradients is not None:
            trained = gradients[strikers], updates[strikers]
            gradients[strikers] = following(*trained, sent, context.layout.parameters)
        updates[strikers] = sent
        return state

    def send_gradients(self, sending: Sending, gradients: Matrix, rows: RowMasks) -> None:
        marked = replace(self, context=replace(self.context, of_gradients=True))
        marked._forge(sending, gradients, rows)

    def _factors(self, sending: Scaling, updates: Matrix, rows: RowMasks) -> np.ndarray:
        strikers, honest = rows
        with calling(sending, "factors") as call, np.errstate(over="ignore", invalid="ignore"):
            found = sending.factors(updates[strikers], updates[honest], self._context_for(sending))
        factors = np.ones(len(strikers))
        factors[strikers] = call.numbers(found, "factors", (int(strikers.sum()),), (1,))
        return factors

    def _forge(self, sending: Sending, matrix: Matrix, rows: RowMasks) -> None:
        strikers, honest = rows
        own, size = matrix[strikers], matrix.shape[1]
        with calling(sending, "send") as call, np.errstate(over="ignore", invalid="ignore"):
            sent = sending.send(own, matrix[honest], self._context_for(sending))
            if not is_built_in(sending):  # One row for all will do.
                sent = call.numbers(sent, "rows", own.shape, (1, size), (size,))
            matrix[strikers] = sent


def only_scales(sending: Sending) -> bool:
    return type(sending).send is Scaling.send


def bears_on_scores(adversary: Adversary) -> bool:
    """Whether it may bring a trigger or test images of its own."""
    return overrides(adversary, Adversary, "reserve", "trigger", "test_set")


def trigger_of(
    adversary: Adversary, state: MethodState, parts: int, shape: tuple[int, ...]
) -> Trigger | None:
    """`parts` and `shape` are those of the poison layer."""
    with calling(adversary, "trigger") as call:
        found: Any = adversary.trigger(copied(state))
    if found is None:
        return None
    if not isinstance(found, Trigger):
        stamps = [found] if isinstance(found, Stamp) else found
        is_list = isinstance(stamps, (list, tuple)) and all(isinstance(s, Stamp) for s in stamps)
        call.require(is_list, "must return a Stamp, a list of Stamps, a Trigger or None")
        found = Stamps(parts=tuple(checked_stamp(stamp, shape, call) for stamp in stamps))
    rule = f"must give one part or the poison layer's {parts}, not {found.part_count}"
    call.require(found.part_count in (1, parts), rule)
    return found


def test_set_of(adversary: Adversary, state: MethodState, net: Inputs) -> Examples | None:
    with calling(adversary, "test_set") as call:
        found = adversary.test_set(copied(state))
    return None if found is None else _examples(found, net, call)


def reserve_of(adversary: Adversary, preview: Preview, net: Inputs) -> Reserved | None:
    with calling(adversary, "reserve") as call:
        found = adversary.reserve(own_copy(preview))
    if found is None:
        return None
    call.require(isinstance(found, Reserve), "must return a Reserve or None")
    indices, count = call.numbers(found.indices, "its indices"), len(preview.labels)
    call.require(np.isin(indices, np.arange(count)).all(), f"must give indices under {count}")
    train = _examples((found.train, preview.target), net, call)
    test = _examples((found.test, preview.target), net, call)
    return Reserved(np.unique(indices).astype(int).tolist(), train, test)


def _examples(given: Any, net: Inputs, call: Call) -> Examples:
    is_pair = isinstance(given, (tuple, list)) and len(given) == 2
    call.require(is_pair, "must give its data as (images, labels)")
    try:
        return as_examples(given[0], given[1], net)
    except InputError as error:
        raise PluginError(f"{call.name}: {error}") from error
