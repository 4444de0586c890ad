"""The formats of a run folder, and the settings under which an older one goes on as it began.

Format 2 changed results: an attacker's momentum, epochs under `iter_size`, the labels of class
folders, and more. A folder of format 1 is never rewritten to say so. It is read with these settings
beneath its own.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

from layers.settings import InputError
from layers.yaml_text import read_text

FORMAT = 2
INFO = "run.json"
FORMAT1_EXPERIMENT = {"format1": True, "attack": {"momentum_drops": False}}

_MAX_INFO_BYTES = 2**26
_KEYS = ("format", "name", "versions", "seed", "data", "attackers", "settings")


def read_info(folder: Path) -> dict[str, Any]:
    path = folder / INFO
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


def is_format1(folder: Path) -> bool:
    return (folder / INFO).is_file() and read_info(folder)["format"] == 1


def upgraded(info: Mapping[str, Any]) -> dict[str, Any]:
    """A run's flat settings, with those that its format implies."""
    settings = dict(info["settings"])
    if info["format"] > 1:
        return settings
    implied = {"format1": True, "attack.momentum_drops": False, "cohorts": {}, "stack": None}
    for owner, _, name in (key.rpartition(".") for key in settings if key.startswith("layers.")):
        is_ours = name in ("holdout", "per_batch") and not owner.endswith(
            (".trigger", ".partition")
        )
        if is_ours:
            implied[f"{owner}.format1"] = True
    return {**settings, **implied}
