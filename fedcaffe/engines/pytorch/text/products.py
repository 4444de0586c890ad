"""Hands large matrix products to oneDNN, which is twice as fast as MKL on AMD's processors."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedcaffe.nets.workload import Workload

_LEAST_WEIGHTS = 2**16
_ROW_BLOCK = 16
"""oneDNN compiles code for each shape. Rows are padded to a multiple of this, so there are few."""


def fast_products(workload: Workload, device: torch.device) -> AbstractContextManager[Any]:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    fits = device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()
    return _Products() if fits and workload.kernels else nullcontext()


class _Products(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, given: Any = (), named: Any = None
    ) -> Any:
        if function is F.linear and not named and _suits(*given):
            return _Linear.apply(*given)
        if function is torch.addmm and not named and len(given) == 3:  # As GPT-2 has it.
            bias, inputs, matrix = given
            if _suits(inputs, matrix.T, bias):
                return _Linear.apply(inputs, matrix.T, bias)
        return function(*given, **(named or {}))


def _suits(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> bool:
    tensors = (inputs, matrix) if bias is None else (inputs, matrix, bias)
    return (
        matrix.numel() >= _LEAST_WEIGHTS
        and inputs.numel() > 0
        and inputs.shape[-1:] == matrix.shape[1:]
        and (bias is None or bias.shape == matrix.shape[:1])
        and all(each.dtype == torch.float32 and each.layout == torch.strided for each in tensors)
        and not torch.is_autocast_enabled("cpu")
    )


def _product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows @ matrix.T + bias"""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")
    return result


def _in_blocks(values: Tensor) -> Tensor:
    rows = values.flatten(end_dim=-2) if values.ndim > 1 else values[None]
    missing = -len(rows) % _ROW_BLOCK
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def _shaped(rows: Tensor, leading: torch.Size) -> Tensor:
    # Autograd would forbid a change in place to a view that a Function returns.
    return rows[: leading.numel()].reshape(*leading, -1).detach()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(kept: Any, inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = _in_blocks(inputs)
        kept.save_for_backward(rows if kept.needs_input_grad[1] else None, matrix)
        return _shaped(_product(rows, matrix, bias), inputs.shape[:-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(kept: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix), after = kept.saved_tensors, _in_blocks(gradient)
        of_inputs, of_matrix, *of_bias = kept.needs_input_grad
        return (
            _shaped(_product(after, matrix.T), gradient.shape[:-1]) if of_inputs else None,
            _product(rows.T, after.T).T if of_matrix else None,
            *(after.sum(dim=0) if is_needed else None for is_needed in of_bias),
        )
