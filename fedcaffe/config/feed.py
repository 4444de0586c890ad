"""Finds our data and poison layers in a net, and reads and writes their settings."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.schema import TRAIN, Message, pb
from layers.loading.yaml_text import parse_mapping

DATA, POISON, NORMALIZE = "PartitionDataLayer", "PoisonDataLayer", "NormalizeLayer"


def is_ours(layer: Message, kind: str) -> bool:
    param = layer.python_param
    return bool(layer.type == "Python" and (param.module, param.layer) == ("layers", kind))


def trains(layer: Message) -> bool:
    alone = NetFile(pb.NetParameter(layer=[layer]), ("",), Path())
    return bool(alone.in_state(TRAIN).message.layer)


def read_param_str(layer: Message, where: str) -> dict[str, Any]:
    return parse_mapping(layer.python_param.param_str, f"{where}: param_str")


def write_param_str(layer: Message, values: dict[str, Any]) -> None:
    if layer.python_param.module == "layers":
        text = yaml.safe_dump(
            values, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30
        )
    else:  # JSON is also YAML, and most users' own parsers read it.
        text = json.dumps(values, default=str)
    layer.python_param.param_str = text.strip()
