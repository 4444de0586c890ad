"""Calls a user's module, and finds the logits in what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from layers.loading.settings import InputError

SOFTMAX = (F.softmax, torch.softmax, Tensor.softmax)


@dataclass(frozen=True)
class Reading:
    """How a module's logits are had."""

    output: int | str | None
    """The setting `model_output`."""
    gives_probabilities: bool = False

    def logits(self, module: nn.Module, images: Tensor) -> Tensor:
        # A copy, as a module may normalise its input in place, or take views that need this order.
        images = images.clone(memory_format=torch.contiguous_format)
        return self.called(partial(module, images))

    def called(self, module: Callable[[], Any]) -> Tensor:
        """The logits of a module that has been given its inputs."""
        if not self.gives_probabilities:
            return self.picked(module())
        with Calls(SOFTMAX) as softmaxes:
            probabilities = self.picked(module())
        for call in softmaxes.calls:
            if call.result is probabilities:
                return call.first
        return probabilities.clamp(min=torch.finfo(torch.float32).tiny).log()

    def picked(self, returned: Any) -> Any:
        """The one thing that counts, of those returned."""
        key = "logits" if self.output is None else self.output
        if isinstance(returned, Mapping) and key in returned:
            return returned[key]
        if isinstance(key, str) and hasattr(returned, key):
            return getattr(returned, key)
        is_sequence = isinstance(returned, (tuple, list))
        if is_sequence and isinstance(key, int) and -len(returned) <= key < len(returned):
            return returned[key]
        if self.output is None and not (is_sequence or isinstance(returned, Mapping)):
            return returned
        if isinstance(returned, Tensor):  # Many modules return their extras in one mode only.
            return returned
        raise InputError(
            f"it returns {described(returned)}; say which are the logits, as in "
            f"--set model_output={_last_key(returned)}"
        )


def described(returned: Any) -> str:
    """What a module has returned, for a message."""
    if isinstance(returned, Tensor):
        return f"{returned.dtype} of shape {tuple(returned.shape)}"
    parts = "; ".join(f"{key}: {described(item)}" for key, item in _items(returned))
    return f"a {type(returned).__name__}" + (f" ({parts})" if parts else "")


def _items(returned: Any) -> list[tuple[Any, Any]]:
    if isinstance(returned, Mapping):
        return list(returned.items())
    return list(enumerate(returned)) if isinstance(returned, (tuple, list)) else []


def _last_key(returned: Any) -> Any:
    keys = [key for key, item in _items(returned) if isinstance(item, Tensor)]
    return keys[-1] if keys else 0


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """Those given by name come last."""
    result: Any

    @property
    def first(self) -> Any:
        return self.arguments[0] if self.arguments else None


class Calls(TorchFunctionMode):
    """Records the calls of PyTorch's functions in a block: all of them, or of these alone."""

    def __init__(self, functions: Sequence[Callable[..., Any]] | None = None) -> None:
        super().__init__()
        self._functions = functions
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._functions is None or func in self._functions:
            self.calls.append(Call(func, (*args, *(kwargs or {}).values()), result))
        return result
