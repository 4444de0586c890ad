"""Reads a solver, its net and an experiment file, and applies every override to them."""

from __future__ import annotations

import copy
import os
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence, Union

from fedcaffe.config import caffe_data, feed, formats, migration, own_code, presets
from fedcaffe.config.dba import settings as reference
from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.config.from_python import plain
from fedcaffe.config.method_defaults import Level, merged, with_method_defaults
from fedcaffe.config.model import without_body
from fedcaffe.config.overrides import flattened, merge, nested, set_fields
from fedcaffe.config.recorded import Recorded, keeping, recorded_in
from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.schema import TEST, TRAIN, Message, copy_of, pb
from fedcaffe.nets.solver import NET_FIELDS, read_solver, solver_nets
from layers.loading import python_objects
from layers.loading.settings import InputError, suggest, validate
from layers.loading.yaml_text import read_mapping
from layers.user_code.study import UserCode

EXPERIMENT = "experiment.yaml"
MAX_EXTENDS = 16
FILE_OPTIONS = {"extra_data": "extra", "foreign_data": "foreign"}
"""Options of an attack or a defence that name a file, each with the stem of a run folder's copy."""
_EMPTY = "{} is empty, so the run has the defaults: 10 rounds, no attackers and no defence"
# Both phases must agree on these, so an override of one layer reaches its twin.
_COMMON_KEYS = (
    "dataset",
    "root",
    "resize",
    "table",
    "text",
    "top_folders_are_classes",
    "trigger",
    "target",
    "sources",
)
_FUNCTION = re.compile(r"[\w.]+:\w+")

Data = Union[str, Path, Callable[..., Any], None]
"""Where the data is, or the function that gives it."""


@dataclass(frozen=True)
class ProjectFiles:
    """Everything that the user wrote. Paths in it are absolute."""

    name: str
    solver: Message
    solver_path: Path
    net: NetFile
    experiment: ExperimentSettings
    code: UserCode
    """The user's own modules, which only `with project.code:` can import."""
    notices: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    """The dotted keys that were given beside the files."""
    recorded: Recorded | None = None

    @property
    def stored_frozen(self) -> Path | None:
        """The file of the frozen tensors, if this is a run that has one and that goes on."""
        if not (self.recorded and self.recorded.resumes):
            return None
        return presets.first_file([self.recorded.folder / formats.FROZEN])

    def net_in(self, phase: int) -> NetFile:
        return _in_phase(self.solver, self.net, phase)


def _in_phase(solver: Message, net: NetFile, phase: int) -> NetFile:
    states = [solver.train_state] if phase == TRAIN else solver.test_state
    return net.in_state(phase, states[0] if states else None)


def read_project(
    solver: str | Path | None,
    params: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    data: Data = None,
    train_warmup: bool = False,
    beside: Path = Path(),
    recorded: Recorded | None = None,
    code_folders: Sequence[Path] = (),
) -> ProjectFiles:
    """Read and check a study's files.

    `settings` has dotted keys, and wins over the files. Paths may be relative to `beside`.
    What is not given is as a run has `recorded` it: that one, or the one whose files these are.
    """
    overrides = _with_absolute_paths(nested(plain(settings or {})), beside)
    solver_path, params_path = _find_files(solver, params, beside)
    solver_message = read_solver(solver_path)
    net = _one_net(solver_message, solver_path)
    levels = _read_experiment(params_path, solver_path.parent) if params_path else []
    values = merged(levels)
    notices = [_EMPTY.format(params_path)] if params_path and not values else []
    if params_path and params_path.name == EXPERIMENT:
        recorded = recorded or recorded_in(params_path.parent, resumes=False)
    if params_path and reference.is_reference(values):
        ignored = overrides.pop(reference.IGNORE_KEYS, values.pop(reference.IGNORE_KEYS, []))
        flags = reference.Flags(overrides.get("weights"), train_warmup, ignored)
        values, notices = reference.convert(values, params_path, net, flags)
        levels = [values]
    if recorded:
        levels.insert(0, migration.implied_by(recorded.info))
    levels.append({**overrides, "weights": None} if train_warmup else overrides)
    where = f"{params_path or solver_path}{' and its overrides' if overrides else ''}"
    if caffe_data.has_its_own(net):
        _override_solver(solver_message, merged(levels).get("solver"), where)  # For its states.
        named_layers = merged(levels).get("layers")
        poisons = isinstance(named_layers, dict) and "poison" in named_layers
        net, changes = caffe_data.with_our_layers(net, partial(_in_phase, solver_message), poisons)
        notices += changes
    code = own_code.code_of([params_path, solver_path], net.path, [*code_folders, beside])
    own_code.admit_choices(
        code, merged(levels[:-1]), overrides, data_settings(data) if data else {}
    )
    if callable(data):
        code.functions[data_settings(data)["dataset"]] = data
    with code:
        values, brought = with_method_defaults(levels, net)
    values, migrated = migration.stored_experiment(values, overrides, is_a_run=bool(recorded))
    notices += brought + migrated
    _override_solver(solver_message, values.pop("solver", None), where)
    layer_values = values.pop("layers", None) or {}
    with code:
        experiment = validate(ExperimentSettings, values, where)
        experiment = _without_idle_pick(keeping(experiment, recorded) if recorded else experiment)
    name = run_name(solver, params, beside)
    is_normalized = any(feed.is_ours(layer, feed.NORMALIZE) for layer in net.message.layer)
    if is_normalized and overrides.get("normalize", True) is None:
        raise InputError(
            f"{where}: the net has a {feed.NORMALIZE}; for none, give mean 0 and std 1"
        )
    net = without_body(net) if experiment.model else net
    project = ProjectFiles(
        name,
        solver_message,
        solver_path,
        net,
        experiment,
        code,
        tuple(notices),
        tuple(flattened(overrides)),
        recorded,
    )
    return replace(project, net=_override_layers(project, layer_values, data, where))


