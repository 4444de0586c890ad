"""Records what a module computes, so that a run can tell when it is given another."""

from __future__ import annotations

import platform
import zlib
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, Iterator

import torch
from torch import nn

from fedcaffe.engines.pytorch.modules.outputs import Calls
from fedcaffe.engines.pytorch.modules.recipe import Copies
from fedcaffe.engines.pytorch.modules.survey import in_mode
from layers.draws import following
from layers.user_code.installed import is_users
from layers.user_code.reads import checksum

_NUMBERS = (bool, int, float)
_RECORDED_CLASSES = 8
_PERIOD = 1009


def identity_of(copies: Copies) -> dict[str, Any]:
    """Its steps, which compare under the same versions, and its outputs at fixed weights."""
    steps: list[Any] = []
    reading = copies.recipe.reading()
    for training in (True, False):
        module = in_mode(copies, training)
        _set_fixed_weights(module)
        steps += _declared(module)
        outputs = torch.zeros(1, 1)  # If it refuses these weights, its steps so far must do.
        with following(0), torch.no_grad(), Calls() as recorded, suppress(Exception):
            outputs = reading.logits(module, copies.recipe.sample())
        for call in recorded.calls:
            numbers = [each for each in call.arguments if isinstance(each, _NUMBERS)]
            steps.append((getattr(call.function, "__name__", ""), numbers))
    rounded = [
        float(f"{value:.5g}") for value in outputs[:, :_RECORDED_CLASSES].nan_to_num().ravel()
    ]
    versions = [platform.python_version().rpartition(".")[0], str(torch.__version__)]
    return {"versions": versions, "steps": checksum(repr(steps).encode()), "outputs": rounded}


def _set_fixed_weights(module: nn.Module) -> None:
    """Give it weights that depend on nothing but their names and shapes."""
    parameters = dict(module.named_parameters())
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point() or tensor.is_sparse:
            continue
        turns = torch.arange(_PERIOD, dtype=torch.float64) + zlib.crc32(name.encode()) % 997
        waves, count = (turns.square() % _PERIOD).sin(), tensor.numel()
        if name in parameters and tensor.ndim > 1:
            waves *= (2 * len(tensor) / max(count, 1)) ** 0.5
        else:
            waves = waves / 10 + ("bias" not in name and "mean" not in name)
        repeated = waves.to(tensor.dtype).repeat(count // _PERIOD + 1)
        tensor.copy_(repeated[:count].reshape(tensor.shape))


def _declared(module: nn.Module) -> Iterator[Any]:
    """What bears on later steps too: its shapes and settings, and the user's own methods."""
    for name, parameter in module.named_parameters():
        yield name, tuple(parameter.shape), parameter.requires_grad
    for name, part in module.named_modules():
        settings = {key: each for key, each in vars(part).items() if isinstance(each, _NUMBERS)}
        yield name, sorted(item for item in settings.items() if not item[0].startswith("_"))
        for kind in (kind for kind in type(part).__mro__ if is_users(kind.__module__)):
            methods = (each for key, each in sorted(vars(kind).items()) if key != "__init__")
            yield [_steps_of(each.__code__) for each in methods if isinstance(each, FunctionType)]


def _steps_of(code: CodeType) -> list[Any]:
    inner = [_steps_of(each) for each in code.co_consts if isinstance(each, CodeType)]
    numbers = [each for each in code.co_consts if isinstance(each, _NUMBERS)]
    return [code.co_code, code.co_names, numbers, inner]
