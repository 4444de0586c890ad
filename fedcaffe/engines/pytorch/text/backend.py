"""The torch engine as a worker sees it, where the inputs are tokens."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, Sequence

import numpy as np
import torch

from fedcaffe.engines.pytorch.backend import refuse, with_traces
from fedcaffe.engines.pytorch.device import devices, matrices
from fedcaffe.engines.pytorch.text import pretrained
from fedcaffe.engines.pytorch.text.products import fast_products
from fedcaffe.engines.pytorch.text.scoring import TextScorer
from fedcaffe.engines.pytorch.text.training import TextTrainer
from fedcaffe.engines.tasks import Inspection, Request, Task, Trained
from fedcaffe.nets.text_models import TEXT_MODELS
from fedcaffe.nets.workload import Workload


class TextBackend:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        self._trainer, self._scorer = TextTrainer(workload, device), TextScorer(workload, device)
        self._is_scoring = False
        """Whether the worker's one copy of the module has the weights, and is set for testing."""

    def load(self, weights: np.ndarray) -> None:
        self._weights, self._is_scoring = torch.tensor(weights, device=self._device), False

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        self._is_scoring = False
        with self._computing():
            parts = [with_traces([task], self._trainer.run(task, self._weights)) for task in tasks]
        trained = Trained.joined(parts, range(len(tasks)), torch.stack)
        if on_device:
            return trained
        gradients = None if trained.gradients is None else matrices.on_host(trained.gradients)
        return Trained(matrices.on_host(trained.updates), gradients, trained.traces)

    def logits(self, request: Request) -> np.ndarray:
        with self._computing():
            return self._loaded().logits(request)

    def marks(self, request: Request) -> np.ndarray:
        with self._computing():
            return self._loaded().marks(request)

    def inspect(self, inspection: Inspection) -> list[np.ndarray]:
        with self._computing():
            return self._loaded().inspect(inspection)

    def _loaded(self) -> TextScorer:
        if not self._is_scoring:
            self._scorer.load(self._weights)
            self._is_scoring = True
        return self._scorer

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            arithmetic = devices.arithmetic(self._device, self._workload.precision)
            with arithmetic, fast_products(self._workload, self._device):
                yield
        except RuntimeError as error:
            refuse(error, "one batch")

    def users_classes(self) -> Sequence[type]:
        architecture = self._workload.architecture
        return () if architecture and architecture.name in TEXT_MODELS else self._scorer.classes

    def close(self) -> None:
        pretrained.release()
