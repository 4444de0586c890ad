"""Finds the shipped presets and sweeps, and the files that a user names."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Iterable

from layers.loading.settings import InputError, suggest

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the checkout's prototxt/ inside the package.
FOLDER = _PACKAGE / "prototxt" if (_PACKAGE / "prototxt").is_dir() else _PACKAGE.parent / "prototxt"


def preset_names() -> list[str]:
    return sorted(file.parent.name for file in FOLDER.glob("*/solver.prototxt"))


def sweep_names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("sweeps/*.yaml"))


def first_file(candidates: Iterable[Path]) -> Path | None:
    return next((path.absolute() for path in candidates if path.is_file()), None)


def find_solver(name: str | Path, beside: Path = Path()) -> Path:
    """A solver file; else a folder's solver.prototxt; else a preset's."""
    given = [beside / Path(os.path.expanduser(name)), Path(name)]
    folders = [*given, FOLDER / name] if name in preset_names() else given
    found = first_file([*given, *(folder / "solver.prototxt" for folder in folders)])
    if found is None:
        raise InputError(f"no solver file or preset '{name}'{suggest(name, preset_names())}")
    return found


def find_yaml(name: str | Path, folders: Iterable[Path], what: str) -> Path:
    folders = list(folders)
    path = Path(os.path.expanduser(name))
    found = first_file(folder / file for folder in folders for file in (path, f"{path}.yaml"))
    if found is None:
        nearby = {file.stem for folder in folders for file in folder.glob("*.yaml")}
        raise InputError(f"no {what} file '{name}'{suggest(path.stem, nearby)}")
    return found


def copy_out(name: str, destination: Path) -> None:
    """Copy a preset's files, or a sweep's file, into a folder."""
    if name in preset_names():
        files = sorted(file for file in (FOLDER / name).iterdir() if file.is_file())
    elif name in sweep_names():
        files = sorted(FOLDER.glob(f"sweeps/{name}.*"))  # With any stored results and warm-ups.
    else:
        raise InputError(f"no preset '{name}'{suggest(name, preset_names() + sweep_names())}")
    for file in files:
        if (destination / file.name).exists():
            raise InputError(f"{destination / file.name} exists, and is not overwritten")
    destination.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, destination / file.name)
