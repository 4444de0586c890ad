"""Makes a user's module, the same in every process, and calls it without changing it."""

from __future__ import annotations

import pickle
from typing import Any, Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.spec import require
from layers.draws import seeded

SAMPLE_ROWS = 4


class Recipe(NamedTuple):
    name: str
    maker: bytes
    """A pickled `partial` of a callable and its arguments, or of a module."""
    seed: int
    image_shape: Shape

    def made(self) -> nn.Module:
        with seeded(self.seed):
            maker = pickle.loads(self.maker)
            # Unpickled, a module that was given ready-made is a copy of our own.
            is_ready = isinstance(maker.func, nn.Module)
            require(not (is_ready and maker.keywords), "it is made already, and takes no arguments")
            module = maker.func if is_ready else maker()
            kind = type(module).__name__
            require(isinstance(module, nn.Module), f"it gave a {kind}, not an nn.Module")
            module.cpu()
            if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
                module.eval()
                module(self.sample())
        return module

    def sample(self) -> Tensor:
        pixels = np.random.RandomState(0).random_sample((SAMPLE_ROWS, *self.image_shape))
        return torch.from_numpy(pixels.astype(np.float32))


def call(module: nn.Module, tensors: Mapping[str, Tensor], images: Tensor) -> Tensor:
    """The logits, with `tensors` in place of the module's own. Buffers among them may move."""
    own = dict(module.named_buffers())
    used = {name: buffer.clone() for name, buffer in own.items() if name not in tensors}
    for name, values in tensors.items():
        is_counter = name in own and not own[name].is_floating_point()
        used[name] = values.round().to(own[name].dtype) if is_counter else values
    # A copy, since a module may normalise its input in place, or take views that need this order.
    images = images.clone(memory_format=torch.contiguous_format)
    untied = {alias: used[name] for alias, name in owners(module).items() if name in used}
    output = torch.func.functional_call(module, untied, (images,), tie_weights=False)
    for name in own.keys() & tensors.keys():
        if untied[name] is not tensors[name]:
            tensors[name].copy_(untied[name].detach())
    return _logits_in(output)


def owners(module: nn.Module) -> dict[str, str]:
    """Each name of a parameter or buffer, with the first name of that same tensor."""
    parameters = module.named_parameters(remove_duplicate=False)
    first: dict[int, str] = {}
    named = [*parameters, *module.named_buffers(remove_duplicate=False)]
    return {name: first.setdefault(id(tensor), name) for name, tensor in named}


def _logits_in(output: Any) -> Tensor:
    found = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    problem = f"it returns a {type(output).__name__}; return the logits, or what has `.logits`"
    require(isinstance(found, Tensor), problem)
    assert isinstance(found, Tensor)
    return found
