"""One participant's loss on one batch, as a pure function that a CUDA graph can capture."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device.devices import Target, upload
from fedcaffe.engines.pytorch.device.feeding import DeviceData, draw_on_host
from fedcaffe.engines.pytorch.graph.program import Program, flowing
from fedcaffe.engines.tasks import Task
from fedcaffe.methods.training import Batch, Hook
from fedcaffe.nets.graph import Node
from fedcaffe.nets.schema import TRAIN
from fedcaffe.nets.workload import Workload
from layers.poisoning.poison import Poisoner, stamped

_READ_BY_ROW = ("BatchNorm", "Dropout", "SoftmaxWithLoss", "EuclideanLoss")

StampTerms = tuple[Tensor, ...]
"""What a triggered image is multiplied by and what is added; or nothing, for clean batches."""


class Objective:
    """The training loss, for tasks whose `Training.loss` reads these `taps`."""

    def __init__(self, workload: Workload, target: Target, taps: Sequence[str] = ()) -> None:
        device = target.device
        self._side, self._device, self._poison = workload.train, device, workload.poison
        self._losses = workload.train.graph.losses()
        self._taps = {name: workload.train.value_of(name) for name in taps}
        kept = [*self._losses, workload.train.logits, workload.train.labels, *self._taps.values()]
        self.program = Program(workload.train, kept, target, TRAIN)
        self.data = DeviceData(workload.train.data, True, device)
        self._poisoner = Poisoner(workload.poison, training=True) if workload.poison else None
        nodes = self.program.nodes
        self._dropouts = [n for n in nodes if n.type == "Dropout" and n.attrs["ratio"]]

    def _poisoner_of(self, task: Task | None) -> Poisoner | None:
        if task and task.trigger and self._poison:
            return Poisoner(self._poison.drawing(task.trigger), training=True)
        return self._poisoner

    def is_plain(self, task: Task) -> bool:
        """Whether the task adds nothing that needs the host, or memory of its own."""
        poisoner = self._poisoner_of(task)
        is_stamped = task.part is None or poisoner is None or poisoner.has_fixed_stamps
        return is_stamped and not task.taps and task.training_set.extra is None

    def stays_on_device(self) -> bool:
        """Whether a pass needs nothing of the host, and gives the same on a padded batch."""
        shapes, nodes = self._side.graph.shapes, self.program.nodes
        rows = [shapes[node.inputs[0]][:1] for node in nodes if node.type in _READ_BY_ROW]
        fillers = [filler.type for node in nodes for filler in node.attrs.get("fillers", ())]
        return (
            self._side.rowwise
            and not self.program.runs_users_code
            and (self._poisoner is None or self._poisoner.has_fixed_stamps)
            and not any(shapes[value] for value in self._losses)
            and set(rows) <= {(self._side.data.batch_size,)}
            and set(fillers) <= {"constant"}
        )

    def stamp(self, task: Task) -> StampTerms:
        layer, poisoner = self._side.poison_layer, self._poisoner_of(task)
        if task.part is None or layer is None or poisoner is None:
            return ()
        shape = self._side.graph.shapes[layer.inputs[0]][1:]
        terms = np.ones((2, *shape), np.float32)
        if fixed := poisoner.terms(shape, task.part):
            terms[0], terms[1] = fixed
        return tuple(upload(terms, self._device))

    def new_masks(self, rows: int) -> list[Tensor]:
        shapes = [self._side.graph.shapes[node.inputs[0]][1:] for node in self._dropouts]
        return [torch.ones((rows, *shape), device=self._device) for shape in shapes]

    def draw_masks(self, masks: Sequence[Tensor], generator: torch.Generator) -> None:
        """From a participant's own generator, so that its company does not change them."""
        for node, mask in zip(self._dropouts, masks):
            kept = 1 - node.attrs["ratio"]
            mask.bernoulli_(kept, generator=generator).div_(kept)

    def __call__(
        self,
        params: Mapping[str, Tensor],
        batch: tuple[Tensor, Tensor],
        stamp: StampTerms,
        masks: Sequence[Tensor] = (),
        rows: Tensor | None = None,
        task: Task | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The loss, and how many images it got right.

        Without `masks`, Dropout draws its own. The `task` is needed if it is not plain.
        """
        program, side = self.program, self._side
        values = dict(zip(side.data_layer.outputs, batch))
        poisoned = None
        mask_of = {node.name: mask for node, mask in zip(self._dropouts, masks)}
        for node in program.nodes:
            inputs = [values[value] for value in node.inputs]
            if node.name == program.poison_name:
                images, labels = flowing(node, inputs)
                *outputs, poisoned = self._poisoned(images, labels, stamp, task)
            else:
                inputs += [mask_of[node.name]] if node.name in mask_of else []
                outputs = [*program.apply(node, inputs, params, rows)]
            values.update(zip(node.outputs, outputs))
            for value in program.spent[node.name]:
                del values[value]
        loss: Any = sum(weight * values[value].sum() for value, weight in self._losses.items())
        if task and task.hook and task.taps:
            extra = self._extra_loss(task.hook, values, poisoned)
            loss = extra if task.replaces_loss else loss + extra
        right = values[side.logits].flatten(1).argmax(1) == values[side.labels].flatten()
        return loss, (right if rows is None else right * rows).sum()

    def fed(
        self,
        nodes: Sequence[Node],
        batch: tuple[Tensor, Tensor],
        counts: list[int],
        stamp: StampTerms,
        task: Task,
    ) -> dict[str, Tensor]:
        """The values of layers without weights, on batches of these sizes that are joined."""
        values = dict(zip(self._side.data_layer.outputs, batch))
        for node in nodes:
            inputs: Sequence[Tensor] = [values[value] for value in node.inputs]
            if node.name != self.program.poison_name:
                inputs = self.program.apply(node, inputs, {})
            elif stamp:
                pairs = zip(*(each.split(counts) for each in inputs))
                poisoned = [self._poisoned(images, labels, stamp, task) for images, labels in pairs]
                inputs = [torch.cat([each[index] for each in poisoned]) for index in (0, 1)]
            values.update(zip(node.outputs, inputs))
        return values

    def _poisoned(
        self, images: Tensor, labels: Tensor, stamp: StampTerms, task: Task | None
    ) -> tuple[Any, ...]:
        """The images, the labels, and which rows were changed, if any may have been."""
        poisoner = self._poisoner_of(task)
        if not stamp or poisoner is None:
            return images, labels, None
        rows = poisoner.rows(labels)
        if task and task.part is not None and not poisoner.has_fixed_stamps:
            drawn = draw_on_host(poisoner, images, task.part, rows)
        else:
            drawn = stamped(images, *stamp)
        return (*poisoner.mixed(images, labels, drawn, rows, torch.where), rows)

    def _extra_loss(self, hook: Hook, values: Mapping[str, Tensor], poisoned: Tensor | None) -> Any:
        tapped = {name: values[value].float() for name, value in self._taps.items()}
        labels = values[self._side.labels].flatten().long().cpu().numpy()
        rows = np.zeros(len(labels), bool) if poisoned is None else poisoned.cpu().numpy()
        return with_gradients(hook, tapped, labels, rows)


def with_gradients(
    hook: Hook, tapped: Mapping[str, Any], labels: np.ndarray, poisoned: np.ndarray
) -> Any:
    """A loss that has the value that the hook gives, and passes on the hook's gradients."""
    outputs = {name: tensor.detach().cpu().numpy() for name, tensor in tapped.items()}
    loss: Any
    loss, gradients = hook.loss(Batch(outputs, labels, poisoned))
    for name, tensor in tapped.items():
        gradient = torch.as_tensor(gradients[name], device=tensor.device)
        loss = loss + ((tensor - tensor.detach()) * gradient).sum()
    return loss
