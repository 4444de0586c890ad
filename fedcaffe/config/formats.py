"""Recognises a run folder, and reads its `run.json`. `migration.py` reads older formats."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from layers.loading.settings import InputError
from layers.loading.yaml_text import read_text

FORMAT = 3
INFO = "run.json"
FROZEN = "frozen.npz"
REPAIR_INFO = "repair.json"
"""Marks the folder that `fedcaffe repair` writes."""
_MAX_INFO_BYTES = 2**26
_KEYS = ("format", "name", "versions", "seed", "data", "attackers", "settings")


def read_info(folder: Path) -> dict[str, Any]:
    path = folder / INFO
    if (folder / REPAIR_INFO).is_file():
        raise InputError(
            f"{folder}: holds a repaired model, and no run; give its run, with --weights "
            f"{folder / 'final.caffemodel'}"
        )
    if not path.is_file():
        raise InputError(f"{folder}: not a run folder: it has no {INFO}")
    try:
        info: dict[str, Any] = json.loads(read_text(path, _MAX_INFO_BYTES))
        version = int(info["format"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error})") from error
    if version > FORMAT:
        raise InputError(f"{folder}: has format {version}, and needs a newer FedCaffe")
    if missing := [key for key in _KEYS if key not in info]:
        raise InputError(f"{path}: damaged (it lacks {', '.join(missing)})")
    return info


def is_run(folder: Path) -> bool:
    return (folder / INFO).is_file()
