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
from fedcaffe.engines.pytorch.scoring import regions
from fedcaffe.engines.pytorch.scoring.regions import Box, Patch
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
        self._programs: dict[tuple[str, ...], Program] = {}
        nodes, is_own = self._side.graph.nodes, bool(conducts or self._side.user_layers())
        is_plain = all(
            node.attrs.get("stored", True) and not node.attrs.get("ratio") for node in nodes
        )
        self._has_regions = self._target.kernels and side.rowwise and is_plain and not is_own

    def inspect(self, weights: Tensor, inspection: Inspection) -> list[np.ndarray]:
        if len(inspection.images) == 1 and self._doubles_one_row:
            # Here, since a tap that the module's runner has cut back would get no gradient.
            twice = self.inspect(weights, inspection.rows([0, 0]))
            return [values[:1] for values in twice]
        devices.seed(self._device, self._seed)
        if box := self._box(inspection):
            return [self._patch_gradient(weights, inspection, box)]
        with torch.set_grad_enabled(inspection.goes_backward):
            values = self._forward(weights, inspection)
        found = [values[value] for value in inspection.taps]
        if inspection.goes_backward:
            found = self._backward(values[self._side.logits], found, inspection)
        return [np.ascontiguousarray(tensor.detach().cpu().numpy()) for tensor in found]

    def _box(self, inspection: Inspection) -> Box | None:
        """The part of the images whose gradient is wanted, if it pays to go back only there."""
        wanted = inspection.pixels
        if wanted is None or wanted.ndim != 3 or inspection.poison or not self._has_regions:
            return None
        box = Box.around(wanted.max(axis=0))
        return box if box and box.area <= regions.LARGEST_SHARE * wanted[0].size else None

    def _patch_gradient(self, weights: Tensor, inspection: Inspection, box: Box) -> np.ndarray:
        """Only the box's receptive field runs under autograd. The rest comes from a plain pass."""
        program, params = self._begun(weights, ())
        images = torch.tensor(inspection.images)
        clean = dict(zip(self._side.data_layer.outputs, (images, images.new_zeros(len(images)))))
        pixels = box.cut(images).clone().requires_grad_()
        patches: dict[str, Patch | None] = {self._side.data_layer.outputs[0]: Patch(pixels, box)}
        # A node at a time for both, since a ReLU overwrites the values before it.
        for node in program.nodes:
            inputs = [clean[value] for value in node.inputs]
            outputs: Sequence[Tensor] = inputs
            made: Sequence[Patch | None] = list(map(patches.get, node.inputs))
            if node.name != program.poison_name:
                # Autograd picks the kernels that keep ties. A patch brings whole cells of its own.
                with torch.set_grad_enabled(not node.attrs.get("tie_cell")):
                    outputs = program.apply(node, inputs, params)
                made = regions.propagate(node, program, params, inputs, made, outputs)
            clean.update(zip(node.outputs, outputs))
            patches.update(zip(node.outputs, made))
        logits = regions.whole(clean[self._side.logits], patches.get(self._side.logits))
        found = torch.zeros(inspection.images.shape)
        box.cut(found).copy_(self._backward(logits, [pixels], inspection)[0])
        return found.numpy()

    def _begun(self, weights: Tensor, taps: tuple[str, ...]) -> tuple[Program, dict[str, Tensor]]:
        if taps not in self._programs:
            kept = [self._side.logits, *taps]
            self._programs[taps] = Program(self._side, kept, self._target, TEST)
        program = self._programs[taps]
        # BatchNorm on the batch's statistics moves the stored ones, and users' code may move any.
        own = weights if self._has_regions else weights.clone()
        params = evaluation_params(program.graph, self._packing.views(self._packing.pack(own)))
        program.begin(params)
        return program, params

    def _forward(self, weights: Tensor, inspection: Inspection) -> dict[str, Tensor]:
        program, params = self._begun(weights, inspection.taps)
        images = torch.tensor(inspection.images, device=self._device, requires_grad=True)
        values = dict(zip(self._side.data_layer.outputs, (images, images.new_zeros(len(images)))))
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

    def _backward(self, logits: Tensor, taps: list[Tensor], inspection: Inspection) -> list[Tensor]:
        gradient = inspection.gradient_at(logits.detach().cpu().numpy())
        return _gradients(logits, taps, torch.tensor(gradient, device=self._device))


def _gradients(logits: Tensor, taps: Sequence[Tensor], at_logits: Tensor) -> list[Tensor]:
    """Through `backward()`, which is all that a reentrant checkpoint allows."""
    for tensor in taps:
        if tensor.requires_grad:
            tensor.retain_grad()
    if logits.requires_grad:
        logits.backward(at_logits)
    return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in taps]
