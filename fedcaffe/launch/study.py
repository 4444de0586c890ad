"""What another process needs to open a run's folder, beside the folder and the data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fedcaffe.config.project import ProjectFiles
from fedcaffe.runs.resolved import stored_project
from fedcaffe.simulation.prepared.setup import Simulation
from layers.loading import python_objects
from layers.user_code import trust


@dataclass(frozen=True)
class Study:
    model: tuple[str, bytes] | None
    """The name and the pickle of a model that only the first process has."""
    vouchers: frozenset[str]
    """The code that the first process has let run. A node knows nothing of its user."""
    code_folders: tuple[Path, ...]
    """For modules that the user's code imports by a computed name."""

    @classmethod
    def of(cls, simulation: Simulation) -> Study:
        model = simulation.experiment.model
        packed = (model.name, python_objects.packed(model.name)) if model else None
        return cls(packed, trust.vouchers(), simulation.project.code.folders)

    def project(self, folder: Path, data: Path | None) -> ProjectFiles:
        trust.accept(self.vouchers)
        if self.model:
            python_objects.unpack(*self.model)
        return stored_project(folder, data, self.code_folders)
