"""Our data and poison layers as operations on the device."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from layers.data.batches import DataSettings, Source
from layers.poisoning.poison import Poisoner


class DeviceData:
    """A split that stays on the device as it is stored. On the CPU it shares the mapped file."""

    def __init__(self, settings: DataSettings, training: bool, device: torch.device) -> None:
        self.source = Source(settings, training)
        self._images = torch.from_numpy(self.source.images).to(device)
        self._labels = torch.from_numpy(self.source.labels).to(device, torch.float32)
        self._mean = (
            None if self.source.mean is None else torch.tensor(self.source.mean, device=device)
        )

    def batch(
        self, indices: Tensor, moves: Tensor | None = None, extra: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor]:
        """The images and labels that `Source.examples` gives."""
        count, settings = len(self._labels), self.source.settings
        own = indices.clamp(max=count - 1) if extra else indices
        images, labels = self._images.index_select(0, own), self._labels[own]
        if settings.crop_size and moves is not None:
            images = _windows(images, moves // 2, self.source.shape[1:])
        elif settings.crop_size:
            images = images[self.source.centre]
        images = images / 255 if images.dtype == torch.uint8 else images
        if extra:
            is_extra, rows = indices >= count, (indices - count).clamp(min=0)
            images = torch.where(
                is_extra.view(-1, *[1] * (images.ndim - 1)), extra[0][rows], images
            )
            labels = torch.where(is_extra, extra[1][rows], labels)
        if moves is not None and settings.crop_padding:
            padded = F.pad(images, [settings.crop_padding] * 4)
            images = _windows(padded, moves // 2, self.source.shape[1:])
        if moves is not None and settings.flip:
            images = torch.where(moves.reshape(-1, 1, 1, 1) % 2 == 1, images.flip(-1), images)
        if moves is not None and self._mean is not None:
            is_own = (indices < count).reshape(-1, 1, 1, 1)
            images = images + self._mean_offsets(self._mean, moves) * is_own
        return images, labels

    def _mean_offsets(self, mean: Tensor, moves: Tensor) -> Tensor:
        moved = _windows(mean.expand(len(moves), *mean.shape), moves // 2, self.source.shape[1:])
        moved = torch.where(moves.reshape(-1, 1, 1, 1) % 2 == 1, moved.flip(-1), moved)
        return mean[self.source.centre] - moved


def _windows(images: Tensor, crops: Tensor, size: Sequence[int]) -> Tensor:
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)
    rows, across = torch.arange(len(images), device=images.device), windows.shape[3]
    return windows[rows, :, crops // across, crops % across]


def draw_on_host(
    poisoner: Poisoner, images: Tensor, part: int, rows: Tensor | None = None
) -> Tensor:
    """For a trigger that is no stamp, and so exists only as NumPy code."""
    chosen = np.ones(len(images), bool) if rows is None else rows.cpu().numpy()
    drawn = poisoner.drawn_on(images.detach().float().cpu().numpy(), chosen, part)
    return torch.as_tensor(drawn, device=images.device)
