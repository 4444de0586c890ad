"""A layer as kernels, which runs under autograd or goes into a recording."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Optional, Sequence

import torch
from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers

Tensors = Sequence[Tensor]
Slots = Sequence[Optional[Tensor]]


class Operation(ABC):
    """One pass of one layer. It computes through kernels alone, or a recording would miss it."""

    can_add = False
    """Whether `backward` can add to the gradient that its first input has already."""

    @abstractmethod
    def forward(self, inputs: Tensors, blobs: Slots) -> Tensor:
        """The outputs. It keeps what `backward` will need."""

    @abstractmethod
    def backward(self, gradient: Tensor, of_inputs: Slots, of_blobs: Slots, adds: bool) -> None:
        """Write the gradient of each input and blob that has a place for it."""


def applied(operation: Operation, inputs: Tensors, blobs: Slots = ()) -> Tensor:
    """Run an operation now, as a part of autograd's graph."""
    is_tracked = any(each is not None and each.requires_grad for each in (*inputs, *blobs))
    if not (is_tracked and torch.is_grad_enabled()):
        return operation.forward(inputs, blobs)
    outputs: Tensor = _Differentiable.apply(operation, len(inputs), *inputs, *blobs)
    return outputs


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, count: int, *operands: Any) -> Tensor:
        ctx.operation, ctx.count = operation, count
        ctx.shapes = [None if each is None else each.shape for each in operands]
        return operation.forward(operands[:count], operands[count:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        places: list[Tensor | None] = []
        for number, (shape, wanted) in enumerate(zip(ctx.shapes, ctx.needs_input_grad[2:])):
            empty = buffers.empty_values if number < ctx.count else buffers.empty
            places.append(empty(*shape) if wanted else None)
        gradient = buffers.checked_values(gradient, gradient.shape)
        ctx.operation.backward(gradient, places[: ctx.count], places[ctx.count :], adds=False)
        del ctx.operation  # What it kept would otherwise live as long as the loss does.
        return None, None, *places
