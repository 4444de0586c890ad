"""Memory for kernels, used again once its tensor is gone.

The C library hands large blocks back to the system, and faulting them in again on every step took a
quarter of ResNet training.
"""

from __future__ import annotations

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.kernels.processor import LINE

_spare: defaultdict[int, list[np.ndarray]] = defaultdict(list)


def empty(*shape: int) -> Tensor:
    return torch.from_numpy(_lent(math.prod(shape)).reshape(shape))


def zeros(*shape: int) -> Tensor:
    """Through NumPy, since a user's program may have changed PyTorch's default type or device."""
    return torch.from_numpy(np.zeros(shape, np.float32))


def empty_images(count: int, channels: int, height: int, width: int) -> Tensor:
    """Channels-last. It is no view to PyTorch, so that a later layer may overwrite it."""
    values = _lent(count * height * width * channels).reshape(count, height, width, channels)
    return torch.from_numpy(values.transpose(0, 3, 1, 2))


def checked_images(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Laid out as kernels read them. They follow bare addresses, so nothing else may reach them."""
    if images.shape != shape or images.dtype != torch.float32:
        raise RuntimeError(f"expected float32 {tuple(shape)}, not {images.dtype} {images.shape}")
    if images.is_contiguous(memory_format=torch.channels_last):
        return images
    return empty_images(*shape).copy_(images)


def release() -> None:
    """Give back what is not in use now, and the rest when it no longer is."""
    _spare.clear()


def _lent(size: int) -> np.ndarray:
    capacity = 1 << (size - 1).bit_length()
    spare = _spare[capacity]
    try:
        block = spare.pop()
    except IndexError:
        block = np.zeros(capacity + LINE, np.float32)
        block = block[-block.ctypes.data // 4 % LINE :]
    # Through a memoryview, so that NumPy's views of it keep this array alive, and not the block.
    lent = np.frombuffer(block.data, np.float32, size)
    weakref.finalize(lent, spare.append, block)
    return lent
