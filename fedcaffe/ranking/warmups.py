"""The models that a table's warm-ups end with, stored beside it, so that none is trained twice."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcaffe.config.model import Model
from fedcaffe.config.project import Data, ProjectFiles
from fedcaffe.config.recorded import recorded_in
from fedcaffe.config.roles import Role, only
from fedcaffe.launch.sweeps.grid import Cell, Grid
from fedcaffe.methods.attacks.base import Adversary
from fedcaffe.runs.checkpoint import CHECKPOINT
from fedcaffe.runs.files import replacing, stored_arrays
from fedcaffe.runs.own_files import module_checksums
from fedcaffe.runs.resolved import flat_settings
from fedcaffe.simulation.prepared.start import WARMUP_STEP
from layers.loading.plugins import overrides

_KEPT = ("round", "weights", "frozen", "frozen_checksum")


class Warmups:
    """`checksum` is that of the table's data."""

    def __init__(self, grid: Grid, data: Data, checksum: str) -> None:
        self._grid, self._data, self._checksum = grid, data, checksum

    def file_of(self, cell: Cell) -> Path | None:
        """Where the cell's warm-up belongs, by all that shapes it. None if it cannot be stored."""
        project, table = self._grid.project(cell, self._data), self._grid.path
        settings = only(flat_settings(project, sparse=True), Role.TRAINING)
        if table is None or not _is_storable(project, settings):
            return None
        key = json.dumps([settings, self._checksum], sort_keys=True)
        digest = hashlib.sha256(key.encode()).hexdigest()[:12]
        return table.absolute().with_name(f"{table.stem}.warmup-{cell.seed}-{digest}.npz")

    def starting(self, cell: Cell, folder: Path) -> Cell:
        """The cell, from its stored warm-up. A run that is in `folder` goes on as it began."""
        file, begun = self.file_of(cell), recorded_in(folder)
        if file is None or not file.is_file() or (begun and not begun.settings["weights"]):
            return cell
        return replace(cell, settings={**cell.settings, "weights": str(file)})

    def store(self, cell: Cell, folder: Path) -> None:
        """Keep the warm-up that the cell's run has just finished."""
        file = self.file_of(cell)
        if file is None or file.is_file():
            return
        with stored_arrays(folder / CHECKPOINT) as stored:
            arrays = {name: stored[name] for name in _KEPT if name in stored}
            arrays[WARMUP_STEP] = stored["last_step"]
        if np.isfinite(arrays["weights"]).all():
            with replacing(file) as stream:
                np.savez_compressed(stream, **arrays)


def _is_storable(project: ProjectFiles, settings: dict[str, object]) -> bool:
    """Whether it has a warm-up that these settings and the data decide alone."""
    experiment, attack = project.experiment, project.experiment.attack
    withholds_images = attack.extra_data or overrides(attack.method, Adversary, "reserve")
    has_own_code = isinstance(experiment.model, Model) or module_checksums(project, settings)
    has_warmup = 0 < experiment.warmup.rounds < experiment.rounds and not experiment.weights
    return has_warmup and not (withholds_images or has_own_code)
