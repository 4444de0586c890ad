"""Keeps what a report shows of the data and the model, so that pages need neither later."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.runs.checkpoint import stored_arrays
from fedcaffe.runs.files import replacing
from fedcaffe.runs.overview import class_counts
from fedcaffe.runs.reader import FINAL
from fedcaffe.simulation.setup import Simulation
from layers.poison import Poisoner
from layers.triggers import WHOLE

_FILE = "exhibits.npz"
_IMAGES = 3
_PARTS = 4


def save(simulation: Simulation, engine: Engine, folder: Path) -> None:
    poison, labels = simulation.workload.poison, simulation.test_source.labels
    classes, firsts = np.unique(labels, return_index=True)
    chosen = firsts[classes != poison.target] if poison and len(classes) > 1 else firsts
    images = simulation.test_source.pixels(chosen[:_IMAGES])
    views: dict[str, int | None] = {"clean": None}
    drawn = [images]
    if poison:
        count = poison.trigger.part_count
        views.update({f"part {part}": part for part in range(min(count, _PARTS) * (count > 1))})
        views["whole"] = WHOLE
        poisoner, layer = Poisoner(poison, training=False), simulation.workload.test.poison_layer
        fits = (
            layer and simulation.workload.test.graph.shapes[layer.inputs[0]][1:] == images.shape[1:]
        )
        parts = [part for part in views.values() if part is not None]
        drawn += [poisoner.draw(images, part) if fits else images for part in parts]
    arrays: dict[str, Any] = {
        "counts": class_counts(simulation),
        "views": list(views),
        "images": drawn,
    }
    attention = [
        engine.attention(folder.absolute() / FINAL, images, part) for part in views.values()
    ]
    if attention[0] is not None:
        arrays["maps"], arrays["predicted"] = zip(*attention)
    with replacing(folder / _FILE) as stream:
        np.savez_compressed(stream, **arrays)


def load(folder: Path) -> dict[str, np.ndarray]:
    if not (folder / _FILE).is_file():
        return {}
    with stored_arrays(folder / _FILE, "; remove it, and the report lacks its pictures") as stored:
        return dict(stored)
