"""Scores a module on tokens. Its logits at each position never leave a group of rows."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.device.packing import packing_for
from fedcaffe.engines.pytorch.text.passes import FEATURES, Passes
from fedcaffe.engines.pytorch.text.reading import IGNORED, Feed
from fedcaffe.engines.tasks import Inspection, Marks, Request
from fedcaffe.nets.logits import NO_CLASS
from fedcaffe.nets.workload import Workload
from layers.data.batches import Examples, Source
from layers.poisoning.poison import Poisoner
from layers.text.rows import PAD, all_labels, with_own_label_alone

OWN_SCORES = "batch_scores"


class TextScorer:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        self._source = Source(workload.test.data, training=False)
        self._passes, self._packing = Passes(workload.test, device), packing_for(workload, device)
        self.classes = self._passes.runner.classes

    def load(self, weights: Tensor) -> None:
        self._passes.runner.begin(self._packing.views(self._packing.pack(weights)))

    def logits(self, request: Request) -> np.ndarray:
        with self._testing():
            views = [self._examples(request, part).images for part in request.parts]
            found = [self._passes.tapped(rows, with_features=False).logits for rows in views]
        return torch.stack(found).cpu().numpy()

    def inspect(self, inspection: Inspection) -> list[np.ndarray]:
        with self._testing():
            tapped = self._passes.tapped(inspection.images, FEATURES in inspection.taps)
        values = self._passes.values_of(tapped)
        found = [values.get(tap) for tap in inspection.taps]
        return [inspection.images if each is None else each.cpu().numpy() for each in found]

    def marks(self, request: Request) -> np.ndarray:
        with self._testing():
            return np.stack([self._marks(self._examples(request, part)) for part in request.parts])

    @contextmanager
    def _testing(self) -> Iterator[None]:
        with torch.no_grad(), devices.autocast(self._device, self._workload.precision):
            yield

    def _examples(self, request: Request, part: int | None) -> Examples:
        """The request's rows, with this part of the trigger and then only the target as a label."""
        if request.images.ndim == 1:
            rows, labels = self._source.examples_of(request.images)
        else:
            rows = with_own_label_alone(request.images)
            labels = np.zeros(len(rows), int) if request.labels is None else request.labels
        if part is None or request.poison is None:
            return Examples(rows, labels)
        poison = request.poison.drawing(request.trigger).fitted(self._source.dataset)
        drawn = Poisoner(poison, training=False).draw(rows, part)
        return Examples(with_own_label_alone(drawn), np.full(len(rows), poison.label))

    def _marks(self, examples: Examples) -> np.ndarray:
        labels = all_labels(*examples)
        marks = np.zeros((*labels.shape, len(Marks._fields)), np.float32)
        marks[..., 0] = labels
        for group in self._passes.groups(examples.images):
            feed = self._passes.feed(examples.images[group], examples.labels[group])
            rows, positions = np.nonzero(labels[group] != PAD)
            for column, values in enumerate(self._judged(feed), 1):
                marks[group[rows], positions, column] = values.float().cpu().numpy()
        return marks

    def _judged(self, feed: Feed) -> tuple[Tensor, Tensor]:
        """The loss and the predicted class at each label."""
        runner, is_labelled = self._passes.runner, feed.labels != IGNORED
        if hasattr(runner.module, OWN_SCORES):
            with runner.blamed():
                losses, predicted = getattr(runner.module, OWN_SCORES)(*feed)
                return losses[is_labelled], predicted[is_labelled]
        logits = self._passes.labelled(feed)
        losses = F.cross_entropy(logits, feed.labels[is_labelled], reduction="none")
        highest, predicted = logits.max(dim=1)
        return losses, torch.where(highest.isfinite() & ~losses.isnan(), predicted, NO_CLASS)
