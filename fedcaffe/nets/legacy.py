"""Upgrades V1 `layers` and net-level inputs to today's syntax, as Caffe does on loading."""

from __future__ import annotations

from pathlib import Path

from fedcaffe.nets.schema import Message, copy_of, enum_name, is_repeated, pb
from layers.loading.settings import InputError

TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
"""Those that a V1 data layer had in its own section."""

_IRREGULAR_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


def upgrade_net(stored: Message, path: Path) -> Message:
    if stored.layer and stored.layers:
        raise InputError(f"{path}: mixes 'layer' with the old 'layers' syntax; use one of them")
    net = copy_of(stored)
    for field in ("layer", "layers", "input", "input_shape", "input_dim"):
        net.ClearField(field)
    if stored.input_shape or stored.input_dim:
        net.layer.append(_input_layer(stored, path))
    net.layer.extend([*stored.layer, *map(_upgrade_layer, stored.layers)])
    for layer in net.layer:
        if layer.type.endswith("Loss") and not layer.top:
            layer.top.append(layer.name)
    return net


def _input_layer(stored: Message, path: Path) -> Message:
    layer = pb.LayerParameter(name="input", type="Input", top=stored.input)
    layer.input_param.shape.extend(stored.input_shape)
    for start in range(0, len(stored.input_dim), 4):
        layer.input_param.shape.add(dim=stored.input_dim[start : start + 4])
    if len(stored.input_dim) % 4 or len(layer.input_param.shape) != len(stored.input):
        raise InputError(f"{path}: each input needs one input_shape or exactly four input_dim")
    return layer


def _upgrade_layer(old: Message) -> Message:
    kind = enum_name(old, "type")
    layer = pb.LayerParameter(type=_IRREGULAR_TYPES.get(kind, kind.title().replace("_", "")))
    for field, value in old.ListFields():
        if field.name in _PARAM_FIELDS:
            for index, item in enumerate(value):
                spec = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(spec, _PARAM_FIELDS[field.name], item)
        elif field.name == "name":
            layer.name = value
        elif is_repeated(old, field.name):
            getattr(layer, field.name).extend(value)
        elif field.name != "type":
            getattr(layer, field.name).CopyFrom(value)
    for section in (layer.data_param, layer.image_data_param):
        for name in filter(section.HasField, TRANSFORM_FIELDS):
            setattr(layer.transform_param, name, getattr(section, name))
            section.ClearField(name)
    return layer
