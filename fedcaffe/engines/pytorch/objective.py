"""One participant's loss on one batch, as a pure function that can be stacked or captured."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.feeding import DeviceData, draw_on_host
from fedcaffe.engines.pytorch.program import Program, flowing
from fedcaffe.engines.tasks import Task
from fedcaffe.nets.schema import TRAIN
from fedcaffe.nets.workload import Workload
from layers.poison import Poisoner

_READ_BY_ROW = ("BatchNorm", "Dropout", "SoftmaxWithLoss", "EuclideanLoss")

Stamp = tuple[Tensor, ...]
"""Keep, add and which rows are poisoned; or nothing, for clean batches."""


class Objective:
    def __init__(self, workload: Workload, device: torch.device, planar: bool) -> None:
        self._side, self._device = workload.train, device
        self._losses = workload.train.graph.losses()
        kept = [*self._losses, workload.train.logits, workload.train.labels]
        self._program = Program(workload.train, kept, device, TRAIN, planar)
        self.data = DeviceData(workload.train.data, True, device)
        self._poisoner = Poisoner(workload.poison, training=True) if workload.poison else None
        self._has_stamps = bool(self._poisoner and self._poisoner.has_fixed_stamps)
        nodes = self._program.nodes
        self._dropouts = [n for n in nodes if n.type == "Dropout" and n.attrs["ratio"]]

    def stays_on_device(self) -> bool:
        """Whether a pass needs nothing of the host, and gives the same on a padded batch."""
        shapes, nodes = self._side.graph.shapes, self._program.nodes
        rows = [shapes[node.inputs[0]][:1] for node in nodes if node.type in _READ_BY_ROW]
        fillers = [filler.type for node in nodes for filler in node.attrs.get("fillers", ())]
        return (
            self._side.rowwise
            and not self._program.hosts
            and (self._has_stamps or self._poisoner is None)
            and not any(shapes[value] for value in self._losses)
            and set(rows) <= {(self._side.data.batch_size,)}
            and set(fillers) <= {"constant"}
        )

    def stamps(self, tasks: Sequence[Task], size: int) -> tuple[np.ndarray, ...]:
        """The tasks' stamps, stacked."""
        layer, poisoner = self._side.poison_layer, self._poisoner
        if not (layer and poisoner) or all(task.part is None for task in tasks):
            return ()
        poisoned = np.zeros((len(tasks), size), bool)
        poisoned[[task.part is not None for task in tasks], poisoner.rows] = True
        shape = self._side.graph.shapes[layer.inputs[0]][1:]
        terms = [poisoner.terms(shape, task.part or 0) or (np.ones(1),) * 2 for task in tasks]
        keeps, adds = zip(*terms)
        return np.stack(keeps), np.stack(adds), poisoned

    def new_masks(self, *rows: int) -> list[Tensor]:
        shapes = [self._side.graph.shapes[node.inputs[0]][1:] for node in self._dropouts]
        return [torch.ones((*rows, *shape), device=self._device) for shape in shapes]

    def draw_masks(self, masks: Sequence[Tensor], generator: torch.Generator) -> None:
        """From a participant's own generator, so that its company does not change them."""
        for node, mask in zip(self._dropouts, masks):
            kept = 1 - node.attrs["ratio"]
            mask.bernoulli_(kept, generator=generator).div_(kept)

    def __call__(
        self,
        params: Mapping[str, Tensor],
        batch: tuple[Tensor, Tensor],
        stamp: Stamp,
        masks: Sequence[Tensor],
        rows: Tensor | None = None,
        part: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The loss, and how many images it got right. Without `masks`, Dropout draws its own."""
        program, side = self._program, self._side
        values = dict(zip(side.data_layer.outputs, batch))
        mask_of = {node.name: mask for node, mask in zip(self._dropouts, masks)}
        for node in program.nodes:
            inputs = [values[value] for value in node.inputs]
            if node.name == program.poison_name:
                images, labels = flowing(node, inputs)
                outputs = self._poison(images, labels, stamp, part)
            else:
                inputs += [mask_of[node.name]] if node.name in mask_of else []
                outputs = program.apply(node, inputs, params, rows)
            values.update(zip(node.outputs, outputs))
            for value in program.spent[node.name]:
                del values[value]
        loss: Any = sum(weight * values[value].sum() for value, weight in self._losses.items())
        right = values[side.logits].flatten(1).argmax(1) == values[side.labels].flatten()
        return loss, (right if rows is None else right * rows).sum()

    def _poison(
        self, images: Tensor, labels: Tensor, stamp: Stamp, part: int | None
    ) -> Sequence[Tensor]:
        if not stamp or self._poisoner is None:
            return images, labels
        keep, add, poisoned = stamp
        poisoned = poisoned[: images.shape[0]]
        if self._has_stamps:
            drawn = images * keep + add
        else:
            rows = self._poisoner.rows
            drawn = images.clone()
            drawn[rows] = draw_on_host(self._poisoner, images[rows], part or 0)
        target = float(self._poisoner.settings.target)
        return (
            torch.where(poisoned[:, None, None, None], drawn, images),
            labels.masked_fill(poisoned.reshape(labels.shape), target),
        )
