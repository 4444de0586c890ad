"""Writes a run's model as a PyTorch state dict, from its weights files alone."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fedcaffe.config.dba.checkpoints import to_state_dict
from fedcaffe.config.formats import REPAIR_INFO
from fedcaffe.engines.torch_files import load_arrays, serialized
from fedcaffe.launch.scoring import final_model
from fedcaffe.nets.caffemodel import read_blobs, read_layer_types
from fedcaffe.nets.spec import require
from fedcaffe.nets.weights import Layout
from fedcaffe.runs.files import write_atomically
from fedcaffe.runs.reader import FINAL, FINAL_STATE, Run


def export(folder: Path, file: Path, half: bool = False) -> None:
    """Write the model of a run, or of a later repair. It needs neither data nor code."""
    if (folder / REPAIR_INFO).is_file():
        model, is_module = folder / FINAL, (folder / FINAL_STATE).is_file()
    else:
        run = Run(folder)
        model, is_module = final_model(run), "model.name" in run.settings
    require(not file.exists(), f"{file} exists, and is not overwritten")
    require(file.parent.is_dir(), f"{file.parent} is not a folder")
    if is_module:
        stored = folder / FINAL_STATE
        require(stored.is_file(), f"{stored} is not there; put it back")
        state = load_arrays(stored)
    else:
        blobs = read_blobs(model)
        layout = Layout.of_blobs(blobs, read_layer_types(model))
        state = to_state_dict(layout.from_blobs(blobs, model), layout)
    if half:
        state = {name: _halved(values, folder) for name, values in state.items()}
    write_atomically(file, serialized(state, file))


def _halved(values: np.ndarray, folder: Path) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    is_too_large = np.isfinite(values) & (np.abs(values) > np.finfo(np.float16).max)
    require(
        not is_too_large.any(), f"{folder}: its model has values that half precision cannot hold"
    )
    return values.astype(np.float16)
