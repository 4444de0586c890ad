"""Reads what earlier releases stored, in today's terms. Nothing else knows an older format.

Format 1 had other rules on momentum, epochs, noise and class folders. Format 2 kept those behind
settings named `format1`. It also had `stack`, FedProx as a defence, frozen tensors in the weight
vector, and every participant's state in the checkpoint.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.config.first_defaults import first_defaults
from fedcaffe.config.formats import FORMAT
from fedcaffe.config.overrides import merge
from fedcaffe.config.roles import Role, only
from fedcaffe.methods.attacks.sending import Scaling
from fedcaffe.methods.attacks.training import TRAININGS
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.defences.similarity import FoolsGold
from fedcaffe.methods.state import MethodState
from fedcaffe.nets.architecture import INTEGERS
from fedcaffe.nets.caffemodel import Blobs
from fedcaffe.nets.workload import Workload
from layers.data.datasets.images import read_with_opacity
from layers.loading.plugins import is_built_in, overrides
from layers.loading.settings import InputError, Settings
from layers.poisoning.triggers import StampTrigger

Info = Mapping[str, Any]
"""What a run's `run.json` holds."""

# Flat settings that a folder may lack, at the values that it then ran with.
_IMPLIED: dict[str, Any] = {
    "evaluation.average": 1,
    "attack.momentum_drops": False,
    "kernels": False,
    "cohorts": {},
    "tensorboard": False,
    "server_optimizer.name": "sgd",
    "rate_schedule.name": "constant",
    "attack.method.name": "configured",
    "attack.pick": "mean_size",
    "client.name": "sgd",
    **dict.fromkeys(["attack.share", "attack.per_round", "attack.stop", "attack.extra_data"]),
    **dict.fromkeys(["model", "model_output", "normalize", "repair"]),
}
# The same for the data layer, the poison layer and a table, each under a key that only it has.
_IMPLIED_IN_LAYERS: dict[str, Any] = {
    "holdout": {
        **dict.fromkeys(["crop_padding", "crop_size"], 0),
        **dict.fromkeys(["table", "text", "withheld", "mean"]),
    },
    "per_batch": {"sources": []},
    "test_share": {"columns": None, "decimal": None, "text": None},
}
# Under these, a frozen parameter in the weight vector changed nothing.
_BLIND_TO_FROZEN: dict[str, list[Any]] = {
    "defence.name": (
        "mean rfa median trimmed_mean krum multi_krum bulyan norm_clip centered_clip fltrust"
    ).split(),
    "attack.method.name": "configured badnets blended dba model_replacement label_flip".split(),
    "attack.sending.name": "plain scale replace bounded sign_flip ipm mimic".split(),
    "server_optimizer.name": "sgd momentum adam yogi".split(),
    "noise": [0],
}


def flat_settings(info: Info) -> dict[str, Any]:
    """A run's flat settings, under today's keys."""
    settings = {key: each for key, each in info["settings"].items() if not _is_gone(key)}
    if settings.get("defence.name") == "fedprox":
        settings.update({"client.name": "fedprox", "client.mu": settings.pop("defence.mu")})
        settings["defence.name"] = "mean"
    for key, value in _options_of(DEFENCES, settings.get("defence.name", "")).items():
        settings.setdefault(f"defence.{key}", value)
    if trainings := settings.get("attack.training"):
        filled = [{**_options_of(TRAININGS, each["name"]), **each} for each in trainings]
        settings["attack.training"] = filled
    if info["format"] == FORMAT:
        return settings
    for key, value in {**_IMPLIED, **_implied_in_layers(settings)}.items():
        if not any(each == key or each.startswith(f"{key}.") for each in settings):
            settings[key] = value
    return settings


def _is_gone(key: str) -> bool:
    return key in ("stack", "format1") or (key.startswith("layers.") and key.endswith(".format1"))


def _options_of(methods: Mapping[str, type[Settings]], name: str) -> dict[str, Any]:
    return first_defaults(methods[name]) if name in methods else {}


