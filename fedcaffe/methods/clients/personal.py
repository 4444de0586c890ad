"""Clients under which each participant has a model of its own."""

from __future__ import annotations

from typing import Any, ClassVar, Optional, Sequence

import numpy as np
from pydantic import Field, PositiveInt

from fedcaffe.methods.clients.base import Client, ClientContext, Phase
from fedcaffe.methods.clients.drift import Shifted
from fedcaffe.methods.state import MethodState
from fedcaffe.methods.training import Arrays, Prepared, Proximal, Training
from fedcaffe.nets.weights import Layout
from layers.loading.settings import InputError


class FedBN(Client):
    """Keeps BatchNorm with each participant: its statistics, its gains and its biases.

    Li, Jiang, Zhang, Kamp and Dou, FedBN: Federated Learning on Non-IID Features via Local Batch
    Normalization, 2021.
    """

    def check(self, layout: Layout, solver_type: str) -> None:
        if not self.private(layout):
            raise InputError(f"{self.name} keeps BatchNorm layers, and the net trains none")

    def private(self, layout: Layout) -> Sequence[str]:
        keys: list[str] = []
        type_before = ""
        for layer in layout.layers.values():
            # Caffe keeps the gains and biases in a layer of their own.
            if "BatchNorm" in layer.type or (type_before, layer.type) == ("BatchNorm", "Scale"):
                keys += layer.keys
            type_before = layer.type
        return [layout.entries[key].name or key for key in keys]


class _Within(Training):
    """Trains only the parameters in `arrays["mask"]`. Weight decay leaves the others too."""

    on_device: ClassVar[bool] = True

    def adjust(self, gradient: Any, update: Any, arrays: Arrays) -> None:
        gradient *= arrays["mask"]

    def project(self, update: Any, arrays: Arrays) -> None:
        update *= arrays["mask"]


class FedRep(Client):
    """Keeps the last layer, the head, with each participant, and shares the body.

    A participant trains its head on the fixed body, and then the body under its fixed head.
    Collins, Hassani, Mokhtari and Shakkottai, Exploiting Shared Representations for Personalized
    Federated Learning, 2021.
    """

    head_epochs: PositiveInt = 10
    """The head's epochs in a round. The body's are `local_epochs`."""

    def private(self, layout: Layout) -> Sequence[str]:
        head = layout.output_layer()
        return [name for name, entry in layout.by_name.items() if entry in head]

    def plan(self, context: ClientContext, state: MethodState) -> Sequence[Phase]:
        in_head = np.zeros(context.layout.parameters, np.float32)
        for entry in context.layout.output_layer():
            in_head[entry.span] = 1
        head = Phase([(_Within(), {"mask": in_head})], self.head_epochs)
        return [head, Phase([(_Within(), {"mask": 1 - in_head})])]


class Ditto(Client):
    """Trains the global model as usual, and beside it a private model that is pulled towards it.

    The private model v starts as G. Its loss = the net's + (strength / 2) |v - G|^2.
    Li, Hu, Beirami and Smith, Ditto: Fair and Robust Federated Learning Through Personalization,
    2021.
    """

    strength: float = Field(default=0.1, ge=0)
    """The paper's lambda, which it tunes for each task. At 0 a participant learns alone."""
    epochs: Optional[PositiveInt] = None
    """The private model's epochs in a round. By default `local_epochs`."""

    def plan(self, context: ClientContext, state: MethodState) -> Sequence[Phase]:
        own = self.own_model(context.weights, state)
        gap = (own - context.weights)[: context.layout.parameters]
        # v - G is what the phase has changed so far, plus the gap that it began with.
        pull: Prepared = [
            (Proximal(mu=self.strength), {}),
            (Shifted(), {"shift": np.float32(self.strength) * gap}),
        ]
        return [Phase(), Phase(pull, self.epochs, start=own, is_sent=False)]

    def after_training(
        self, changes: Sequence[np.ndarray], context: ClientContext, state: MethodState
    ) -> MethodState:
        return {"model": self.own_model(context.weights, state) + changes[1]}

    def own_model(self, weights: np.ndarray, state: MethodState) -> np.ndarray:
        return state.get("model", weights)
