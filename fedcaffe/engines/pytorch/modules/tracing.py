"""Traces a module with `torch.fx` into our layers, and checks that they give what it gives."""

from __future__ import annotations

import copy
import operator
import random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fedcaffe.engines.pytorch import ops
from fedcaffe.engines.pytorch.modules import equivalents
from fedcaffe.engines.pytorch.modules.equivalents import FLATTEN, SAME, Layer, Untraceable
from fedcaffe.engines.pytorch.modules.recipe import owners
from fedcaffe.engines.pytorch.modules.survey import Trial, copied_tensors, gradients_of
from fedcaffe.nets.architecture import IMAGES, Body, value_named
from fedcaffe.nets.graph import Node
from layers.draws import seeded

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LOG_SOFTMAX = (F.log_softmax, torch.log_softmax, "log_softmax", nn.LogSoftmax)


def traced(
    module: nn.Module, images: Tensor, training: bool, trial: Trial, moving: set[str]
) -> Body:
    """`trial` is the module's own pass over the images in this mode, where `moving` changed."""
    module.train(training)
    if any(getattr(part, hooks) for part in module.modules() for hooks in _HOOKS):
        raise Untraceable("it has hooks")
    try:
        graph = _fx_graph(copy.deepcopy(module))  # Code on buffers really runs in a trace.
        with seeded(0), torch.set_grad_enabled(training):
            params = copied_tensors(module)
            body, logits = _Translation(module, params, images).of(graph)
            gradients = gradients_of(logits, params) if training else {}
    except Untraceable:
        raise
    except Exception as error:  # Proxies reach the user's code, where anything can go wrong.
        raise Untraceable(f"torch.fx cannot trace it ({type(error).__name__})") from error
    found, expected = logits.log_softmax(-1), trial.logits.log_softmax(-1)
    if found.shape != expected.shape or not found.allclose(expected, 1e-4, 1e-6):
        raise Untraceable("its trace gives other logits, as after a change in place")
    for name in moving - {key for node in body.nodes for key in node.params}:
        raise Untraceable(f"it changes its buffer {name}")
    if not _are_alike(gradients, trial.gradients):
        raise Untraceable("it stops or changes gradients on the way")
    return body


def _are_alike(found: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Loosely, since rounding can tip a ReLU, and some gradients are rounding alone."""
    noise = 1e-4 * max((float(values.norm()) for values in expected.values()), default=0)
    gaps = ((found[name] - values).norm() - values.norm() / 20 for name, values in expected.items())
    return all(gap <= noise for gap in gaps)


def _fx_graph(module: nn.Module) -> fx.Graph:
    def draws() -> tuple[float, ...]:
        return random.random(), np.random.random(), float(torch.rand(()))  # noqa: NPY002

    with seeded(0):
        untouched = draws()
    with seeded(0):
        graph = fx.Tracer().trace(module)
        if draws() != untouched:
            raise Untraceable("it draws random numbers, which a trace would fix")
    return graph


class _Translation:
    """Each node is run as it is added, which gives the shapes."""

    def __init__(self, module: nn.Module, params: dict[str, Tensor], images: Tensor) -> None:
        self._module, self._owners, self._params = module, owners(module), params
        self._tensors = {IMAGES: images}
        self._makers: dict[str, Node] = {}
        self._values: dict[fx.Node, str] = {}
        self._sizes: dict[fx.Node, Any] = {}

    def of(self, graph: fx.Graph) -> tuple[Body, Tensor]:
        first, *steps, last = graph.nodes
        self._values[first] = IMAGES
        for step in steps:
            self._add(step)
        returned = last.args[0]
        logits = self._values[returned["logits"] if isinstance(returned, dict) else returned]
        shapes = {value: tuple(tensor.shape[1:]) for value, tensor in self._tensors.items()}
        return Body(tuple(self._makers.values()), shapes, logits), self._tensors[logits]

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
        operands = [self._tensors[name] for name in inputs], [self._params[key] for key in keys]
        (self._tensors[value],) = ops.apply(layer.type, {**layer.attrs, "planar": True}, *operands)

    def _layer(self, step: fx.Node, arguments: Any, options: dict[str, Any]) -> Layer:
        part = self._module.get_submodule(str(step.target)) if step.op == "call_module" else None
        is_last = [user.op for user in step.users] == ["output"]
        if is_last and (step.target if part is None else type(part)) in _LOG_SOFTMAX:
            return SAME  # It moves each row by a constant, which the loss takes away again.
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
