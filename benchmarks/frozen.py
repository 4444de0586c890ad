"""A large frozen backbone under a small head, as in fine-tuning."""

from __future__ import annotations

import tempfile

from torch import Tensor, nn

import fedcaffe

_WIDTH = 4096


class Probe(nn.Module):
    def __init__(self, traced: bool) -> None:
        super().__init__()
        activation = nn.ReLU() if traced else nn.GELU()
        layers = nn.Linear(784, _WIDTH), activation, nn.Linear(_WIDTH, _WIDTH), activation
        self.backbone = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
        self.head = nn.Linear(_WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


def run(traced: bool, workers: int) -> tuple[float, float]:
    """Train one round of 200 participants. It gives the head's size and the checkpoint's, in kB."""
    settings = {
        "model": {"name": "benchmarks.frozen:Probe", "traced": traced},
        "layers.data": {"participants": 2000, "partition": "equal"},
        "cohort": 200,
        "warmup.rounds": 0,
        "defence": "flame",
        "evaluation": {"images": 200, "parts": False},
    }
    with tempfile.TemporaryDirectory() as folder:
        done = fedcaffe.train(
            "demo",
            "clean",
            settings=settings,
            out=folder,
            engine="torch",
            gpu="none",
            rounds=1,
            workers=workers,
        )
        assert done.info["model"].startswith("traced") == traced
        return 4 * 10 * (_WIDTH + 1) / 1e3, (done.path / "checkpoint.npz").stat().st_size / 1e3
