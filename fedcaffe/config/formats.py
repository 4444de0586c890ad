"""The formats of a run folder, and the settings under which an older one goes on as it began.

Format 2 changed results: an attacker's momentum, epochs under `iter_size`, the labels of class
folders, and more. A folder of format 1 is never rewritten to say so. It is read with these settings
beneath its own.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

from fedcaffe.config.first_defaults import first_defaults
from fedcaffe.methods.attacks.training import TRAININGS
from fedcaffe.methods.defences import DEFENCES
from layers.settings import InputError, Settings
from layers.yaml_text import read_text

FORMAT = 2
INFO = "run.json"
FORMAT1_EXPERIMENT = {"format1": True, "kernels": False, "attack": {"momentum_drops": False}}

_ADDED: dict[str, Any] = {
    "format1": True,
    "attack.momentum_drops": False,
    "cohorts": {},
    "stack": None,
    "model": None,
    "normalize": None,
    "tensorboard": False,
    "kernels": False,
    "server_optimizer.name": "sgd",
    "rate_schedule.name": "constant",
    "attack.method.name": "configured",
    **dict.fromkeys(["attack.share", "attack.per_round", "attack.stop", "attack.extra_data"]),
}
# Under a key that only the data layer has, and one that only the poison layer has.
_ADDED_TO_LAYERS: dict[str, Any] = {
    "holdout": {
        "format1": True,
        "crop_padding": 0,
        "crop_size": 0,
        "table": None,
        "withheld": None,
    },
    "per_batch": {"format1": True, "sources": []},
}
# What format 2 has gained since its release, in the same way.
_ADDED_LATER = {"attack.pick": "mean_size", "model_output": None}
_ADDED_LATER_TO_LAYERS: dict[str, Any] = {
    "holdout": {"mean": None},
    "test_share": {"columns": None, "decimal": None},
}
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


def is_run(folder: Path) -> bool:
    return (folder / INFO).is_file()


def is_format1(folder: Path) -> bool:
    return is_run(folder) and read_info(folder)["format"] == 1


def upgraded(info: Mapping[str, Any]) -> dict[str, Any]:
    """A run's flat settings, with those that its format lacks at the values that it ran with."""
    settings = {**_ADDED_LATER, **info["settings"]}
    for key, value in _options_of(DEFENCES, settings.get("defence.name", "")).items():
        settings.setdefault(f"defence.{key}", value)
    if trainings := settings.get("attack.training"):
        filled = [{**_options_of(TRAININGS, each["name"]), **each} for each in trainings]
        settings["attack.training"] = filled
    settings = {**_added_to_layers(settings, _ADDED_LATER_TO_LAYERS), **settings}
    if info["format"] == FORMAT:
        return settings
    return {**settings, **_ADDED, **_added_to_layers(settings, _ADDED_TO_LAYERS)}


def _options_of(methods: Mapping[str, type[Settings]], name: str) -> dict[str, Any]:
    return first_defaults(methods[name]) if name in methods else {}


def _added_to_layers(settings: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    implied = {}
    for owner, _, name in (key.rpartition(".") for key in settings if key.startswith("layers.")):
        if name in added and not owner.endswith((".trigger", ".partition")):
            implied.update({f"{owner}.{key}": value for key, value in added[name].items()})
    return implied
