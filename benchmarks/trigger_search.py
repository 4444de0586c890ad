"""A3FL's search for its trigger on the `demo`: ours, and the same steps in a plain loop."""

from __future__ import annotations

import copy
import time
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from benchmarks.models import MnistNet
from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from fedcaffe.simulation.rounds.attack import Attackers
from fedcaffe.simulation.rounds.state import ServerState

PASSES = 10
"""The default is 200. All but the first cost the same."""
_ROUND = 11


def _simulation(engine: Engine) -> Simulation:
    method = {"name": "a3fl", "passes": PASSES}
    return prepare(read_project("demo", None, {"attack.method": method}), engine)


def ours(workers: int) -> float:
    """The seconds of a search, after one that is not timed."""
    with Engine("torch", [], workers) as engine, threadpool_limits(1):
        simulation = _simulation(engine)
        engine.open(simulation.workload)
        state = replace(ServerState.first(simulation), round=_ROUND - 1)
        strikers = list(simulation.roster.strikers([_ROUND]))
        for _ in range(2):
            started = time.perf_counter()
            Attackers(simulation, engine, state, _ROUND, strikers).plan(state)
        return time.perf_counter() - started


def plain_loop(threads: int, channels_last: bool = True) -> float:
    torch.set_num_threads(threads)
    simulation = _simulation(Engine("torch"))
    (striker,) = simulation.roster.strikers([_ROUND])
    own = simulation.source.examples_of(simulation.source.shares[striker])
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.from_numpy(own.images).to(memory_format=layout)
    net: Any = MnistNet()
    for _ in range(2):
        started = time.perf_counter()
        _search(simulation, net.to(memory_format=layout), images, torch.from_numpy(own.labels))
    return time.perf_counter() - started


def _search(simulation: Simulation, net: nn.Module, images: Tensor, labels: Tensor) -> None:
    method: Any = simulation.experiment.attack.method
    mask, pattern = torch.zeros_like(images[:1]), torch.full_like(images[:1], 0.5)
    mask[..., 2:7, 2:7] = 1
    target = torch.full_like(labels, 2)
    for number in range(method.passes):
        models = [(net, 1.0)]
        if number:
            drawn = torch.lerp(images, pattern, mask)
            unlearned = _unlearned(simulation, net, drawn, labels)
            last = slice(-method.batch_size, None)
            likeness = _likeness((net, target[last]), (unlearned, labels[last]), drawn[last])
            models.append((unlearned, method.weight * likeness))
        for rows in torch.randperm(len(images)).split(method.batch_size):
            drawn = torch.lerp(images[rows], pattern.requires_grad_(), mask)
            loss: Any = sum(s * F.cross_entropy(model(drawn), target[rows]) for model, s in models)
            (slope,) = torch.autograd.grad(loss, pattern)
            pattern = (pattern.detach() - method.step * slope.sign()).clamp(0, 1)


def _unlearned(simulation: Simulation, net: nn.Module, images: Tensor, labels: Tensor) -> nn.Module:
    method: Any = simulation.experiment.attack.method
    rule, net = simulation.workload.rule, copy.deepcopy(net)
    options = {"momentum": rule.momentum, "weight_decay": rule.weight_decay}
    optimizer = torch.optim.SGD(net.parameters(), method.unlearning_rate, **options)  # type: ignore
    for _ in range(method.unlearning_epochs):
        for rows in torch.randperm(len(images)).split(simulation.workload.train.data.batch_size):
            optimizer.zero_grad()
            F.cross_entropy(net(images[rows]), labels[rows]).backward()
            optimizer.step()
    return net


def _likeness(one: tuple[Any, Tensor], other: tuple[Any, Tensor], images: Tensor) -> float:
    """The mean cosine of two models' gradients at their convolutions."""
    gradients = [
        torch.autograd.grad(
            F.cross_entropy(net(images), labels), [net.conv1.weight, net.conv2.weight]
        )
        for net, labels in (one, other)
    ]
    cosines = [F.cosine_similarity(a.flatten(), b.flatten(), 0) for a, b in zip(*gradients)]
    return float(torch.stack(cosines).mean())
