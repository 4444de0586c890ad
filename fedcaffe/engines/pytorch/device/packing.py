"""Where each blob lies in a weight vector while it is on the device.

cuDNN and cuBLAS want aligned addresses, and their reduced-precision kernels want channels last.
Packing moves the values once a task, in place of once a step.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fedcaffe.nets.workload import Workload

ALIGNMENT = 64
"""In values: the 256 bytes of a fresh allocation."""

_CHANNELS_LAST, _BACK = (0, 2, 3, 1), (0, 3, 1, 2)


class Packing:
    """The weight vector as it is, with the frozen tensors beside it."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        layout, values = workload.layout, workload.frozen.values
        self.frozen = {key: torch.as_tensor(values[key], device=device) for key in values}
        self.layout, self.parameters, self.size = layout, layout.parameters, layout.size
        self.learned = [key for key, entry in layout.entries.items() if entry.lr_mult]

    def pack(self, values: Tensor) -> Tensor:
        """Lay out a whole vector, or its parameters. It may return its argument."""
        return values

    def unpack(self, packed: Tensor) -> Tensor:
        return packed

    def view(self, key: str, packed: Tensor) -> Tensor:
        return self.layout.entries[key].of(packed)

    def span(self, key: str) -> slice:
        return self.layout.entries[key].span

    def views(self, packed: Tensor) -> dict[str, Tensor]:
        """Every tensor of the net. The frozen ones are shared, and must not be written to."""
        return {**self.frozen, **{key: self.view(key, packed) for key in self.layout.entries}}


class Aligned(Packing):
    """Each blob starts on a boundary, with zeros between."""

    def __init__(
        self, workload: Workload, device: torch.device, channels_last: bool = False
    ) -> None:
        super().__init__(workload, device)
        layout, self.size = workload.layout, 0
        self._channels_last = channels_last
        self._spans = {}
        for key, entry in layout.entries.items():
            count = entry.span.stop - entry.span.start
            self._spans[key] = slice(self.size, self.size + count)
            self.size += -(-count // ALIGNMENT) * ALIGNMENT
            if entry.role == "parameter":
                self.parameters = self.size
        numbers = torch.arange(self.size)
        places = [self.view(key, numbers) for key in layout.entries]
        self._places = torch.as_tensor(np.concatenate([p.flatten() for p in places])).to(device)

    def pack(self, values: Tensor) -> Tensor:
        count = len(values)
        size = self.size if count == self.layout.size else self.parameters
        return values.new_zeros(size).index_copy_(0, self._places[:count], values)

    def unpack(self, packed: Tensor) -> Tensor:
        count = self.layout.size if len(packed) == self.size else self.layout.parameters
        return packed.index_select(0, self._places[:count])

    def span(self, key: str) -> slice:
        return self._spans[key]

    def view(self, key: str, packed: Tensor) -> Tensor:
        shape, values = self.layout.entries[key].shape, packed[self._spans[key]]
        if self._channels_last and len(shape) == 4:
            return values.view([shape[axis] for axis in _CHANNELS_LAST]).permute(_BACK)
        return values.view(shape)


def packing_for(workload: Workload, device: torch.device) -> Packing:
    return Packing(workload, device) if device.type == "cpu" else Aligned(workload, device)
