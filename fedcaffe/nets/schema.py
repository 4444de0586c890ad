"""Caffe's protobuf messages, from the compact schema beside this file."""

from __future__ import annotations

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2

from layers.data.messages import message_classes

Message = Any
TRAIN, TEST = 0, 1

_FIELD = re.compile(r"(\d+):(\w+):([\w.]+)(\**)(?:=(.*))?")
_Field = descriptor_pb2.FieldDescriptorProto
# A packed float field has the wire format of bytes, which NumPy reads and writes at once.
_RAW_BLOB = "RawBlob: 5:data:bytes 8:double_data:bytes"


def _describe_file() -> descriptor_pb2.FileDescriptorProto:
    text = Path(__file__).with_name("schema.txt").read_text().replace("\n    ", " ")
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    definitions = dict(line.split(": ") for line in [*lines, _RAW_BLOB])
    file = descriptor_pb2.FileDescriptorProto(name="fedcaffe.proto", package="caffe")
    scopes: dict[str, Any] = {"": file}
    for head, body in definitions.items():
        if head.startswith("enum "):
            scope, _, name = head[len("enum ") :].rpartition(".")
            enum = scopes[scope].enum_type.add(name=name)
            for value, number in (item.split("=") for item in body.split()):
                enum.value.add(name=value, number=int(number))
            continue
        scopes[head] = file.message_type.add(name=head)
        for number, name, kind, stars, default in _FIELD.findall(body.replace(" ", "\n")):
            field = scopes[head].field.add(name=name, number=int(number))
            field.label = _Field.LABEL_REPEATED if stars else _Field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            else:
                field.type = _Field.TYPE_MESSAGE if kind in definitions else _Field.TYPE_ENUM
                field.type_name = f".caffe.{kind}"
            if stars == "**":
                field.options.packed = True
            if default:
                field.default_value = default
    return file


pb: Any = SimpleNamespace(**message_classes(_describe_file()))


def enum_name(message: Message, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def is_repeated(message: Message, field: str) -> bool:
    return hasattr(getattr(message, field), "extend")


def copy_of(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
