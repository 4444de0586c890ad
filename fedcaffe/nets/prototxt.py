"""Reads prototxt files, and remembers the line of each layer for messages."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from google.protobuf import text_format

from fedcaffe.nets.legacy import upgrade_net
from fedcaffe.nets.schema import Message, copy_of, pb
from layers.loading.settings import InputError, suggest
from layers.loading.yaml_text import read_text

MAX_PROTOTXT_BYTES = 2**20

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|[{}<>\n]""")
_UNKNOWN_FIELD = re.compile(r'Message type "caffe\.(\w+)" has no field named "(\w+)"')
_UNKNOWN_VALUE = re.compile(r'Enum type "caffe\.([\w.]+)" has no value named (\w+)')


@dataclass(frozen=True)
class NetFile:
    """A net in today's syntax. `places` says where each layer is written."""

    message: Message
    places: tuple[str, ...]
    path: Path

    def where(self, index: int) -> str:
        return f"{self.places[index]}: layer '{self.message.layer[index].name}'"

    def with_layers(self, placed: Sequence[tuple[Message, str]]) -> NetFile:
        """The same net with these layers in place of its own, each with where it is written."""
        message = copy_of(self.message)
        del message.layer[:]
        message.layer.extend(layer for layer, _ in placed)
        return NetFile(message, tuple(place for _, place in placed), self.path)

    def in_state(self, phase: int, extra: Message | None = None) -> NetFile:
        """Only the layers that the phase, level and stages include, without their rules."""
        net = copy_of(self.message)
        net.state.phase = phase
        if extra is not None:
            net.state.MergeFrom(extra)
        del net.layer[:]
        places = []
        for index, layer in enumerate(self.message.layer):
            if layer.include and layer.exclude:
                raise InputError(f"{self.where(index)}: has both include and exclude rules")
            matched = any(_meets(net.state, rule) for rule in layer.include or layer.exclude)
            if matched == bool(layer.include):
                net.layer.append(layer)
                del net.layer[-1].include[:], net.layer[-1].exclude[:]
                places.append(self.places[index])
        return NetFile(net, tuple(places), self.path)


def _meets(state: Message, rule: Message) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and not set(rule.not_stage) & set(state.stage)
    )


def parse(text: str, message: Message, path: Path | str) -> Message:
    try:
        return text_format.Parse(text, message)
    except text_format.ParseError as error:
        line = f", line {error.GetLine()}" if error.GetLine() else ""
        raise InputError(f"{path}{line}: {_explain(error, message)}") from error


def _explain(error: Exception, message: Message) -> str:
    text = re.sub(r"^\d+(:\d+)? : ", "", str(error))
    if field := _UNKNOWN_FIELD.search(text):
        known = getattr(pb, field[1]).DESCRIPTOR.fields_by_name
        return f"unknown field '{field[2]}'{suggest(field[2], known)}"
    if value := _UNKNOWN_VALUE.search(text):
        known = message.DESCRIPTOR.file.pool.FindEnumTypeByName(f"caffe.{value[1]}").values_by_name
        return f"unknown value {value[2]}{suggest(value[2], known)}"
    return text


def to_text(message: Message) -> str:
    return text_format.MessageToString(message, as_utf8=True)


def read_net(path: Path) -> NetFile:
    text = read_text(path, MAX_PROTOTXT_BYTES)
    return net_file(parse(text, pb.NetParameter(), path), path, _layer_lines(text))


def net_file(message: Message, path: Path, lines: list[int] | None = None) -> NetFile:
    net = upgrade_net(message, path)
    lines = lines or []
    # Legacy inputs become a first layer, which has no line of its own.
    places = [str(path)] * (len(net.layer) - len(lines)) + [f"{path}, line {n}" for n in lines]
    return NetFile(net, tuple(places), path)


def _layer_lines(text: str) -> list[int]:
    lines, line, depth = [], 1, 0
    for token in _TOKEN.findall(text):
        line += token == "\n"
        depth += (token in "{<") - (token in "}>")
        if depth == 0 and token in ("layer", "layers"):
            lines.append(line)
    return lines
