"""Our data and poison layers as operations on the device."""

from __future__ import annotations

import torch
from torch import Tensor

from layers.batches import DataSettings, Source
from layers.poison import Poisoner


class DeviceData:
    """A split that stays on the device as uint8. On the CPU it shares the mapped file."""

    def __init__(self, settings: DataSettings, training: bool, device: torch.device) -> None:
        self.source = Source(settings, training)
        self._images = torch.from_numpy(self.source.images).to(device)
        self._labels = torch.from_numpy(self.source.labels).to(device, torch.float32)

    def batch(self, indices: Tensor, flips: Tensor | None = None) -> tuple[Tensor, Tensor]:
        images = self._images.index_select(0, indices.reshape(-1)).unflatten(0, indices.shape)
        if flips is not None and self.source.settings.flip:
            images = torch.where(flips[..., None, None, None].bool(), images.flip(-1), images)
        return images / 255, self._labels[indices]


def draw_on_host(poisoner: Poisoner, images: Tensor, part: int) -> Tensor:
    """For a trigger that is no stamp, and so exists only as NumPy code."""
    drawn = poisoner.draw(images.detach().float().cpu().numpy(), part)
    return torch.as_tensor(drawn, device=images.device)
