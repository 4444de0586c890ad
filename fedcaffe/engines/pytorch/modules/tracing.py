"""Traces a module with `torch.fx`, and translates the trace into our layers."""

from __future__ import annotations

import operator
import random
from typing import Any, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fedcaffe.engines.pytorch.graph import ops
from fedcaffe.engines.pytorch.modules import equivalents
from fedcaffe.engines.pytorch.modules.equivalents import FLATTEN, SAME, Layer, Untraceable
from fedcaffe.engines.pytorch.modules.outputs import Call, Calls, Reading
from fedcaffe.engines.pytorch.modules.recipe import has_gradient_hooks, owners, tensors_of
from fedcaffe.nets.architecture import IMAGES, Body, value_named
from fedcaffe.nets.graph import Node
from layers.draws import seeded
from layers.user_code.hidden_state import changed, snapshot

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SHIFTS = (F.log_softmax, torch.log_softmax, "log_softmax", nn.LogSoftmax)
_SOFTMAX = (F.softmax, torch.softmax, "softmax", nn.Softmax)


def traced(module: nn.Module, images: Tensor, reading: Reading) -> Body:
    """The module's layers in the mode that it is in. Tracing leaves the module unfit for use."""
    hooks = (vars(part).get(name) for part in module.modules() for name in (*_HOOKS, "forward"))
    if any(hooks) or has_gradient_hooks(module):
        raise Untraceable("it has hooks")
    try:
        graph = _fx_graph(module)
        with seeded(0), torch.no_grad():
            return _Translation(module, images, reading).of(graph)
    except Untraceable:
        raise
    except Exception as error:  # Proxies reach the user's code, where anything can go wrong.
        raise Untraceable(f"torch.fx cannot trace it ({type(error).__name__})") from error


def run(body: Body, params: Mapping[str, Tensor], images: Tensor) -> Tensor:
    """The logits of the traced layers."""
    values = {IMAGES: images}
    for node in body.nodes:
        values[node.outputs[0]] = _output(node, values, params)
    return values[body.logits]


def _output(node: Node, values: Mapping[str, Tensor], params: Mapping[str, Tensor]) -> Tensor:
    inputs, blobs = [values[name] for name in node.inputs], [params[key] for key in node.params]
    return ops.apply(node.type, {**node.attrs, "planar": True}, inputs, blobs)[0]


class _Tracer(fx.Tracer):
    """Refuses a step under a mode of its own, which a trace does not record."""

    def __init__(self) -> None:
        super().__init__()
        self._modes = _modes()

    def create_node(self, *arguments: Any, **options: Any) -> fx.Node:
        if _modes() != self._modes:
            raise Untraceable("part of it runs under no_grad or autocast")
        return super().create_node(*arguments, **options)

    def create_arg(self, value: Any) -> Any:
        """Sizes are often NumPy's numbers, which `torch.fx` does not take."""
        return super().create_arg(value.item() if isinstance(value, np.generic) else value)


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))


def _fx_graph(module: nn.Module) -> fx.Graph:
    """Trace it, and refuse whatever really happened on the way, as a trace leaves that out."""

    def draws() -> tuple[float, ...]:
        return random.random(), np.random.random(), float(torch.rand(()))  # noqa: NPY002

    with seeded(0):
        untouched = draws()
    before = snapshot({"its attribute ": module})
    with seeded(0), torch.set_grad_enabled(module.training):
        with Calls() as recorded:
            graph = _Tracer().trace(module)
        if draws() != untouched:
            raise Untraceable("it draws random numbers, which a trace would fix")
    for call in filter(_has_really_run, recorded.calls):
        raise Untraceable(f"it calls {call.function.__name__} on tensors of its own")
    for path in changed(before, snapshot({"its attribute ": module})):
        raise Untraceable(f"it changes {path.replace(' .', ' ')}")
    return graph


def _has_really_run(call: Call) -> bool:
    is_asked = isinstance(call.result, (fx.Proxy, torch.device, torch.dtype, torch.Size))
    return not is_asked and any(isinstance(each, Tensor) for each in (*call.arguments, call.result))


class _Translation:
    """Each node is run as it is added, which gives the shapes."""

    def __init__(self, module: nn.Module, images: Tensor, reading: Reading) -> None:
        self._module, self._owners, self._params = module, owners(module), tensors_of(module)
        self._reading = reading
        self._tensors = {IMAGES: images}
        self._makers: dict[str, Node] = {}
        self._values: dict[fx.Node, str] = {}
        self._sizes: dict[fx.Node, Any] = {}

    def of(self, graph: fx.Graph) -> Body:
        first, *steps, last = graph.nodes
        self._values[first] = IMAGES
        self._returned = self._reading.picked(last.args[0])
        for step in steps:
            self._add(step)
        shapes = {value: tuple(tensor.shape[1:]) for value, tensor in self._tensors.items()}
        return Body(tuple(self._makers.values()), shapes, self._values[self._returned])

    def _concrete(self, step: fx.Node) -> Any:
        return self._sizes[step] if step in self._sizes else self._tensors[self._values[step]]

    def _add(self, step: fx.Node) -> None:
        if step.op == "placeholder" and not step.users:
            return
        if not step.op.startswith("call_"):
            raise Untraceable(f"it reads {step.target} itself")
        arguments, options = fx.map_arg((step.args, step.kwargs), self._concrete)
        if (size := _size_asked(step.target, arguments)) is not None:
            self._sizes[step] = size
            return
        read: list[fx.Node] = []
        fx.map_arg((step.args, step.kwargs), read.append)
        inputs = tuple(self._values[each] for each in read if each not in self._sizes)
        layer = self._layer(step, arguments, dict(options))
        if layer is SAME or (layer is FLATTEN and self._tensors[inputs[0]].ndim == 2):
            self._values[step] = inputs[0]
            return
        maker = self._makers.get(inputs[0])
        if layer.type == "InnerProduct" and maker and maker.type == "Flatten":
            inputs = maker.inputs  # It flattens for itself, and can then follow a trigger's region.
        keys = tuple(self._owners[f"{step.target}.{field}"] for field in layer.fields)
        value = self._values[step] = value_named(step.name)
        self._makers[value] = Node(
            f"model.{step.name}", layer.type, inputs, (value,), layer.attrs, keys
        )
        self._tensors[value] = _output(self._makers[value], self._tensors, self._params)

    def _layer(self, step: fx.Node, arguments: Any, options: dict[str, Any]) -> Layer:
        part = self._module.get_submodule(str(step.target)) if step.op == "call_module" else None
        # A log-softmax moves each row by a constant, which the loss takes away again.
        idle = _SOFTMAX if self._reading.gives_probabilities else _SHIFTS
        is_last = step is self._returned and len(step.users) == 1
        if is_last and (step.target if part is None else type(part)) in idle:
            return SAME
        if part is None:
            return equivalents.of_function(step.target, arguments, options)
        return equivalents.of_module(part, tuple(arguments[0].shape[1:]))


def _size_asked(function: Any, arguments: Any) -> Any:
    """The answer to `x.size(...)`, `x.shape` or an index into those, and else None."""
    if function == "size":
        return arguments[0].size(*arguments[1:])
    if function is getattr and arguments[1] == "shape":
        return arguments[0].shape
    if function is operator.getitem and isinstance(arguments[0], torch.Size):
        return arguments[0][arguments[1]]
    return None
