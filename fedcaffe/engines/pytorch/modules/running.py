"""Runs a user's module as it is, as one node of a graph."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from fedcaffe.engines.pytorch import devices
from fedcaffe.engines.pytorch.modules.recipe import call
from fedcaffe.errors import RunError
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import Node
from layers.plugins import raised


class Tap(NamedTuple):
    """What a submodule last takes or gives in this shape."""

    module: str
    is_input: bool
    shape: Shape


class Runner:
    def __init__(self, node: Node, device: torch.device) -> None:
        self._node, self._module = node, node.attrs["recipe"].made().to(device)
        self._module.train(node.attrs["training"])

    def __call__(self, images: Tensor, params: Mapping[str, Tensor]) -> list[Tensor]:
        """The logits, then each tap."""
        attrs, rows = self._node.attrs, len(images)
        if rows == 1 and attrs["doubles_one_row"]:
            # Twice the same image has the same mean, variance and gradient.
            images = torch.cat([images, images])
        found: dict[Tap, Tensor] = {}
        with ExitStack() as hooks:
            for tap in attrs["taps"]:
                hooks.enter_context(self._listen(tap, found))
            try:
                logits = call(self._module, {key: params[key] for key in self._node.params}, images)
            except Exception as error:
                if isinstance(error, RuntimeError) and devices.is_out_of_memory(error):
                    raise
                raise RunError(f"{self._node.where} {raised(error)}") from error
        outputs = [logits, *(found[tap] for tap in attrs["taps"])]
        return outputs if len(images) == rows else [values[:rows] for values in outputs]

    def _listen(self, tap: Tap, found: dict[Tap, Tensor]) -> Any:
        def keep(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            values = inputs[0] if tap.is_input else output
            if values.shape[1:] == tap.shape:
                found[tap] = values

        return self._module.get_submodule(tap.module).register_forward_hook(keep)
