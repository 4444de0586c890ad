"""Memory for kernels, used again once its tensor is gone.

The C library hands large blocks back to the system, and faulting them in again on every step took a
quarter of ResNet training.
"""

from __future__ import annotations

import math
import weakref
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.kernels.processor import LINE


class Pool:
    """Blocks of memory. A kernel may read up to a line past the end of what is lent."""

    def __init__(self) -> None:
        self._spare: dict[int, list[np.ndarray]] = {}
        self._addresses: list[range] = []

    def lend(self, size: int) -> np.ndarray:
        capacity = self._capacity(size)
        spare = self._spare.setdefault(capacity, [])
        try:
            block = spare.pop()
        except IndexError:
            block = np.zeros(capacity + 2 * LINE, np.float32)
            block = block[-block.ctypes.data // 4 % LINE :]
            self._addresses.append(range(block.ctypes.data, block.ctypes.data + block.nbytes))
        # Through a memoryview, so that NumPy's views of it keep this array alive, not the block.
        lent = np.frombuffer(block.data, np.float32, size)
        weakref.finalize(lent, spare.append, block)
        return lent

    def _capacity(self, size: int) -> int:
        return 1 << (size - 1).bit_length()

    def holds(self, tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        return any(address in block for block in self._addresses)

    def release(self) -> None:
        """Give back what is not in use now, and the rest when it no longer is."""
        self._spare, self._addresses = {}, []


class Arena(Pool):
    """A pool for recordings. Those of short batches fit into the blocks of the full batch's."""

    def _capacity(self, size: int) -> int:
        fitting = [
            capacity for capacity, spare in self._spare.items() if spare and capacity >= size
        ]
        return min(fitting, default=size)


_SHARED = Pool()
_pool: ContextVar[Pool] = ContextVar("pool", default=_SHARED)


@contextmanager
def taken_from(pool: Pool) -> Iterator[None]:
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)


def empty(*shape: int) -> Tensor:
    return torch.from_numpy(_lent(math.prod(shape)).reshape(shape))


def zeros(*shape: int) -> Tensor:
    """Through NumPy, since a user's program may have changed PyTorch's default type or device."""
    return torch.from_numpy(np.zeros(shape, np.float32))


def empty_images(count: int, channels: int, height: int, width: int) -> Tensor:
    """Channels-last. It is no view to PyTorch, so that a later layer may overwrite it."""
    values = _lent(count * height * width * channels).reshape(count, height, width, channels)
    return torch.from_numpy(values.transpose(0, 3, 1, 2))


def empty_values(*shape: int) -> Tensor:
    """Laid out as a layer's inputs and outputs are."""
    return empty_images(*shape) if len(shape) == 4 else empty(*shape)


def checked_values(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Laid out as kernels read them. They follow bare addresses, so nothing else may reach them."""
    if values.shape != tuple(shape) or values.dtype != torch.float32:
        raise RuntimeError(f"expected float32 {tuple(shape)}, not {values.dtype} {values.shape}")
    order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    if values.is_contiguous(memory_format=order):
        return values
    return empty_values(*shape).copy_(values)


def release() -> None:
    _SHARED.release()


def _lent(size: int) -> np.ndarray:
    return _pool.get().lend(size)