def _implied_in_layers(settings: Mapping[str, Any]) -> dict[str, Any]:
    implied = {}
    for owner, _, name in (key.rpartition(".") for key in settings if key.startswith("layers.")):
        if name in _IMPLIED_IN_LAYERS and not owner.endswith((".trigger", ".partition")):
            implied.update({f"{owner}.{k}": v for k, v in _IMPLIED_IN_LAYERS[name].items()})
    return implied


def unrecorded_modules(info: Info, folder: Path, settings: Mapping[str, Any]) -> list[str]:
    """The keys of modules that an older run used unawares, as it knew only those beside it."""
    if "origins" in info:
        return []
    keys = only(settings, Role.MODULES).keys() - info["settings"].keys()
    return [key for key in keys if not (folder / key.partition(".")[2]).is_file()]


def implied_by(info: Info) -> dict[str, Any]:
    """The settings to lay beneath a run's own files."""
    return {"kernels": False, "attack": {"momentum_drops": False}} if info["format"] == 1 else {}


def stored_experiment(
    values: Mapping[str, Any], given: Mapping[str, Any], is_a_run: bool
) -> tuple[dict[str, Any], list[str]]:
    """A file's settings under today's keys, with notices. What a command has `given` is left."""
    values, notices = dict(values), []
    if "stack" not in given and values.pop("stack", None):
        notices.append("stack: true is left out. A GPU trains in lanes, which is faster")
    if "format1" not in given and values.pop("format1", None) and not is_a_run:
        raise InputError("format1: its rules are gone; delete the line, and see CHANGELOG.md")
    if _name_of(values.get("defence")) == "fedprox" != _name_of(given.get("defence")):
        options = dict(values["defence"]) if isinstance(values["defence"], dict) else {}
        strength = {"mu": options.pop("mu")} if "mu" in options else {}
        client = {"client": {"name": "fedprox", **strength}}
        if "client" in values:  # It was given later, so it wins.
            client = merge(client, {"client": values["client"]})
        values.update(client)
        values["defence"] = {**options, "name": "mean"}
        notices.append("defence: fedprox is read as client: fedprox, under the mean")
    return values, notices


def _name_of(choice: Any) -> Any:
    return choice.get("name") if isinstance(choice, dict) else choice


def stored_layer(values: Mapping[str, Any], is_data: bool, info: Info | None) -> dict[str, Any]:
    """A layer's settings under today's keys. `info` is of the run that they belong to, if any."""
    values = dict(values)
    # Alone, it was the way to take the top folders as the classes.
    if values.pop("format1", None) and is_data and not (info and _had_format1(info)):
        values["top_folders_are_classes"] = True
    return values


def _had_format1(info: Info, in_layers: bool = False) -> bool:
    keys = [key for key, value in info["settings"].items() if value and key.endswith("format1")]
    return info["format"] == 1 or "format1" in keys or (in_layers and bool(keys))


def lost_rule(info: Info, experiment: ExperimentSettings, workload: Workload) -> str | None:
    """Why today's rules are not those that the run had, if they are not."""
    if info["format"] == FORMAT:
        return None
    causes = [*_lost_in_modules(info, workload), *_lost_with_frozen(info, experiment, workload)]
    if _had_format1(info):
        causes += _lost_in_rounds(experiment, workload)
    if _had_format1(info, in_layers=True):
        causes += _lost_in_dealing(workload)
        causes += _lost_in_triggers(workload)
    return causes[0] if causes else None


def lost_scoring_rule(info: Info, workload: Workload, is_same_data: bool) -> str | None:
    """Why the run's model cannot be scored as it was, if it cannot."""
    if not _had_format1(info, in_layers=True):
        return None
    if workload.test.data.dataset == "auto" and not is_same_data:
        return "format 1 numbered class folders otherwise, and this data is not what it read"
    return next(_lost_in_triggers(workload), None)


def _lost_in_rounds(experiment: ExperimentSettings, workload: Workload) -> Iterator[str]:
    attack = experiment.attack
    if workload.rule.iter_size > 1:
        yield "steps under iter_size no longer run on into the next epoch"
    if experiment.noise:
        yield "noise now has a random stream of its own"
    if not all(map(is_built_in, attack.training)):
        yield "each striker now gets a copy of a Training's arrays"
    if isinstance(attack.sending, Scaling) and overrides(attack.sending, Scaling, "send"):
        yield f"the `send` of {attack.sending.name} is now called"


