"""Runs a graph's nodes, with users' Python layers on the host."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.device.devices import Target
from fedcaffe.engines.pytorch.graph import ops
from fedcaffe.engines.pytorch.graph.blobs import Blob, python_layer
from fedcaffe.engines.pytorch.graph.rewrite import optimized
from fedcaffe.engines.pytorch.kernels.operation import applied
from fedcaffe.engines.pytorch.modules.running import Runner
from fedcaffe.nets.graph import MODULE, Node, blob_name
from fedcaffe.nets.workload import PhaseNet
from layers.user_code.layer_state import LayerState


class _HostLayer:
    """A user's layer with the blobs that it works on."""

    def __init__(self, node: Node, shapes: Mapping[str, Sequence[int]], phase: int) -> None:
        blobs = {blob_name(value): Blob(*shapes[value]) for value in node.inputs}
        self.bottom = [blobs[blob_name(value)] for value in node.inputs]
        self.top = [blobs.get(blob_name(value), Blob()) for value in node.outputs]
        self.layer = python_layer(phase=phase, **node.attrs)
        self.layer.setup(self.bottom, self.top)
        self.layer.reshape(self.bottom, self.top)


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


class _OnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, host: _HostLayer, device: torch.device, *tensors: Tensor) -> Any:
        ctx.host, ctx.device = host, device
        for blob, tensor in zip([*host.bottom, *host.layer.blobs], tensors):
            blob.reshape(*tensor.shape)
            blob.data[...] = _numpy(tensor)
        host.layer.reshape(host.bottom, host.top)
        host.layer.forward(host.bottom, host.top)
        # A layer may move its own blobs, as running statistics do.
        for blob, tensor in zip(host.layer.blobs, tensors[len(host.bottom) :]):
            tensor.data.copy_(torch.from_numpy(blob.data))
        return tuple(torch.tensor(blob.data, device=device) for blob in host.top)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        host, needed = ctx.host, ctx.needs_input_grad[2:]
        sources = [*host.bottom, *host.layer.blobs]
        for blob in sources:
            blob.diff[...] = 0
        for blob, gradient in zip(host.top, gradients):
            blob.diff[...] = _numpy(gradient)
        host.layer.backward(host.top, list(needed[: len(host.bottom)]), host.bottom)
        diffs = [torch.tensor(blob.diff, device=ctx.device) for blob in sources]
        return None, None, *(diff if wanted else None for diff, wanted in zip(diffs, needed))


def flowing(node: Node, inputs: ops.Tensors) -> ops.Tensors:
    """The inputs, cut off from the gradient where `propagate_down` says so."""
    if not node.propagate_down:
        return inputs
    return [x if flows else x.detach() for x, flows in zip_longest(inputs, node.propagate_down)]


class Program:
    """One phase's graph, rewritten for speed, without the data layer that feeds it."""

    def __init__(self, side: PhaseNet, kept: Sequence[str], target: Target, phase: int) -> None:
        self.graph = optimized(side, kept, target, not phase)
        self.nodes = [node for node in self.graph.nodes if node.name != side.data_layer.name]
        self.poison_name = side.poison_layer.name if side.poison_layer else None
        self._device = target.device
        modules = [node for node in self.nodes if node.type == MODULE]
        self.runner = Runner(modules[0], target.device, kept) if modules else None
        self._hosts = {
            node.name: _HostLayer(node, side.graph.shapes, phase)
            for node in self.nodes
            if node.type == "Python" and node.name != self.poison_name
        }
        self.runs_users_code = bool(self.runner or self._hosts)
        acting = [node.name for node in side.acting_layers() if node.name in self._hosts]
        self._layer_states = [LayerState(self._hosts[name].layer) for name in acting]
        last_reader = {value: node.name for node in self.nodes for value in node.inputs}
        self.spent = {
            node.name: {v for v in node.inputs if last_reader[v] == node.name and v not in kept}
            for node in self.nodes
        }
        """The values that nothing needs once a node has run."""

    def restore_layers(self) -> None:
        for state in self._layer_states:
            state.restore()

    def begin(self, params: Mapping[str, Tensor]) -> None:
        """Start the user's layers or module afresh, for passes in testing on these weights."""
        self.restore_layers()
        if self.runner:
            self.runner.begin(params)

    def apply(
        self,
        node: Node,
        inputs: ops.Tensors,
        params: Mapping[str, Tensor],
        rows: ops.RealRows = None,
    ) -> ops.Tensors:
        inputs = flowing(node, inputs)
        if "kernel" in node.attrs:
            operation, keys = node.attrs["kernel"](node, params, torch.is_grad_enabled())
            return [applied(operation, inputs, [key and params[key] for key in keys])]
        if self.runner and node.type == MODULE:
            return self.runner(inputs[0])
        blobs = [params[key] for key in node.params]
        if node.name in self._hosts:
            return _OnHost.apply(self._hosts[node.name], self._device, *inputs, *blobs)
        return ops.apply(node.type, node.attrs, inputs, blobs, rows)
