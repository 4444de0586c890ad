"""Calls a client, which may be a user's, and checks what it returns."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from fedcaffe.methods.clients.base import Client, ClientContext, Phase
from fedcaffe.methods.state import MethodState, as_model, copied, own_copy, storable
from fedcaffe.methods.training import are_prepared
from fedcaffe.nets.weights import Layout
from layers.loading.plugins import Call, calling, overrides
from layers.loading.settings import suggest


def keeps_state(client: Client) -> bool:
    return overrides(client, Client, "private", "after_training")


def is_personal(client: Client) -> bool:
    """Whether each participant has a model of its own."""
    return overrides(client, Client, "private", "own_model")


def private_keys(client: Client, layout: Layout) -> list[str]:
    with calling(client, "private") as call:
        names = client.private(layout)
    call.require(isinstance(names, (list, tuple, set)), "must return a list of tensors' names")
    for name in (name for name in names if name not in layout.by_name):
        call.require(False, f"names '{name}', which is not trained{suggest(name, layout.by_name)}")
    return [key for key, entry in layout.entries.items() if (entry.name or key) in names]


def plan(client: Client, context: ClientContext, state: MethodState) -> list[Phase]:
    with calling(client, "plan") as call:
        phases = client.plan(_own(context), copied(state))
    is_list = isinstance(phases, (list, tuple)) and all(isinstance(each, Phase) for each in phases)
    call.require(is_list and any(each.is_sent for each in phases), "must return Phases, one sent")
    return [_checked(phase, context, call) for phase in phases]


def _checked(phase: Phase, context: ClientContext, call: Call) -> Phase:
    call.require(are_prepared(phase.training), "must give a Phase (Training, dict of arrays) pairs")
    has_epochs = isinstance(phase.epochs, (int, np.integer)) and phase.epochs > 0
    call.require(phase.epochs is None or has_epochs, "must give a Phase whole epochs, from 1")
    if phase.start is None:
        return phase
    return phase._replace(start=as_model(phase.start, context.weights, call))


def after_training(
    client: Client, changes: Sequence[np.ndarray], context: ClientContext, state: MethodState
) -> MethodState:
    with calling(client, "after_training") as call:
        own = [change.copy() for change in changes]
        return storable(client.after_training(own, _own(context), copied(state)), call)


def share(
    client: Client, before: MethodState, after: MethodState, shared: MethodState, participants: int
) -> MethodState:
    if not overrides(client, Client, "share"):
        return shared
    with calling(client, "share") as call:
        states = copied(before), copied(after), copied(shared)
        return storable(client.share(*states, participants), call)


def own_model(client: Client, weights: np.ndarray, state: MethodState) -> np.ndarray:
    with calling(client, "own_model") as call:
        return as_model(client.own_model(weights.copy(), copied(state)), weights, call)


def _own(context: ClientContext) -> ClientContext:
    return replace(own_copy(context), shared=copied(context.shared))
