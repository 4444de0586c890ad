"""Runs a user's module as it is, as one node of a graph."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Collection, Iterator, Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor, float32, nn

from fedcaffe.engines.pytorch.device import devices
from fedcaffe.engines.pytorch.modules.classifier import PRODUCTS
from fedcaffe.engines.pytorch.modules.federating import is_idle_counter
from fedcaffe.engines.pytorch.modules.outputs import Calls, Reading
from fedcaffe.engines.pytorch.modules.recipe import WorkingCopy, load_state
from fedcaffe.engines.pytorch.modules.survey import freeze
from fedcaffe.errors import RunError
from fedcaffe.nets.architecture import Stored
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import Node
from layers.loading.plugins import raised


class Tap(NamedTuple):
    """What a submodule last takes or gives in this shape."""

    module: str | None
    """None stands for the last matrix product, wherever it is."""
    is_input: bool
    shape: Shape


class Conduct(NamedTuple):
    """How the module runs in one phase."""

    working: WorkingCopy
    training: bool
    reading: Reading
    taps: tuple[Tap, ...]
    doubles_one_row: bool
    stored: Mapping[str, Stored]


class Runner:
    """Runs the worker's copy of the module, which any runner's `begin` replaces."""

    def __init__(self, node: Node, device: torch.device, wanted: Collection[str]) -> None:
        """Only the `wanted` taps are listened for, as a hook can change how a layer runs."""
        self.conduct: Conduct = node.attrs["conduct"]
        self._where, self._device = node.where, device
        self._taps = {
            tap for value, tap in zip(node.outputs[1:], self.conduct.taps) if value in wanted
        }
        self._recoded = {name for name, each in self.conduct.stored.items() if not _is_plain(each)}
        self.classes = self.conduct.working.copies.classes

    @property
    def module(self) -> nn.Module:
        return self.conduct.working.module

    def begin(self, params: Mapping[str, Tensor]) -> None:
        """Load these weights into a fresh copy, so that nothing is left of its last use."""
        state = {}
        for name, stored in self.conduct.stored.items():
            if stored.key is not None and name in self._recoded:
                state[name] = torch.tensor(
                    stored.decoded(params[stored.key].detach().cpu().numpy())
                )
            elif stored.key is not None:
                state[name] = params[stored.key].detach()
        with self.blamed():
            self.conduct.working.renew(self._device)
            load_state(self.module, state)
            self.module.train(self.conduct.training)
        if not self.conduct.training:
            freeze(self.module)

    def read_into(self, params: Mapping[str, Tensor], frozen: Collection[str]) -> None:
        """Copy the module's state dict back, and see that its `frozen` tensors are unchanged."""
        state = self.module.state_dict()
        for name, stored in self.conduct.stored.items():
            if name not in state or state[name].shape != stored.first.shape:
                raise RunError(f"{self._where} changed the shape of '{name}' in training")
            if stored.key == name:
                values = state[name]
                if name in self._recoded:
                    values = values.new_tensor(stored.encoded(values.cpu().numpy()), dtype=float32)
                if name not in frozen:
                    params[name].copy_(values)
                elif not torch.equal(params[name], values):
                    raise self.moved_frozen(name)
            elif stored.key is None and not is_idle_counter(self.module, name):
                is_same = np.array_equal(state[name].cpu().numpy(), stored.first)
                if not is_same:
                    raise RunError(f"{self._where} changed '{name}', which cannot be federated")

    def moved_frozen(self, name: str) -> RunError:
        return RunError(
            f"{self._where} changed or thawed '{name}', which it had frozen and so is "
            "not federated. Make it a buffer, or let it require a gradient from the start"
        )

    def __call__(self, images: Tensor) -> list[Any]:
        """The logits, then each tap, or None for one that is not wanted."""
        rows = len(images)
        if rows == 1 and self.conduct.doubles_one_row:
            # Twice the same image has the same mean, variance and gradient.
            images = torch.cat([images, images])
        found: dict[Tap, Tensor] = {}
        with self.blamed(), ExitStack() as listening:
            for tap in self._taps:
                listening.enter_context(self._listen(tap, found))
            logits = self.conduct.reading.logits(self.module, images)
        if missing := self._taps - found.keys():
            raise RunError(f"{self._where} did not run '{missing.pop().module}' on this batch")
        outputs = [logits, *map(found.get, self.conduct.taps)]
        if len(images) == rows:
            return outputs
        return [None if values is None else values[:rows] for values in outputs]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name the module, and the line, in whatever it raises."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RuntimeError) and devices.is_out_of_memory(error):
                raise
            raise RunError(f"{self._where} {raised(error)}") from error

    @contextmanager
    def _listen(self, tap: Tap, found: dict[Tap, Tensor]) -> Iterator[None]:
        def keep(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            values = inputs[0] if tap.is_input else output
            if values.shape[1:] == tap.shape:
                found[tap] = values

        if tap.module is not None:
            with self.module.get_submodule(tap.module).register_forward_hook(keep):
                yield
            return
        with Calls(PRODUCTS) as products:
            yield
        for call in products.calls:
            keep(None, call.arguments, call.result)


def _is_plain(stored: Stored) -> bool:
    return stored.first.dtype.kind == "f" and bool(np.isfinite(stored.first).all())
