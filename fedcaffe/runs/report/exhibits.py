"""Keeps what a report shows of the data and the model, so that pages need neither later."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.nets.workload import PhaseNet
from fedcaffe.runs.files import replacing, stored_arrays
from fedcaffe.runs.report.gradcam import attention
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.attack import current_trigger
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.rounds.state import ADVERSARY, ServerState
from layers.poisoning.poison import Poisoner, PoisonSettings
from layers.poisoning.triggers import WHOLE

_FILE = "exhibits.npz"
_IMAGES = 3
_PARTS = 4


def save(simulation: Simulation, engine: Engine, state: ServerState, folder: Path) -> None:
    arrays: dict[str, Any] = {"counts": simulation.class_counts()}
    if len(simulation.workload.test.image_shape) == 3:
        arrays.update(_pictures(simulation, engine, state))
    with replacing(folder / _FILE) as stream:
        np.savez_compressed(stream, **arrays)


def _pictures(simulation: Simulation, engine: Engine, state: ServerState) -> dict[str, Any]:
    side, poison = simulation.workload.test, simulation.workload.poison
    images = _shown_images(simulation)
    views: dict[str, PoisonSettings | None] = {"clean": None}
    if poison:
        views.update(_views(poison.drawing(current_trigger(simulation, state.of(ADVERSARY)))))
    drawn = np.array([_drawn(images, view, side) for view in views.values()])
    low, high = min(images.min(), 0), max(images.max(), 1)  # Floats may have any range.
    arrays: dict[str, Any] = {"views": list(views), "images": (drawn - low) / (high - low)}
    networks = [EngineNetwork(simulation, engine, state.round, view) for view in views.values()]
    found = [attention(network, side, state.weights, images) for network in networks]
    if found[0] is not None:
        arrays["maps"], arrays["predicted"] = zip(*found)
    return arrays


def _shown_images(simulation: Simulation) -> np.ndarray:
    poison = simulation.workload.poison
    classes, firsts = np.unique(simulation.test_source.labels, return_index=True)
    if poison and len(classes) > 1:
        firsts = firsts[np.isin(classes, poison.sources or classes) & (classes != poison.target)]
    return simulation.test_source.pixels(firsts[:_IMAGES])


def _views(poison: PoisonSettings) -> dict[str, PoisonSettings]:
    count = poison.trigger.part_count
    parts = {f"part {part}": part for part in range(min(count, _PARTS) * (count > 1))}
    return {
        name: poison.model_copy(update={"part": part, "sources": []})
        for name, part in {**parts, "whole": WHOLE}.items()
    }


def _drawn(images: np.ndarray, view: PoisonSettings | None, side: PhaseNet) -> np.ndarray:
    """Unchanged if the trigger is drawn after a layer that changes their shape."""
    layer = side.poison_layer
    if view is None or view.part is None or layer is None:
        return images
    fits = side.graph.shapes[layer.inputs[0]][1:] == images.shape[1:]
    return Poisoner(view, training=False).draw(images, view.part) if fits else images


def load(folder: Path) -> dict[str, np.ndarray]:
    if not (folder / _FILE).is_file():
        return {}
    with stored_arrays(folder / _FILE, "; remove it, and the report lacks its pictures") as stored:
        return dict(stored)