def _without_idle_pick(experiment: ExperimentSettings) -> ExperimentSettings:
    """Reset `attack.pick` where there is nobody to pick, so that it tells no equal runs apart."""
    attack = experiment.attack
    if isinstance(attack.attackers, int) and attack.attackers:
        return experiment
    return experiment.model_copy(update={"attack": attack.model_copy(update={"pick": "mean_size"})})


def _override_solver(solver: Message, values: Any, where: str) -> None:
    set_fields(solver, values or {}, f"{where}: solver")
    for key in set(values or {}) & {*NET_FIELDS, "solver_type"}:
        raise InputError(f"{where}: solver.{key} cannot be overridden; edit the solver file")


def run_name(solver: str | Path | None, params: str | Path | None, beside: Path = Path()) -> str:
    solver_path, params_path = _find_files(solver, params, beside)
    stems = [solver_path.parent.resolve().name]
    if params and params_path:
        stems.append(params_path.stem)
    return "-".join(stem for stem in stems if stem != "experiment") or "run"


def _find_files(
    solver: str | Path | None, params: str | Path | None, beside: Path
) -> tuple[Path, Path | None]:
    if solver is None:
        if params is None:
            raise InputError(f"give --solver a file or one of {', '.join(presets.preset_names())}")
        params_path = presets.find_yaml(params, [beside, Path()], "experiment")
        solver = reference.preset_for(read_mapping(params_path), params_path)
    solver_path = presets.find_solver(solver, beside)
    if params is None:
        return solver_path, presets.first_file([solver_path.with_name(EXPERIMENT)])
    # A bare name, such as `centralized`, is first of all one of the solver's own experiments.
    own = [] if Path(params).suffix else [solver_path.parent]
    folders = [*own, beside, Path(), solver_path.parent]
    return solver_path, presets.find_yaml(params, folders, "experiment")


def _read_experiment(path: Path, solver_folder: Path, depth: int = 1) -> list[Level]:
    """The settings of the files that it extends, the furthest first, and then its own."""
    values = read_mapping(path)
    parent = values.pop("extends", None)
    values = _with_absolute_paths(nested(values), path.parent)
    if parent is None:
        return [values]
    if depth == MAX_EXTENDS:
        raise InputError(f"{path}: extends goes in a circle, or over {MAX_EXTENDS} files deep")
    parent_path = presets.find_yaml(str(parent), [path.parent, solver_folder], "experiment")
    return [*_read_experiment(parent_path, solver_folder, depth + 1), values]


def _absolute(name: Any, folder: Path) -> Any:
    """Beside the file that names it, or else in the working directory."""
    if not isinstance(name, (str, Path)):
        return name
    path = Path(os.path.expanduser(name))
    return str(
        (path if path.exists() and not (folder / path).exists() else folder / path).absolute()
    )


def _folder_or_name(name: Any, folder: Path) -> Any:
    """The absolute path of a model's folder or a vocabulary. A name on the hub stays as it is."""
    path = _absolute(name, folder)
    files = ("config.json", "tokenizer_config.json")
    is_folder = isinstance(path, str) and any(Path(path, file).is_file() for file in files)
    return path if is_folder or (isinstance(path, str) and Path(path).is_file()) else name