def _lost_in_dealing(workload: Workload) -> Iterator[str]:
    data = workload.train.data
    if data.holdout and not data.partition.deals_what_is_left:
        yield f"the partition {data.partition.name} now sees the holdout's images too"


def _lost_in_triggers(workload: Workload) -> Iterator[str]:
    if workload.poison is None:
        return
    trigger = workload.poison.trigger
    if isinstance(trigger, StampTrigger) and overrides(trigger, StampTrigger, "draw"):
        yield f"the `draw` of {trigger.name} is now called"
    image = getattr(trigger, "image", None)
    if image and is_built_in(trigger) and read_with_opacity(image, None)[3].min() < 255:
        yield "a trigger image's transparency now counts"


def _lost_in_modules(info: Info, workload: Workload) -> Iterator[str]:
    architecture = workload.architecture
    if architecture and "module" not in info:
        was_traced = info.get("model", "").startswith("traced")
        if architecture.gives_probabilities or (was_traced and architecture.why_not_traced):
            yield f"its model now runs {architecture.how_it_runs()}"


def _lost_with_frozen(
    info: Info, experiment: ExperimentSettings, workload: Workload
) -> Iterator[str]:
    frozen, settings = workload.frozen, flat_settings(info)
    is_blind = all(settings[key] in names for key, names in _BLIND_TO_FROZEN.items())
    is_blind &= all(each.name in ("distance", "projection") for each in experiment.attack.training)
    reads_statistics = settings["defence.statistics"] or not experiment.attack.sending.poisons
    if not is_blind and (frozen.has_parameters or (frozen.values and reads_statistics)):
        yield "frozen tensors have left the updates, which changes what its methods do"


def with_integers(weights: np.ndarray, workload: Workload) -> np.ndarray:
    """A stored vector of all tensors, with a module's integer buffers if it lacks them."""
    integers = np.concatenate([np.zeros(0), *map(np.ravel, _integers(workload))])
    if len(integers) and weights.shape == (workload.frozen.whole.size - len(integers),):
        return np.concatenate([weights, integers], dtype=np.float32)
    return weights


def with_integer_blobs(blobs: Blobs, workload: Workload) -> Blobs:
    """The same for a `.caffemodel`."""
    integers = _integers(workload)
    return {INTEGERS: integers, **blobs} if integers else blobs


def _integers(workload: Workload) -> list[np.ndarray]:
    constants = workload.architecture.constant_integers() if workload.architecture else {}
    return [values.astype(np.float32) for values in constants.values()]


def stored_weights(weights: np.ndarray, workload: Workload) -> np.ndarray:
    """An older file's weights as today's vector."""
    weights, frozen = with_integers(weights, workload), workload.frozen
    return frozen.taken_from(weights) if weights.shape == (frozen.whole.size,) else weights


def stored_changes(changes: np.ndarray, workload: Workload) -> np.ndarray:
    """The same for a step, for rows of updates, or for a method's sums of them."""
    frozen, width = workload.frozen, changes.shape[-1] if changes.ndim else 0
    without_integers = frozen.whole.size - sum(each.size for each in _integers(workload))
    if width not in (frozen.whole.size, without_integers, frozen.whole.parameters):
        return changes
    padding = [(0, 0)] * (changes.ndim - 1) + [(0, frozen.whole.size - width)]
    moving = frozen.taken_from(np.pad(changes, padding))
    return moving[..., : frozen.layout.parameters] if width < without_integers else moving


def stored_state(
    state: MethodState, method: Any, workload: Workload
) -> tuple[MethodState, list[int]]:
    """An older checkpoint's state of one method, and the participants that have a part in it."""
    if isinstance(method, FoolsGold) and "history" in state:
        ids = state["ids"].tolist()
        own = {f"history@{id}": row for id, row in zip(ids, state["history"])}
        return {**{key: state[key] for key in state.keys() - {"ids", "history"}}, **own}, ids
    vectors = (
        state.keys() & {"centre", "momentum", "mean", "squares"} if is_built_in(method) else ()
    )
    return {**state, **{key: stored_changes(state[key], workload) for key in vectors}}, []
