"""Calls an attack's parts, which may be a user's, and checks what they return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Mapping, Sequence

import numpy as np

from fedcaffe.methods.attacks.base import AttackContext, Hook, Sending, Training
from fedcaffe.methods.attacks.sending import Scaling
from fedcaffe.methods.matrix import Matrix, scale_rows
from layers.plugins import Choice, calling, is_built_in

Rows = Sequence[np.ndarray]
"""A mask of the strikers, then one of the honest participants."""


@dataclass(frozen=True)
class Caller:
    context: AttackContext
    strict: bool = True
    """Without it, what format 1 let pass still does."""

    def _is_guarded(self, plugin: Choice) -> bool:
        return self.strict and not is_built_in(plugin)

    def _context_for(self, plugin: Choice) -> AttackContext:
        """A user's code may edit what it is given, and the global model must not follow."""
        context = self.context
        if not self._is_guarded(plugin):
            return context
        return replace(context, weights=context.weights.copy(), last_step=context.last_step.copy())

    def prepare(self, trainings: Sequence[Training]) -> Hook:
        parts = []
        for training in trainings:
            with calling(training, "prepare") as call:
                arrays = training.prepare(self._context_for(training))
            is_usable = arrays is None or isinstance(arrays, Mapping) or not self.strict
            call.require(is_usable, "must return a dict of arrays")
            parts.append((training, {} if arrays is None else arrays))
        return Hook(tuple(parts), self.strict)

    def send(self, sending: Sending, updates: Matrix, gradients: Matrix | None, rows: Rows) -> None:
        """Put what the strikers send in their rows."""
        if isinstance(sending, Scaling) and (only_scales(sending) or not self.strict):
            factors = self._factors(sending, updates, rows)
            with np.errstate(over="ignore", invalid="ignore"):
                for matrix in (matrix for matrix in (updates, gradients) if matrix is not None):
                    scale_rows(matrix, factors)
            return
        self._forge(sending, updates, rows)
        if gradients is not None:
            self.send_gradients(sending, gradients, rows)

    def send_gradients(self, sending: Sending, gradients: Matrix, rows: Rows) -> None:
        marked = replace(self, context=replace(self.context, of_gradients=True))
        marked._forge(sending, gradients, rows)

    def _factors(self, sending: Scaling, updates: Matrix, rows: Rows) -> np.ndarray:
        strikers, honest = rows
        with calling(sending, "factors") as call, np.errstate(over="ignore", invalid="ignore"):
            found = sending.factors(updates[strikers], updates[honest], self._context_for(sending))
        factors = np.ones(len(strikers))
        factors[strikers] = call.numbers(found, "factors", (int(strikers.sum()),), (1,))
        return factors

    def _forge(self, sending: Sending, matrix: Matrix, rows: Rows) -> None:
        strikers, honest = rows
        own, size = matrix[strikers], matrix.shape[1]
        with calling(sending, "send") as call, np.errstate(over="ignore", invalid="ignore"):
            sent = sending.send(own, matrix[honest], self._context_for(sending))
            if self._is_guarded(sending):  # One row for all will do.
                sent = call.numbers(sent, "rows", own.shape, (1, size), (size,))
            matrix[strikers] = sent


def only_scales(sending: Sending) -> bool:
    return type(sending).send is Scaling.send
