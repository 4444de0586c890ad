"""Clients that keep local training from drifting away from the federation's."""

from __future__ import annotations

from typing import Any, ClassVar, Sequence

import numpy as np
from pydantic import Field

from fedcaffe.methods.clients.base import Client, ClientContext, Phase
from fedcaffe.methods.state import MethodState
from fedcaffe.methods.training import Arrays, Proximal, Training
from fedcaffe.nets.weights import Layout
from layers.loading.settings import InputError


class FedProx(Client):
    """Holds each participant near the global model as it trains.

    local loss = the net's + (mu / 2) |L - G|^2.
    Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, Federated Optimization in Heterogeneous
    Networks, 2020.
    """

    mu: float = Field(default=0.01, ge=0)
    """The strength of the pull."""

    def plan(self, context: ClientContext, state: MethodState) -> Sequence[Phase]:
        return [Phase([(Proximal(mu=self.mu), {})])]


class Shifted(Training):
    """Adds `arrays["shift"]` to every gradient."""

    on_device: ClassVar[bool] = True

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        gradient += arrays["shift"]


class SCAFFOLD(Client):
    """Corrects each gradient by how the participant's gradients differ from the federation's.

    Each step uses g + c - c_i. Then c_i <- c_i - c + (G - L) / r, and c moves by the change of c_i
    over the number of participants. r is steps x rate, or what momentum and a falling rate make
    of that. This is the paper's option II.
    Karimireddy, Kale, Mohri, Reddi, Stich and Suresh, SCAFFOLD: Stochastic Controlled Averaging for
    Federated Learning, 2020.
    """

    def check(self, layout: Layout, solver_type: str) -> None:
        if solver_type not in ("SGD", "Nesterov"):
            raise InputError(
                f"{self.name} reads the mean gradient from how far SGD has moved, which the "
                f"solver type {solver_type} does not tell; use SGD or Nesterov"
            )

    def plan(self, context: ClientContext, state: MethodState) -> Sequence[Phase]:
        return [Phase([(Shifted(), {"shift": _shift(context, state)})])]

    def after_training(
        self, changes: Sequence[np.ndarray], context: ClientContext, state: MethodState
    ) -> MethodState:
        mean_gradient = np.zeros(context.layout.parameters, np.float32)
        for entry in context.layout.entries.values():
            if reach := context.reach * entry.lr_mult:
                mean_gradient[entry.span] = -changes[0][entry.span] / np.float32(reach)
        return {"control": mean_gradient - _shift(context, state)}

    def share(
        self, before: MethodState, after: MethodState, shared: MethodState, participants: int
    ) -> MethodState:
        change = after["control"] - before.get("control", 0)
        return {"control": shared.get("control", 0) + change / np.float32(participants)}


def _shift(context: ClientContext, state: MethodState) -> np.ndarray:
    zeros = np.zeros(context.layout.parameters, np.float32)
    return np.asarray(context.shared.get("control", zeros) - state.get("control", zeros))
