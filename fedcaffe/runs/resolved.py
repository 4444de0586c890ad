"""A project as the self-contained files of a run folder, and as flat settings to compare."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Sequence

import yaml
from google.protobuf import json_format, text_format

from fedcaffe.config import feed
from fedcaffe.config.first_defaults import changed_values
from fedcaffe.config.formats import FROZEN
from fedcaffe.config.overrides import flattened, merge, nested
from fedcaffe.config.project import (
    EXPERIMENT,
    FILE_OPTIONS,
    ProjectFiles,
    file_settings,
    read_project,
)
from fedcaffe.config.recorded import recorded_in
from fedcaffe.config.roles import Role, without
from fedcaffe.config.rule_versions import rule_versions
from fedcaffe.nets.graph import blob_name
from fedcaffe.nets.prototxt import to_text
from fedcaffe.nets.schema import TEST, TRAIN, Message, copy_of, pb
from fedcaffe.nets.text_models import VOCABULARY
from fedcaffe.nets.workload import PhaseNet
from fedcaffe.runs.checkpoint import frozen_file
from fedcaffe.runs.own_files import module_checksums, own_modules
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.prepared.start import frozen_file_of
from layers.data.batches import DataSettings
from layers.loading.settings import Settings, validate
from layers.poisoning.poison import PoisonSettings
from layers.user_code.reads import checksum

SOLVER = "solver.prototxt"
_NET = "train_val.prototxt"
_WHERE = ("root", "caffe", "top_folders_are_classes")
"""How the data is found does not matter; its checksum does."""
RUN_FILES = (SOLVER, _NET, EXPERIMENT)


def stored_project(
    folder: Path, data: str | Path | None = None, code_folders: Sequence[Path] = ()
) -> ProjectFiles:
    files = folder / SOLVER, folder / EXPERIMENT
    return read_project(*files, data=data, recorded=recorded_in(folder), code_folders=code_folders)


def resolved_files(simulation: Simulation) -> dict[str, bytes]:
    project = simulation.project
    modules = own_modules(project, _written_settings(project))
    files = {name: source.content for name, source in modules.items()}

    def taken_along(source: str, stem: str) -> str:
        name = stem + Path(source).suffix
        files[name] = Path(source).read_bytes()
        return name

    net = copy_of(project.net.message)
    for layer in (layer for layer in net.layer if feed.is_ours(layer, feed.POISON)):
        values = feed.read_param_str(layer, "")
        if isinstance(values.get("trigger"), dict) and values["trigger"].get("image"):
            values["trigger"]["image"] = taken_along(values["trigger"]["image"], "trigger")
            feed.write_param_str(layer, values)
    experiment = project.experiment.model_dump(mode="json")
    # Left open, so that they also follow a repeat with other settings. run.json has the values.
    experiment = merge(experiment, nested(dict.fromkeys(simulation.derived)))
    if simulation.workload.frozen.values:
        files[FROZEN] = frozen_file(simulation.workload.frozen)
    if experiment["weights"]:
        start = Path(experiment["weights"])
        beside = frozen_file_of(start) if start.suffix == ".npz" else None
        if beside and beside.read_bytes() != files.get(FROZEN):
            files[f"initial_{FROZEN}"] = beside.read_bytes()
        experiment["weights"] = taken_along(experiment["weights"], "initial")
    for options, key, stem in file_settings(experiment):
        options[key] = taken_along(options[key], stem)
    if vocabulary := simulation.source.dataset.arrays.vocabulary:
        files[VOCABULARY] = vocabulary.encode()
    method = project.experiment.attack.method
    if method.defaults or method.single_shot_defaults:
        experiment["attack"]["defaults"] = False  # These files have them, with any changes.
    solver = copy_of(project.solver)
    solver.net = _NET
    texts = {
        SOLVER: to_text(solver),
        _NET: to_text(net),
        EXPERIMENT: yaml.safe_dump(experiment, sort_keys=False, allow_unicode=True),
    }
    if project.experiment.model is None:
        texts["deploy.prototxt"] = to_text(_deploy(simulation.workload.test))
    return {**files, **{name: text.encode() for name, text in texts.items()}}


def _deploy(side: PhaseNet) -> Message:
    """The test net from images to probabilities, without our data and poison layers."""
    scoring = side.net_to_logits()
    deploy = pb.NetParameter(name=scoring.name)
    renamed: dict[str, str] = {}
    for layer in scoring.layer:
        if feed.is_ours(layer, feed.POISON):
            renamed.update(zip(layer.bottom, layer.top))
        elif feed.is_ours(layer, feed.DATA):
            source = deploy.layer.add(name=layer.name, type="Input", top=layer.top[:1])
            source.input_param.shape.add(dim=(1, *side.image_shape))
        else:
            deploy.layer.append(layer)
    for layer in deploy.layer:
        for names in (layer.bottom, layer.top):
            names[:] = [renamed.get(name, name) for name in names]
    deploy.layer.add(name="prob", type="Softmax", bottom=[blob_name(side.logits)], top=["prob"])
    return deploy


def _plain(settings: Settings, sparse: bool) -> dict[str, Any]:
    return changed_values(settings) if sparse else settings.model_dump(mode="json")


def _layer_settings(layer: Message, where: str, sparse: bool) -> Any:
    for kind, settings in ((feed.DATA, DataSettings), (feed.POISON, PoisonSettings)):
        if feed.is_ours(layer, kind):
            checked = validate(settings, feed.read_param_str(layer, where), where)
            values = _plain(checked, sparse)
            return {key: values[key] for key in values if key not in _WHERE}
    if sparse:  # Versions of protobuf print one float32 with more or fewer digits.
        return layer.SerializeToString(deterministic=True).hex()
    return text_format.MessageToString(layer, as_one_line=True, as_utf8=True)


def _written_settings(project: ProjectFiles, sparse: bool = False) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    with project.code:
        for phase in (TRAIN, TEST):
            net = project.net_in(phase)
            for index, layer in enumerate(net.message.layer):
                values = _layer_settings(layer, net.where(index), sparse)
                if layers.setdefault(layer.name, values) != values:
                    layers[f"{layer.name} (TEST)"] = values
    solver: Any = json_format.MessageToDict(project.solver, preserving_proto_field_name=True)
    if sparse:
        solver = project.solver.SerializeToString(deterministic=True).hex()
        layers = {**layers, "in order": list(layers)}
    written = {**_plain(project.experiment, sparse), "solver": solver, "layers": layers}
    if isinstance(entries := written.get("defence"), list):
        name = " then ".join(entry["name"] for entry in entries)
        written["defence"] = {"name": name, **{str(n): entry for n, entry in enumerate(entries)}}
    return {**flattened(written), **rule_versions(project.experiment)}


def is_plain_layer(key: str, value: object) -> bool:
    """Whether a flat setting is a layer's prototxt, which is too long for a list of settings."""
    return key.startswith("layers.") and str(value).startswith('name: "')


def digest(project: ProjectFiles) -> str:
    """A checksum of all that decides a run's results, but for its seed and data."""
    settings = without(flat_settings(project, sparse=True), Role.SEED, Role.REPORT, Role.OUTPUT)
    return checksum(json.dumps(settings, sort_keys=True).encode())


def flat_settings(project: ProjectFiles, sparse: bool = False) -> dict[str, Any]:
    """Every setting under its dotted key, with files named by their content.

    `sparse` leaves out those at their first defaults.
    """
    settings = _written_settings(project, sparse)
    for key, value in settings.items():
        is_option = key.startswith(("attack.", "defence.")) and key.split(".")[-1] in FILE_OPTIONS
        if value and (key == "weights" or is_option or key.endswith(".trigger.image")):
            settings[key] = checksum(Path(value).read_bytes())
    return {**settings, **module_checksums(project, settings)}
