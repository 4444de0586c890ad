"""Puts our layers in the place of a net's own Data, ImageData or HDF5Data layers."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
from google.protobuf.message import DecodeError

from fedcaffe.config import feed
from fedcaffe.nets.caffemodel import blob_values
from fedcaffe.nets.legacy import TRANSFORM_FIELDS
from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.schema import TEST, TRAIN, Message, enum_name, pb
from fedcaffe.nets.solver import folders_around
from fedcaffe.nets.spec import require
from fedcaffe.nets.table import refuse_other_sections
from layers.data.batches import centre_of
from layers.loading.settings import InputError

_SECTIONS = {"Data": "data", "ImageData": "image_data", "HDF5Data": "hdf5_data"}
_PHASES = {TRAIN: "train", TEST: "test"}
_LARGEST_MEAN = 16_000

InPhase = Callable[[NetFile, int], NetFile]


def has_its_own(net: NetFile) -> bool:
    layers = net.message.layer
    is_ours = any(feed.is_ours(layer, feed.DATA) for layer in layers)
    return not is_ours and any(layer.type in _SECTIONS for layer in layers)


def with_our_layers(net: NetFile, in_phase: InPhase, poisons: bool) -> tuple[NetFile, list[str]]:
    """Each becomes a data layer, any poison layer, and a NormalizeLayer. Notices come second."""
    for index, layer in enumerate(net.message.layer):
        problem = "a run adds it to Caffe's data layers; remove it, and set layers.poison"
        require(not feed.is_ours(layer, feed.POISON), f"{net.where(index)}: {problem}")
    own = {phase: _data_layer(in_phase(net, phase), name) for phase, name in _PHASES.items()}
    splits = {_PHASES[phase]: _split(layer, net.path) for phase, (layer, _) in own.items()}
    placed, notices = [], []
    for phase, (layer, place) in own.items():
        try:
            added = list(_layers(layer, phase, splits, poisons, net.path))
        except InputError as error:
            raise InputError(f"{place}: layer '{layer.name}': {error}") from error
        placed += [(each, place) for each in added]
        if phase == TEST and layer.transform_param.mirror:
            notices.append("Test images are not mirrored, though Caffe would")
    for layer, place in zip(net.message.layer, net.places):
        if layer.type not in _SECTIONS:
            placed.append((layer, place))
    if splits["train"] == splits["test"]:
        notices.append("Both phases read the same source, so scores are on the training images")
    return net.with_layers(placed), notices


def _data_layer(net: NetFile, phase: str) -> tuple[Message, str]:
    found = [index for index, layer in enumerate(net.message.layer) if layer.type in _SECTIONS]
    require(len(found) == 1, f"{net.path}: needs one data layer to {phase} on, not {len(found)}")
    layer = net.message.layer[found[0]]
    section, transforms = _section(layer), ["transform"] * (layer.type != "HDF5Data")
    try:
        require(len(layer.top) == 2 and not layer.bottom, "needs two tops: inputs and labels")
        refuse_other_sections(layer, [_SECTIONS[layer.type], *transforms])
        for name in (field.name for field, _ in section.ListFields()):
            require(name not in TRANSFORM_FIELDS, f"Caffe reads {name} in transform_param only")
        is_leveldb = layer.type == "Data" and enum_name(section, "backend") != "LMDB"
        require(not is_leveldb, "LevelDB is not read; make the data with backend: LMDB")
    except InputError as error:
        raise InputError(f"{net.where(found[0])}: {error}") from error
    return layer, net.places[found[0]]


def _section(layer: Message) -> Message:
    return getattr(layer, f"{_SECTIONS[layer.type]}_param")


def _base_of(name: str, beside: Path) -> Path:
    """The folder that the relative path `name` starts from."""
    folders = folders_around(beside)
    return next((each for each in folders if (each / name).exists()), Path()).absolute()


def _split(layer: Message, net_path: Path) -> dict[str, Any]:
    section, transform = _section(layer), layer.transform_param
    base = _base_of(section.source, net_path)
    split = {"type": layer.type, "source": str(base / section.source)}
    if layer.type == "HDF5Data":
        return {**split, "prefix": os.path.join(base, ""), "tops": list(layer.top)}
    if layer.type == "ImageData":
        size = [section.new_height, section.new_width]
        split.update(prefix=os.path.join(base, section.root_folder), colour=section.is_color)
        return {**split, "size": size if any(size) else None}
    is_colour = transform.force_color  # Caffe 1.0 never reads `force_encoded_color`.
    return {**split, "colour": is_colour if is_colour or transform.force_gray else None}


def _layers(
    own: Message, phase: int, splits: dict[str, Any], poisons: bool, net_path: Path
) -> Iterator[Message]:
    def ours(name: str, kind: str, bottoms: list[str], tops: list[str], **settings: Any) -> Message:
        layer = pb.LayerParameter(name=name, type="Python", bottom=bottoms, top=tops)
        layer.include.add(phase=phase)
        layer.python_param.module, layer.python_param.layer = "layers", kind
        feed.write_param_str(layer, settings)
        return layer

    transform, (inputs, labels) = own.transform_param, own.top
    raw = [inputs if own.type == "HDF5Data" else f"{inputs}_before_normalizing", labels]
    clean = [f"clean_{top}" for top in own.top] if poisons else raw
    settings = {"batch_size": _section(own).batch_size, "crop_size": transform.crop_size}
    settings.update({"flip": transform.mirror} if phase == TRAIN else {})
    if phase == TRAIN and transform.mean_file and (transform.mirror or transform.crop_size):
        settings["mean"] = _in_pixels(_mean_image(transform, net_path), transform.mean_file)
    yield ours(own.name, feed.DATA, [], clean, caffe=splits, **settings)
    if poisons:
        yield ours("poison", feed.POISON, clean, raw, part=None)
    if own.type != "HDF5Data":
        require(transform.scale > 0, f"scale must be above 0, not {transform.scale:g}")
        mean = _mean(transform, net_path)
        std = float(f"{1 / 255 / transform.scale:.7g}")
        yield ours("normalize", feed.NORMALIZE, raw[:1], [inputs], mean=mean, std=std)


def _mean(transform: Message, net_path: Path) -> list[float]:
    """What is subtracted from an image that is cut from the centre, and not mirrored."""
    if not transform.mean_file:
        return _in_pixels(np.array(transform.mean_value or [0]), "mean_value")
    mean = _mean_image(transform, net_path)
    if transform.crop_size:
        mean = mean[centre_of(mean.shape[1:], [transform.crop_size] * 2)]
    return _in_pixels(mean, transform.mean_file)


def _in_pixels(mean: np.ndarray, name: str) -> list[float]:
    """Flat, and from 0 to 1."""
    require(
        0 < mean.size <= _LARGEST_MEAN,
        f"{name}: has {mean.size:,} values, and the limit is {_LARGEST_MEAN:,}; use mean_value",
    )
    return [float(f"{value / 255:.7g}") for value in mean.ravel().tolist()]


def _mean_image(transform: Message, net_path: Path) -> np.ndarray:
    require(not transform.mean_value, "give either mean_file or mean_value")
    path = _base_of(transform.mean_file, net_path) / transform.mean_file
    require(path.is_file(), f"its mean_file {transform.mean_file} is not there")
    try:
        mean = blob_values(pb.BlobProto.FromString(path.read_bytes()))
        mean = mean.reshape(mean.shape[-3:])
    except (DecodeError, ValueError) as error:
        raise InputError(f"{path}: cut off, or no BlobProto of one image ({error})") from error
    return mean
