"""Reads a sweep file into its cells."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Sequence

from pydantic import Field, NonNegativeInt, model_validator

from fedcaffe.config import migration, presets
from fedcaffe.config.overrides import laid_over, merge, nested
from fedcaffe.config.project import Data, ProjectFiles, read_project
from fedcaffe.config.recorded import Recorded
from fedcaffe.simulation.prepared.fitting import lacks_fixed_cohort
from layers.loading.settings import InputError, Settings, validate
from layers.loading.yaml_text import read_mapping

MAX_RUNS = 10_000
AXES = ("defence", "attack")
"""Those of a table."""


class SweepFile(Settings):
    solver: Optional[str] = None
    params: Optional[str] = None
    seeds: List[NonNegativeInt] = Field(default=[1], min_length=1)
    set: Dict[str, Any] = {}
    grid: Dict[str, Any] = {}
    names: Dict[str, str] = {}
    """What a ranking's report calls some of the grid's entries."""

    @model_validator(mode="after")
    def _check(self) -> SweepFile:
        for axis, values in self.grid.items():
            is_named = isinstance(values, dict) and all(
                isinstance(v, dict) for v in values.values()
            )
            if not (values and (is_named or isinstance(values, list))):
                raise ValueError(f"grid.{axis} must be a list of values, or names with settings")
        labels = {value_label(label) for values in self.grid.values() for label in values}
        for label in self.names.keys() - labels:
            raise ValueError(f"names has '{label}', which is no entry of the grid")
        runs = len(self.seeds) * math.prod(map(len, self.grid.values()))
        if runs > MAX_RUNS:
            raise ValueError(f"the grid has {runs:,} runs, over the limit of {MAX_RUNS:,}")
        for name, values in {"seeds": self.seeds, **self.grid}.items():
            if len(dict.fromkeys(map(value_label, values))) < len(values):
                raise ValueError(f"{name} lists a value twice")
        return self


@dataclass(frozen=True)
class Cell:
    labels: tuple[str, ...]
    seed: int
    solver: str | None
    params: str | None
    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        return Path("runs", *map(folder_name, self.labels), f"seed-{self.seed}")

    def __str__(self) -> str:
        return ", ".join([*self.labels, f"seed {self.seed}"])


@dataclass(frozen=True)
class Grid:
    name: str
    path: Path | None
    """The sweep file, or None if the grid was given in Python."""
    file: SweepFile
    overrides: Mapping[str, Any]
    """From --set. They win over the file, and over the grid's named variants."""

    @property
    def is_shipped(self) -> bool:
        return self.path is not None and self.path.parent == presets.FOLDER / "sweeps"

    @property
    def is_table(self) -> bool:
        """Whether it sets named defences against named attacks."""
        is_named = all(isinstance(values, dict) for values in self.file.grid.values())
        return tuple(self.file.grid) == AXES and is_named

    def _implied(self) -> dict[str, Any]:
        # A defence could tell attackers of the mean size by their sample counts alone.
        return {"attack.pick": "random"} if self.is_table else {}

    def cells(self) -> list[Cell]:
        file, cells = self.file, []
        axes = [_variants(axis, values).items() for axis, values in file.grid.items()]
        for seed, choices in itertools.product(file.seeds, itertools.product(*axes)):
            files = {"solver": file.solver, "params": file.params}
            common = _settings([self._implied(), file.set], files)
            chosen = _settings([settings for _, settings in choices], files)
            settings = laid_over(common, chosen, partial=True)
            if self.path:
                settings, _ = migration.stored_experiment(settings, {}, is_a_run=False)
            settings = laid_over(settings, _settings([self.overrides], files), partial=True)
            labels = tuple(label for label, _ in choices)
            cells.append(
                Cell(labels, seed, files["solver"], files["params"], {**settings, "seed": seed})
            )
        return cells

    def is_inapplicable(self, cell: Cell, data: Data) -> bool:
        try:
            return lacks_fixed_cohort(self.project(cell, data))
        except InputError:  # The check of the cell reports it, with its place.
            return False

    def project(self, cell: Cell, data: Data, recorded: Recorded | None = None) -> ProjectFiles:
        given = cell.solver, cell.params, cell.settings, data
        beside = self.path.parent if self.path else Path()
        return read_project(*given, beside=beside, recorded=recorded)


def _settings(parts: Sequence[Mapping[str, Any]], files: dict[str, Any]) -> dict[str, Any]:
    """The parts' settings, merged. The files that they name go into `files`."""
    settings: dict[str, Any] = {}
    for given in map(dict, parts):
        # As text, `solver` names a file; otherwise it holds the solver's overrides.
        files.update({key: given.pop(key) for key in files if isinstance(given.get(key), str)})
        settings = merge(settings, nested(given), partial=True)
    return settings


def value_label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _variants(axis: str, values: Any) -> dict[str, dict[str, Any]]:
    if isinstance(values, dict):
        return {value_label(name): settings for name, settings in values.items()}
    return {value_label(value): {axis: value} for value in values}


def folder_name(label: str) -> str:
    """Distinct for distinct labels, also where the file system ignores case."""
    plain = re.sub(r"[^a-z0-9_.-]+", "_", label.lower()).strip("._")[:40]
    return (
        plain
        if plain == label != ""
        else f"{plain}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"
    )


def read_sweep(
    name: str | Path | None,
    solver: str | None = None,
    seeds: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    grid: Mapping[str, Any] | None = None,
) -> Grid:
    folders = [Path(), presets.FOLDER / "sweeps"]
    path = None if name is None else presets.find_yaml(name, folders, "sweep")
    where = str(path or "sweep")
    file = validate(SweepFile, read_mapping(path) if path else {}, where)
    flags = {"solver": solver, "seeds": seeds, "grid": grid}
    given = {key: value for key, value in flags.items() if value is not None}
    file = validate(SweepFile, {**file.model_dump(), **given}, where)
    overrides = dict(settings or {})
    if "seed" in {**file.set, **file.grid, **overrides}:
        raise InputError(f"{where}: give seeds under `seeds`, or with --seeds")
    for key in overrides:
        if isinstance(file.grid.get(key), list):
            raise InputError(f"--set {key}: {where} varies it; `fedcaffe init` copies a sweep out")
    return Grid(Path(where).stem, path, file, overrides)
