"""Finds a module's last layer: the last weight matrix on the way to its logits."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedcaffe.engines.pytorch.modules.outputs import Call, Calls
from fedcaffe.engines.pytorch.modules.recipe import SAMPLE_ROWS, Copies
from fedcaffe.engines.pytorch.modules.survey import Trial, in_mode, is_leaf
from fedcaffe.nets.fillers import Shape
from layers.draws import following

PRODUCTS = (F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


class Classifier(NamedTuple):
    keys: tuple[str, ...] = ()
    """The matrix, then any bias, then such as the gains of weight normalisation."""
    layer: str | None = None
    """The submodule that takes the features. None if `forward` multiplies them itself."""
    features: Shape | None = None


def classifier_of(copies: Copies, trial: Trial) -> Classifier:
    """Find the layer that makes the logits. `trial` is the pass in testing."""
    module = in_mode(copies, False)
    parameters = {n: each for n, each in module.named_parameters() if each.is_floating_point()}
    for parameter in parameters.values():
        parameter.requires_grad_()
    with following(0), Calls() as recorded:
        logits = trial.reading.logits(module, copies.recipe.sample())
    if logits.requires_grad:
        logits.sum().backward()
    matrices = {id(p): name for name, p in parameters.items() if p.ndim > 1 and p.grad is not None}
    for call in reversed(recorded.calls):
        used = [each for each in call.arguments if id(each) in matrices]
        if used and isinstance(call.result, Tensor):
            path = _layer_of(matrices[id(max(used, key=Tensor.numel))])
            keys = _keys_in(path, parameters, matrices[id(max(used, key=Tensor.numel))])
            return Classifier(keys, *_features(path, trial, recorded.calls))
    return Classifier()


def _layer_of(name: str) -> str:
    """The path of the submodule that holds a parameter, whatever parametrizes it."""
    return re.sub(r"\.?(parametrizations\.\w+\.)?\w+$", "", name)


def _keys_in(path: str, parameters: Mapping[str, Tensor], used: str) -> tuple[str, ...]:
    own = [name for name in parameters if _layer_of(name) == path]
    # Of a gain and its direction, either may be used last.
    is_gain = min(parameters[used].shape) == 1 or parameters[used].shape[1] == 1
    matrix = max(own, key=lambda name: parameters[name].numel()) if is_gain else used
    others = (name for name in own if name != matrix)
    return (matrix, *sorted(others, key=lambda name: parameters[name].ndim != 1))


def _features(path: str, trial: Trial, calls: list[Call]) -> tuple[str | None, Shape | None]:
    for step in reversed(trial.steps):
        if step.name == path and is_leaf(step.module) and step.taken:
            return path, step.taken
    for call in reversed(calls):
        if call.function in PRODUCTS and call.first.shape[:1] == (SAMPLE_ROWS,):
            return None, tuple(call.first.shape[1:])
    return None, None
