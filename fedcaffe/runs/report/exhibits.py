"""Keeps what a report shows of the data and the model, so that pages need neither later."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.nets.logits import predictions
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
_TEXTS = 5
_PARTS = 4


def save(simulation: Simulation, engine: Engine, state: ServerState, folder: Path) -> None:
    arrays: dict[str, Any] = {"counts": simulation.class_counts()}
    if len(simulation.workload.test.image_shape) == 3:
        arrays.update(_pictures(simulation, engine, state))
    if simulation.workload.test.tokens:
        arrays["sentences"] = _sentences(simulation, engine, state)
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


def _sentences(simulation: Simulation, engine: Engine, state: ServerState) -> np.ndarray:
    """Test texts, clean and triggered, as rows of view, text, label and prediction."""
    poison, source = simulation.workload.poison, simulation.test_source
    indices = _shown_texts(simulation)
    rows = source.pixels(indices)
    views = {"clean": (rows, source.labels[indices])}
    if poison:
        poison = poison.drawing(current_trigger(simulation, state.of(ADVERSARY)))
        for name, view in _views(poison).items():
            drawn = Poisoner(view, training=False).draw(rows, view.part or 0)
            views[name] = drawn, np.full(len(rows), poison.label)
    network, cells = EngineNetwork(simulation, engine, state.round), []
    for name, (shown, labels) in views.items():
        predicted = predictions(network.logits(state.weights, shown))
        texts, named = source.dataset.texts_of(shown), source.dataset.name_of
        cells.append(
            [[name, text, named(a), named(b)] for text, a, b in zip(texts, labels, predicted)]
        )
    return np.array(cells).swapaxes(0, 1).reshape(-1, 4)


def _shown_texts(simulation: Simulation) -> np.ndarray:
    """Evenly spaced test texts, of those on which attack success is measured."""
    poison, labels = simulation.workload.poison, simulation.test_source.labels
    counted = np.arange(len(labels))
    if poison:
        counted = counted[np.isin(labels, poison.sources or labels) & (labels != poison.label)]
    counted = counted if len(counted) else np.arange(len(labels))
    return np.unique(counted[np.arange(_TEXTS) * len(counted) // _TEXTS])


def _shown_images(simulation: Simulation) -> np.ndarray:
    poison = simulation.workload.poison
    classes, firsts = np.unique(simulation.test_source.labels, return_index=True)
    if poison and len(classes) > 1:
        firsts = firsts[np.isin(classes, poison.sources or classes) & (classes != poison.label)]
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
