"""Plain-text views of a simulation, and of the names that settings can choose."""

from __future__ import annotations

import inspect
from typing import Iterator, Mapping, Sequence

import numpy as np
import yaml
from pydantic_core import to_jsonable_python
from tabulate import tabulate

from fedcaffe.config import presets
from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.methods.attacks.adversaries import ADVERSARIES
from fedcaffe.methods.attacks.base import Adversary
from fedcaffe.methods.attacks.sending import SENDINGS
from fedcaffe.methods.attacks.training import TRAININGS
from fedcaffe.methods.clients import CLIENTS
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.optimizers import OPTIMIZERS
from fedcaffe.methods.rates import RATE_SCHEDULES
from fedcaffe.methods.repairs import REPAIRS
from fedcaffe.nets.graph import MODULE, blob_name
from fedcaffe.nets.text_models import TEXT_MODELS
from fedcaffe.runs.resolved import flat_settings, is_plain_layer
from fedcaffe.simulation.prepared.setup import Simulation
from layers.bilinear import UpsampleSettings
from layers.data.batches import DataSettings
from layers.data.datasets import NAMES
from layers.data.datasets.table_settings import TableSettings
from layers.data.normalizing import Normalize
from layers.data.partition import PARTITIONS
from layers.loading.plugins import Choice
from layers.loading.settings import Settings
from layers.poisoning.poison import TRIGGERS, PoisonSettings
from layers.text.settings import TextSettings

_SETTINGS: dict[str, type[Settings]] = {
    "Experiment file": ExperimentSettings,
    "PartitionDataLayer": DataSettings,
    "Tables (`layers.data.table`)": TableSettings,
    "Text (`layers.data.text`)": TextSettings,
    "PoisonDataLayer": PoisonSettings,
    "NormalizeLayer (`normalize`)": Normalize,
    "BilinearUpsampleLayer": UpsampleSettings,
}
_CHOICES: dict[str, Mapping[str, type[Choice]]] = {
    "Defences (`defence.name`)": DEFENCES,
    "Clients (`client`)": CLIENTS,
    "Repairs (`repair`)": REPAIRS,
    "Triggers (`layers.poison.trigger.name`)": TRIGGERS,
    "Attackers' training (`attack.training.name`)": TRAININGS,
    "What attackers send (`attack.sending.name`)": SENDINGS,
    "Attacks (`attack.method`)": ADVERSARIES,
    "Server optimizers (`server_optimizer`)": OPTIMIZERS,
    "Rate schedules (`rate_schedule`)": RATE_SCHEDULES,
    "Models for text (`model.name`)": TEXT_MODELS,
    "Partitions (`layers.data.partition`)": PARTITIONS,
}


def _as_yaml(value: object) -> str:
    text = yaml.safe_dump([to_jsonable_python(value)], default_flow_style=True, width=2**30)
    return text.strip()[1:-1]


def _options(kind: type[Settings], prefix: str = "") -> Iterator[list[str]]:
    for name, field in kind.model_fields.items():
        default = field.default
        if isinstance(default, Settings) and not isinstance(default, Choice):
            yield from _options(type(default), f"{prefix}{name}.")
        elif name != "name":
            value = default.name if isinstance(default, Choice) else default
            shown = "required" if field.is_required() else f"`{_as_yaml(value)}`"
            yield [f"`{prefix}{name}`", shown, field.description or ""]


def _markdown_table(rows: list[list[str]]) -> str:
    lines = [["Key", "Default", "Meaning"], ["---"] * 3, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _brought(method: type[Adversary]) -> list[str]:
    groups = {"It sets": method.defaults, "In single shots, it sets": method.single_shot_defaults}
    return [
        f"{lead} {', '.join(f'`{key}: {_as_yaml(value)}`' for key, value in given.items())}."
        for lead, given in groups.items()
        if given
    ]


def settings_reference() -> str:
    """Every name and setting, as Markdown. It is `fedcaffe list`, and docs/settings.md."""
    names = {"Presets": presets.preset_names(), "Sweeps": presets.sweep_names(), "Data sets": NAMES}
    parts = ["# Settings", "This page is the output of `fedcaffe list`."]
    parts.append("\n".join(f"- {what}: {', '.join(listed)}" for what, listed in names.items()))
    for title, kind in _SETTINGS.items():
        parts += [f"## {title}", _markdown_table(list(_options(kind)))]
    for title, choices in _CHOICES.items():
        parts.append(f"## {title}")
        for name, kind in choices.items():
            summary, _, details = (inspect.getdoc(kind) or "").partition("\n\n")
            rows = list(_options(kind))
            parts += [f"### {name}", summary, *[f"```text\n{details}\n```"] * bool(details)]
            parts += _brought(kind) if issubclass(kind, Adversary) else []
            parts += [_markdown_table(rows)] * bool(rows)
    return "\n\n".join(parts) + "\n"


def simulation_summary(simulation: Simulation) -> str:
    graph, layout = simulation.workload.train.graph, simulation.workload.layout
    rows = []
    for node in graph.nodes:
        tops = (f"{blob_name(value)} {graph.shapes[value]}" for value in node.outputs)
        blobs = (str(graph.params[key].spec.shape) for key in node.params)
        listed = f"{len(node.params)} tensors" if node.type == MODULE else ", ".join(blobs)
        rows.append([node.name, node.type, ", ".join(tops), listed])
    settings = flat_settings(simulation.project).items()
    shown = [
        f"{key}: {_as_yaml(value)}" for key, value in settings if not is_plain_layer(key, value)
    ]
    statistics = layout.size - layout.parameters
    return "\n\n".join(
        [
            tabulate(rows, ["layer", "type", "tops", "blobs"], disable_numparse=True),
            f"{layout.parameters:,} parameters and {statistics:,} BatchNorm statistics",
            f"Scores come from the blob '{blob_name(simulation.workload.test.logits)}'",
            "\n".join(shown),
        ]
    )


def partition_table(counts: np.ndarray, names: Sequence[str] = ()) -> str:
    rows = [
        [
            f"{id} {names[id]}" if names else id,
            *row,
            sum(row),
            row.index(max(row)) if any(row) else "-",
        ]
        for id, row in enumerate(counts.tolist())
    ]
    header = ["participant", *map(str, range(counts.shape[1])), "total", "largest class"]
    return f"{tabulate(rows, header)}\n\nMean total: {counts.sum(axis=1).mean():.1f}"
