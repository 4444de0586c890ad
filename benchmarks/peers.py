"""The same rounds in a plain PyTorch loop and in pfl, with all data in memory as float tensors."""

from __future__ import annotations

import itertools
import os
import time
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import work
from benchmarks.models import MnistNet, loan_net, resnet18
from fedcaffe.engines.engine import Engine

_NETS: dict[str, Any] = {"mnist": MnistNet, "loan": loan_net, "cifar10": partial(resnet18, False)}


class _Setting:
    def __init__(self, workload: str, data: str | None, device: str, channels_last: bool) -> None:
        self.simulation = simulation = work.simulation_of(workload, data, Engine("torch"))
        self.device = device
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        net: Any = _NETS[work.WORKLOADS[workload][0]]()
        self.batch = simulation.workload.train.data.batch_size
        self.net: nn.Module = net.to(device, memory_format=self.layout)
        rule = simulation.workload.rule
        self.sgd: dict[str, Any] = {"momentum": rule.momentum, "weight_decay": rule.weight_decay}
        self.tests = [self._tensors(*pair) for pair in work.test_sets(simulation)]
        self.test_batch = simulation.workload.test.data.batch_size * (20 if device == "cuda" else 1)
        self.shares = {}
        for id in {id for round in work.ROUNDS for id in work.cohort(simulation, round)}:
            share = simulation.source.shares[id]
            self.shares[id] = self._tensors(
                simulation.source.pixels(share), simulation.source.labels[share]
            )

    def _tensors(self, images: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
        layout = self.layout if images.ndim == 4 else torch.contiguous_format
        laid_out = torch.from_numpy(images).to(self.device, memory_format=layout)
        return laid_out, torch.from_numpy(labels).to(self.device)

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def rank_and_count() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def plain_loop(
    workload: str,
    data: str | None,
    channels_last: bool = False,
    gpu: bool = False,
    precision: str = "float32",
    compiled: bool = False,
) -> list[tuple[float, float]]:
    """In one process, or as one of several ranks where the environment says so."""
    rank, ranks = rank_and_count()
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    backends: Any = torch.backends
    rounding = "ieee" if precision == "float32" else "tf32"
    backends.cuda.matmul.fp32_precision = backends.cudnn.conv.fp32_precision = rounding
    autocast = partial(torch.autocast, "cuda", torch.bfloat16, enabled=precision == "bfloat16")
    setting = _Setting(workload, data, "cuda" if gpu else "cpu", channels_last)
    simulation, net, times = setting.simulation, setting.net, []
    forward = torch.compile(net) if compiled else net
    for round in work.rounds(gpu or (compiled and workload != "cifar10-slice")):
        started, ids = setting.now(), work.cohort(simulation, round)
        start = {key: value.clone() for key, value in net.state_dict().items()}
        mean = {key: torch.zeros_like(value, dtype=torch.float32) for key, value in start.items()}
        net.train()
        for images, labels in map(
            setting.shares.__getitem__, work.dealt(simulation, ids, ranks)[rank]
        ):
            net.load_state_dict(start)
            optimizer = torch.optim.SGD(
                net.parameters(), simulation.workload.rule.base_lr, **setting.sgd
            )
            for _ in range(simulation.experiment.local_epochs):
                for rows in torch.randperm(len(labels), device=setting.device).split(setting.batch):
                    optimizer.zero_grad()
                    with autocast():
                        loss = F.cross_entropy(forward(images[rows]), labels[rows])
                    loss.backward()
                    optimizer.step()
            for key, value in net.state_dict().items():
                mean[key] += value / len(ids)
        if ranks > 1:
            sums = [torch.distributed.all_reduce(value, async_op=True) for value in mean.values()]
            for pending in sums:
                pending.wait()
        net.load_state_dict(mean)
        trained = setting.now()
        net.eval()
        with torch.inference_mode(), autocast():
            for pair in setting.tests:
                images, labels = (values.chunk(ranks)[rank] for values in pair)
                logits = torch.cat([forward(batch) for batch in images.split(setting.test_batch)])
                F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).sum().item()
        if ranks > 1:
            torch.distributed.barrier()
        times.append((trained - started, setting.now() - trained))
    return work.timed(times)


def pfl(workload: str, data: str | None, channels_last: bool = False) -> list[tuple[float, float]]:
    """In one process, or as one rank of pfl's distributed mode where the environment says so."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    setting = _Setting(workload, data, "cpu", channels_last)
    simulation, times, marks = setting.simulation, [], [time.perf_counter()]
    net: Any = setting.net
    rank, ranks = rank_and_count()

    @torch.no_grad()
    def metrics(images: Tensor, labels: Tensor) -> dict[str, Any]:
        logits = net.eval()(images)
        loss, right = F.cross_entropy(logits, labels, reduction="sum"), logits.argmax(1) == labels
        return {
            "loss": Weighted(loss.item(), len(labels)),
            "right": Weighted(right.sum().item(), len(labels)),
        }

    net.loss, net.metrics = (
        lambda images, labels: F.cross_entropy(net.train()(images), labels),
        metrics,
    )
    model = PyTorchModel(
        net,
        lambda parameters, lr: torch.optim.SGD(parameters, lr, **setting.sgd),
        torch.optim.SGD(net.parameters(), 1.0),
    )
    tests = [Dataset([values.chunk(ranks)[rank] for values in pair]) for pair in setting.tests]

    class Evaluate(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> Any:
            trained = time.perf_counter()
            for dataset in tests:
                model.evaluate(dataset, eval_params=NNEvalHyperParams(setting.test_batch))
            if ranks > 1:
                torch.distributed.barrier()
            times.append((trained - marks[-1], time.perf_counter() - trained))
            marks.append(time.perf_counter())
            return False, Metrics()

    order = itertools.cycle([id for round in work.ROUNDS for id in work.cohort(simulation, round)])
    users = FederatedDataset(
        lambda id: Dataset(setting.shares[id], user_id=id), lambda: next(order)
    )
    FederatedAveraging().run(
        NNAlgorithmParams(len(work.ROUNDS), 10**6, simulation.experiment.cohort, None),
        SimulatedBackend(users, None),
        model,
        NNTrainHyperParams(
            setting.batch, simulation.experiment.local_epochs, simulation.workload.rule.base_lr
        ),
        NNEvalHyperParams(setting.test_batch),
        [Evaluate()],
        send_metrics_to_platform=False,
    )
    return work.timed(times)
