"""Turns the DBA code's flat settings file into an experiment."""

from __future__ import annotations

import difflib
import json
import re
import shlex
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from fedcaffe.config import feed, presets
from fedcaffe.config.dba import checkpoints
from fedcaffe.config.overrides import nested
from fedcaffe.nets.prototxt import NetFile
from layers.loading.settings import InputError, suggest
from layers.loading.yaml_text import read_mapping

IGNORE_KEYS = "ignore_keys"

_PRESETS = {
    "mnist": "mnist",
    "cifar": "cifar10",
    "tiny-imagenet-200": "tiny_imagenet",
    "loan": "loan",
}
_DEFENCES = {"mean": "mean", "geom_median": "rfa", "foolsgold": "foolsgold"}
_RENAMED = {
    "lr": "solver.base_lr",
    "momentum": "solver.momentum",
    "decay": "solver.weight_decay",
    "batch_size": "layers.{data}.batch_size",
    "number_of_total_participants": "layers.{data}.participants",
    "dirichlet_alpha": "layers.{data}.alpha",
    "poison_label_swap": "layers.{poison}.target",
    "poisoning_per_batch": "layers.{poison}.per_batch",
    "internal_epochs": "local_epochs",
    "epochs": "rounds",
    "no_models": "cohort",
    "eta": "server_rate",
    "aggr_epoch_interval": "local_rounds",
    "poison_lr": "attack.rate",
    "internal_poison_epochs": "attack.epochs",
    "poison_step_lr": "attack.rate_drops",
}
_COMBINED = (
    "type sampling_dirichlet is_random_namelist participants_namelist is_random_adversary "
    "is_poison adversary_list trigger_num alpha_loss scale_weights_poison baseline "
    "aggregation_methods geom_median_maxiter fg_use_memory diff_privacy sigma resumed_model "
    "resumed_model_name save_model save_on_epochs"
).split()
_WITHOUT_EFFECT = (
    "test_batch_size environment_name log_interval results_json centralized_test_trigger "
    "resumed_model_path poison_epochs poison_momentum poison_decay internal_poison_clean_epochs "
    "s_norm name current_time folder_path report_train_loss report_test_loss report_poison_loss "
    "track_clusters modify_poison poison_type poison_image_id poison_image_id_2 "
    "size_of_secret_dataset poison_test_repeat random_compromise noise_level"
).split()
_NOT_FOR_STATES = ("number_of_total_participants", "sampling_dirichlet", "dirichlet_alpha")
_DISPLAY = re.compile(r"vis_\w+|\w*track_distance")
_NUMBERED = re.compile(r"\d+_poison_(epochs|pattern|trigger_names|trigger_values)")


class Flags(NamedTuple):
    """What the command adds to the file."""

    weights: str | None
    train_warmup: bool
    ignore_keys: Any


def is_reference(values: Mapping[str, Any]) -> bool:
    return "type" in values


def preset_for(values: Mapping[str, Any], path: Path) -> str:
    if not is_reference(values):
        raise InputError(f"{path}: has no 'type' to pick a preset by, so give --solver")
    kind = str(values["type"])
    if kind not in _PRESETS:
        raise InputError(f"{path}: unknown type '{kind}'{suggest(kind, _PRESETS)}")
    return _PRESETS[kind]


class _Flat(dict):
    def __init__(self, values: Mapping[str, Any], path: Path) -> None:
        super().__init__(values)
        self.path = path

    def __missing__(self, key: str) -> Any:
        raise InputError(f"{self.path}: the key '{key}' is missing")

    def typed(self, key: str, kind: type) -> Any:
        if not isinstance(self[key], kind):
            raise InputError(f"{self.path}: {key} must be a {kind.__name__}, not {self[key]!r:.60}")
        return self[key]


def convert(
    values: Mapping[str, Any], path: Path, net: NetFile, flags: Flags
) -> tuple[dict[str, Any], list[str]]:
    """The experiment's settings, and notices about them."""
    preset, flat = preset_for(values, path), _Flat(values, path)
    ignored = _ignored_keys(flat, flags.ignore_keys)
    if preset == "loan":
        ignored += [key for key in _NOT_FOR_STATES if flat.pop(key, None) is not None]
    dotted = {new: flat[old] for old, new in _RENAMED.items() if old in flat}
    dotted.update(_federation(flat), **_start(flat, preset, flags.weights, flags.train_warmup))
    if preset == "loan":
        dotted.update(_states(flat))
    elif not flat.get("sampling_dirichlet", True):
        dotted["layers.{data}.partition"] = "equal"
    else:
        # The authors' own draw, whatever our seed, so that the file's ids hold their images.
        dotted["layers.{data}.partition"] = {"name": "dba", "seed": 1}
    dotted.update(_attack(flat, dotted["warmup.rounds"]))
    names = {
        role: next((layer.name for layer in net.message.layer if feed.is_ours(layer, kind)), role)
        for role, kind in (("data", feed.DATA), ("poison", feed.POISON))
    }
    notices = [f"Keys without effect in {path.name}: {', '.join(ignored)}"] if ignored else []
    return nested({key.format(**names): value for key, value in dotted.items()}), notices


