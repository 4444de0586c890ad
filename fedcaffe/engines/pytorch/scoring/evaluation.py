"""Logits of clean and triggered images, in one walk over the graph."""

from __future__ import annotations

from typing import Optional, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.device.feeding import DeviceData, draw_on_host
from fedcaffe.engines.pytorch.device.packing import packing_for
from fedcaffe.engines.pytorch.graph import fusion
from fedcaffe.engines.pytorch.graph.program import Program
from fedcaffe.engines.pytorch.graph.rewrite import evaluation_params
from fedcaffe.engines.pytorch.scoring import regions
from fedcaffe.engines.pytorch.scoring.regions import Box, Patch
from fedcaffe.engines.tasks import Request
from fedcaffe.nets.schema import TEST
from fedcaffe.nets.workload import Workload
from layers.poisoning.poison import Poisoner, PoisonSettings, stamped

_Stamp = Optional[tuple[Optional[Box], Tensor, Tensor]]


class Evaluator:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device, self._side = workload, device, workload.test
        target = devices.Target.of(workload, device)
        self.program = Program(workload.test, [workload.test.logits], target, TEST)
        self._packing = packing_for(workload, device)
        self._data = DeviceData(workload.test.data, False, device)
        self._is_observed = bool(workload.test.observers())
        self._poisoner: Poisoner | None = None
        self._stamped_for: PoisonSettings | None = None
        self._stamps: dict[int, _Stamp] = {}
        self.unload()

    def batches_are_free(self) -> bool:
        """Whether the logits are the same however the images are cut into batches."""
        nodes = self._side.graph.leading_to([self._side.logits]).nodes
        stored = all(node.attrs.get("stored", True) for node in nodes)
        return self._side.rowwise and stored and not self.program.runs_users_code

    def unload(self) -> None:
        self._params: dict[str, Tensor] = {}

    @property
    def is_loaded(self) -> bool:
        return bool(self._params)

    def load(self, weights: Tensor) -> None:
        # A copy, since BatchNorm on the batch's statistics moves the stored ones.
        views = self._packing.views(self._packing.pack(weights.clone()))
        self._params = evaluation_params(self.program.graph, views)
        self._params.update(fusion.prepared_filters(self.program.graph, self._params))

    @torch.no_grad()
    def logits(self, request: Request, batch_size: int) -> Tensor:
        devices.seed(self._device, self._workload.seed)
        self._use(request)
        self.program.begin(self._params)
        given = torch.as_tensor(request.images).to(self._device, non_blocking=True)
        results = []
        with devices.autocast(self._device, self._workload.precision):
            for rows in given.split(batch_size):
                are_indices = rows.ndim == 1
                batch = self._data.batch(rows) if are_indices else (rows, rows.new_zeros(len(rows)))
                if self._is_observed:
                    results.append(torch.stack([self._pass(batch, p) for p in request.parts]))
                else:
                    results.append(self._walk(batch, request.parts))
        return torch.cat(results, 1)

    def _use(self, request: Request) -> None:
        poison, trigger = request.poison, request.trigger
        if poison and (trigger or poison != self._stamped_for):
            self._poisoner, self._stamps = Poisoner(poison.drawing(trigger), training=False), {}
            self._stamped_for = None if trigger else poison

    def _pass(self, batch: tuple[Tensor, Tensor], part: int | None) -> Tensor:
        """A whole forward pass, as Caffe makes it, for users' layers that only look on."""
        values = dict(zip(self._side.data_layer.outputs, batch))
        for node in self.program.nodes:
            inputs: Sequence[Tensor] = [values[value] for value in node.inputs]
            if node.name != self.program.poison_name:
                inputs = self.program.apply(node, inputs, self._params)
            elif part is not None and self._poisoner:
                images, labels = inputs
                drawn = regions.whole(images, self._triggered(images, part))
                rows = self._poisoner.rows(labels)
                inputs = self._poisoner.mixed(images, labels, drawn, rows, torch.where)
            values.update(zip(node.outputs, inputs))
        return values[self._side.logits].flatten(1).float()

    def _walk(self, batch: tuple[Tensor, Tensor], parts: Sequence[int | None]) -> Tensor:
        program = self.program
        clean = dict(zip(self._side.data_layer.outputs, batch))
        changed: dict[int, dict[str, Patch | None]] = {p: {} for p in parts if p is not None}
        for node in program.nodes:
            inputs = [clean[value] for value in node.inputs]
            is_poison = node.name == program.poison_name
            outputs = inputs if is_poison else program.apply(node, inputs, self._params)
            clean.update(zip(node.outputs, outputs))
            for part, patches in changed.items():
                if is_poison:
                    made: Sequence[Patch | None] = [self._triggered(inputs[0], part)]
                else:
                    own = list(map(patches.get, node.inputs))
                    made = regions.propagate(node, program, self._params, inputs, own, outputs)
                patches.update(zip(node.outputs, made))
            for value in program.spent[node.name]:
                del clean[value]
                for patches in changed.values():
                    patches.pop(value, None)
        logits = self._side.logits
        chosen = [None if part is None else changed[part].get(logits) for part in parts]
        return torch.stack([regions.whole(clean[logits], p).flatten(1).float() for p in chosen])

    def _triggered(self, images: Tensor, part: int) -> Patch | None:
        assert self._poisoner is not None
        if part not in self._stamps:
            self._stamps[part] = self._stamp(self._poisoner.terms(tuple(images.shape[1:]), part))
        stamp = self._stamps[part]
        if stamp is None:
            return Patch(draw_on_host(self._poisoner, images, part))
        box, keep, add = stamp
        if images.ndim != 4:
            return Patch(stamped(images, keep, add))
        if box is None:
            return None
        if box.area > regions.LARGEST_SHARE * Box.whole(images).area:
            return Patch(stamped(images, keep, add))
        return Patch(stamped(*map(box.cut, (images, keep, add))), box)

    def _stamp(self, terms: tuple[np.ndarray, np.ndarray] | None) -> _Stamp:
        if terms is None:
            return None
        keep, add = (
            torch.as_tensor(values).to(self._device, non_blocking=True) for values in terms
        )
        is_changed = (terms[0] != 1) | (terms[1] != 0)
        return Box.around(is_changed.any(axis=0)) if is_changed.ndim == 3 else None, keep, add
