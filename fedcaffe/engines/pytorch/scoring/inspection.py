"""Reads values and gradients from inside the TEST net."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.device.feeding import draw_on_host
from fedcaffe.engines.pytorch.device.packing import packing_for
from fedcaffe.engines.pytorch.graph.program import Program
from fedcaffe.engines.pytorch.graph.rewrite import evaluation_params
from fedcaffe.engines.tasks import Inspection
from fedcaffe.nets.graph import MODULE
from fedcaffe.nets.schema import TEST
from fedcaffe.nets.workload import Workload
from layers.poisoning.poison import Poisoner


class Inspector:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        side = workload.test
        self._side = replace(side, graph=side.graph.leading_to([side.logits]))
        self._seed, self._device = workload.seed, device
        self._target = devices.Target.of(workload, device)
        self._packing = packing_for(workload, device)
        conducts = [node.attrs["conduct"] for node in side.graph.nodes if node.type == MODULE]
        self._doubles_one_row = any(each.doubles_one_row for each in conducts)
        self._programs: dict[tuple[tuple[str, ...], bool], Program] = {}

    def inspect(self, weights: Tensor, inspection: Inspection) -> list[np.ndarray]:
        if len(inspection.images) == 1 and self._doubles_one_row:
            # Here, since a tap that the module's runner has cut back would get no gradient.
            twice = self.inspect(weights, inspection.rows([0, 0]))
            return [values[:1] for values in twice]
        devices.seed(self._device, self._seed)
        with torch.set_grad_enabled(inspection.goes_backward):
            values = self._forward(weights, inspection)
        found = [values[value] for value in inspection.taps]
        if inspection.goes_backward:
            logits = values[self._side.logits]
            gradient = inspection.gradient_at(logits.detach().cpu().numpy())
            found = _gradients(logits, found, torch.tensor(gradient, device=self._device))
        return [np.ascontiguousarray(tensor.detach().cpu().numpy()) for tensor in found]

    def _forward(self, weights: Tensor, inspection: Inspection) -> dict[str, Tensor]:
        side, taps = self._side, inspection.taps
        key = taps, inspection.goes_backward
        if key not in self._programs:
            target = self._target._replace(input_gradients=inspection.goes_backward)
            self._programs[key] = Program(side, [side.logits, *taps], target, TEST)
        program = self._programs[key]
        views = self._packing.views(self._packing.pack(weights.clone()))
        params = evaluation_params(program.graph, views)
        program.begin(params)
        images = torch.tensor(inspection.images, device=self._device, requires_grad=True)
        values = dict(zip(side.data_layer.outputs, (images, images.new_zeros(len(images)))))
        for node in program.nodes:
            inputs = [values[value] for value in node.inputs]
            outputs: Sequence[Tensor] = inputs
            if node.name != program.poison_name:
                outputs = program.apply(node, inputs, params)
            elif inspection.poison and inspection.poison.part is not None:
                poisoner = Poisoner(inspection.poison, training=False)
                drawn = draw_on_host(poisoner, inputs[0], inspection.poison.part)
                outputs = drawn.requires_grad_(), inputs[1]
            values.update(zip(node.outputs, outputs))
        return values


def _gradients(logits: Tensor, taps: Sequence[Tensor], at_logits: Tensor) -> list[Tensor]:
    """Through `backward()`, which is all that a reentrant checkpoint allows."""
    for tensor in taps:
        if tensor.requires_grad:
            tensor.retain_grad()
    if logits.requires_grad:
        logits.backward(at_logits)
    return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in taps]