def _ignored_keys(flat: _Flat, given: Any) -> list[str]:
    """Those that do nothing in the DBA code, and a fork's own that the user has said to ignore."""
    excused = [str(key) for key in (given if isinstance(given, list) else [given])]
    read = [*_RENAMED, *_COMBINED, *filter(_NUMBERED.fullmatch, flat)]
    if in_use := [key for key in excused if key in read]:
        raise InputError(f"{IGNORE_KEYS}: {', '.join(in_use)} can be changed, but not ignored")
    idle = [*_WITHOUT_EFFECT, *filter(_DISPLAY.fullmatch, flat)]
    unknown = [key for key in flat if key not in read + idle]
    if set(unknown) - set(excused):
        named = [_with_nearest(key, read + idle) for key in unknown if key not in excused]
        flag = shlex.quote(f"{IGNORE_KEYS}={json.dumps(unknown)}")
        raise InputError(
            f"{flat.path}: unknown key{'s' * (len(named) > 1)} {', '.join(named)}. To go on "
            f"without what they do in a fork of the DBA code, add --set {flag}"
        )
    return [key for key in flat if key not in read]


def _with_nearest(key: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
    return f"'{key}'" + (f" (did you mean '{nearest[0]}'?)" if nearest else "")


def _federation(flat: _Flat) -> dict[str, Any]:
    method = str(flat.get("aggregation_methods", "mean"))
    if method not in _DEFENCES:
        hint = suggest(method, _DEFENCES)
        raise InputError(f"{flat.path}: unknown aggregation_methods '{method}'{hint}")
    dotted: dict[str, Any] = {"reference_csv": True, "defence.name": _DEFENCES[method]}
    dotted["layers.{data}.holdout"] = 0  # Its server holds no images.
    if method == "geom_median":
        dotted["defence.steps"] = flat.get("geom_median_maxiter", 10)
    if method == "foolsgold":
        dotted["defence.memory"] = flat.get("fg_use_memory", True)
        dotted["defence.source"] = "gradients"
    if not flat.get("is_random_namelist", True):
        dotted.update(cohort_mode="fixed", cohort_ids=flat["participants_namelist"])
    elif flat.get("is_random_adversary"):
        dotted["cohort_mode"] = "random"
    if flat.get("diff_privacy"):
        dotted["noise"] = flat["sigma"]
    if flat.get("save_model"):
        dotted["save_rounds"] = flat.get("save_on_epochs", [])
    return dotted


def _states(flat: _Flat) -> dict[str, Any]:
    dotted: dict[str, Any] = {}
    for folder in _repository_folders(flat):
        if (folder / "data/loan").is_dir():
            dotted.setdefault("layers.{data}.root", str((folder / "data/loan").absolute()))
    if flat.get("is_poison") and not flat.get("baseline"):
        dotted["attack.method"] = "easing"
    return dotted


def _repository_folders(flat: _Flat) -> list[Path]:
    """Its settings files are in utils/, one level below saved_models/ and data/."""
    return [Path(), flat.path.parent, flat.path.parent.parent]


def _trigger(flat: _Flat) -> dict[str, Any]:
    indices = range(flat.typed("trigger_num", int))
    if flat["type"] != "loan":
        return {"name": "pixels", "parts": [flat[f"{index}_poison_pattern"] for index in indices]}
    parts = []
    for stem in (f"{index}_poison_trigger" for index in indices):
        names, values = (flat.typed(f"{stem}_{kind}", list) for kind in ("names", "values"))
        if len(names) != len(values):
            raise InputError(f"{flat.path}: {stem}_values needs a value for each name")
        parts.append(dict(zip(map(str, names), values)))
    return {"name": "features", "parts": parts}


def _attack(flat: _Flat, clean_rounds: int) -> dict[str, Any]:
    dotted: dict[str, Any] = {}
    if "trigger_num" in flat:
        dotted["layers.{poison}.trigger"] = _trigger(flat)
    if not flat.get("is_poison"):
        return dotted
    ids = flat.typed("adversary_list", list)
    listed = [flat.typed(f"{index}_poison_epochs", list) for index in range(len(ids))]
    # Its multi-shot lists start before the checkpoint's round, where they have no effect.
    dotted["attack.rounds"] = [
        [round for round in rounds if not isinstance(round, int) or round > clean_rounds]
        for rounds in listed
    ]
    dotted["attack.attackers"] = ids
    if not flat.get("baseline"):
        dotted["attack.sending"] = {"name": "scale", "factor": flat["scale_weights_poison"]}
    if flat.get("alpha_loss", 1) != 1:
        dotted["attack.training"] = {"name": "distance", "alpha": flat["alpha_loss"]}
    return dotted


def _start(flat: _Flat, preset: str, weights: str | None, train_warmup: bool) -> dict[str, Any]:
    if not (flat.get("resumed_model") or weights):
        return {"warmup.rounds": 0}
    name = str(flat.get("resumed_model_name", ""))
    numbered = re.search(r"epoch_(\d+)$", name)
    usual = read_mapping(presets.FOLDER / preset / "clean.yaml")["warmup"]["rounds"]
    dotted: dict[str, Any] = {"warmup.rounds": int(numbered[1]) if numbered else usual}
    if train_warmup:
        return dotted
    folders = _repository_folders(flat)
    places = [Path(weights)] if weights else [folder / "saved_models" / name for folder in folders]
    path = presets.first_file(places)
    if path is None:
        raise InputError(
            f"{flat.path}: the checkpoint {places[0]} is not there. "
            f"Add --train-warmup to train its {dotted['warmup.rounds']} clean rounds instead"
        )
    dotted["weights"] = str(path)
    if checkpoints.is_checkpoint(path):
        checkpoint = checkpoints.read(path)
        stored = {"warmup.rounds": checkpoint.epoch, "solver.base_lr": checkpoint.rate}
        dotted.update({key: value for key, value in stored.items() if value is not None})
    return dotted
