"""The built-in ways for honest participants to train, by name."""

from __future__ import annotations

from fedcaffe.methods.clients.base import Client, PlainClient
from fedcaffe.methods.clients.drift import SCAFFOLD, FedProx
from fedcaffe.methods.clients.personal import Ditto, FedBN, FedRep

CLIENTS: dict[str, type[Client]] = {
    "sgd": PlainClient,
    "fedprox": FedProx,
    "scaffold": SCAFFOLD,
    "fedbn": FedBN,
    "fedrep": FedRep,
    "ditto": Ditto,
}