def file_settings(values: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each option that names a file: its mapping, its key, and the stem of a run folder's copy."""
    defence = values.get("defence")
    # In a list of defences, or among overrides of its entries by number.
    entries = list(defence.values()) if isinstance(defence, dict) else []
    entries += defence if isinstance(defence, list) else []
    owners = [(values.get("attack"), ""), (defence, "")]
    owners += [(entry, f"_{index}") for index, entry in enumerate(entries)]
    for options, suffix in owners:
        for key, stem in FILE_OPTIONS.items():
            if isinstance(options, dict) and options.get(key):
                yield options, key, stem + suffix


def _with_absolute_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    if values.get("weights"):
        values["weights"] = _absolute(values["weights"], folder)
    values = copy.deepcopy(values)
    for options, key, _ in file_settings(values):
        options[key] = _absolute(options[key], folder)
    if isinstance(values.get("model"), dict) and "id" in values["model"]:
        values["model"]["id"] = _folder_or_name(values["model"]["id"], folder)
    if isinstance(values.get("layers"), dict):
        layers = values["layers"].items()
        values["layers"] = {name: _absolute_layer_paths(given, folder) for name, given in layers}
    return values


def _absolute_layer_paths(values: Any, folder: Path) -> Any:
    if not isinstance(values, dict):
        return values
    values = dict(values)
    if values.get("root"):
        values["root"] = _absolute(values["root"], folder)
    text = values.get("text")
    if isinstance(text, dict) and "tokenizer" in text:
        values["text"] = {**text, "tokenizer": _folder_or_name(text["tokenizer"], folder)}
    trigger = values.get("trigger")
    if isinstance(trigger, dict) and trigger.get("image"):
        values["trigger"] = {**trigger, "image": _absolute(trigger["image"], folder)}
    return values


def _one_net(solver: Message, path: Path) -> NetFile:
    """The solver's net, with a separate test net's layers folded in under phase rules."""
    train, tests = solver_nets(solver, path)
    for field in NET_FIELDS:
        solver.ClearField(field)
    if not tests:
        return train
    message = pb.NetParameter(name=train.message.name)
    places: list[str] = []
    test_state = solver.test_state[0] if solver.test_state else None
    for net in (train.in_state(TRAIN, solver.train_state), tests[0].in_state(TEST, test_state)):
        places += net.places
        for layer in net.message.layer:
            layer.include.add(phase=net.message.state.phase)
            message.layer.append(layer)
    return NetFile(message, tuple(places), train.path)


def _override_layers(project: ProjectFiles, values: Any, data: Data, where: str) -> NetFile:
    net = replace(project.net, message=copy_of(project.net.message))
    layers = list(net.message.layer)
    if not isinstance(values, dict):
        raise InputError(f"{where}: layers: expected settings under each layer's name")
    changes: list[dict[str, Any]] = [{} for _ in layers]
    for name, given in values.items():
        named = [index for index, layer in enumerate(layers) if layer.name == name]
        if not named:
            known = {layer.name for layer in layers}
            raise InputError(f"{where}: layers: no layer '{name}'{suggest(name, known)}")
        if not isinstance(given, dict):
            raise InputError(f"{where}: layers.{name}: expected 'key: value' pairs")
        chosen = next((index for index in named if feed.trains(layers[index])), named[0])
        for index, layer in enumerate(layers):
            if _are_twins(layer, layers[chosen]):
                changes[index].update({key: given[key] for key in _COMMON_KEYS if key in given})
        changes[chosen].update(given)
    for index, (layer, change) in enumerate(zip(layers, changes)):
        if data is not None and feed.is_ours(layer, feed.DATA):
            change.update(data_settings(data))
        if feed.is_ours(layer, feed.DATA) or feed.is_ours(layer, feed.POISON):
            written = feed.read_param_str(layer, net.where(index))
            if "root" in change or "dataset" in change:
                written.pop("caffe", None)
            changed = merge(_absolute_layer_paths(written, net.path.parent), change)
            info = project.recorded.info if project.recorded else None
            changed = migration.stored_layer(changed, feed.is_ours(layer, feed.DATA), info)
            feed.write_param_str(layer, changed)
        elif layer.type != "Python":
            set_fields(layer, change, f"{where}: layers.{layer.name}")
        elif change:
            feed.write_param_str(layer, merge(feed.read_param_str(layer, net.where(index)), change))
    return net


def data_settings(data: Data) -> dict[str, Any]:
    if callable(data):
        return {"dataset": python_objects.name_of(data, {}, "data "), "root": None}
    if not isinstance(data, (str, os.PathLike)):
        kind = type(data).__name__
        raise InputError(f"data must be a path, or a function of `split`, not a {kind}")
    if isinstance(data, str) and _FUNCTION.fullmatch(data) and not Path(data).exists():
        return {"dataset": data, "root": None}
    return {"root": _absolute(data, Path())}


def data_name(data: Data) -> str:
    """As `--data` would give it."""
    named = data_settings(data)
    return str(named["root"] or named["dataset"])


def _are_twins(one: Message, other: Message) -> bool:
    kinds = (feed.DATA, feed.POISON)
    return any(feed.is_ours(one, kind) and feed.is_ours(other, kind) for kind in kinds)
