"""Reads and writes Caffe's weight files as {layer name: blobs}."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Dict, List, Mapping, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.schema import Message, pb
from layers.loading.settings import InputError

Blobs = Dict[str, List[np.ndarray]]

MAX_WEIGHTS_BYTES = 2**31 - 1
LEFT_OUT = np.zeros(0, np.float32)
"""In HDF5 files, a shared blob is stored only under the first layer that has it."""
_MAX_BLOBS = 1000
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def blob_values(blob: Message) -> np.ndarray:
    raw = pb.RawBlob.FromString(blob.SerializeToString())
    doubles = np.frombuffer(raw.double_data, "<f8")
    values = doubles if len(doubles) else np.frombuffer(raw.data, "<f4")
    legacy = (blob.num, blob.channels, blob.height, blob.width)
    return values.astype(np.float32).reshape(legacy if any(legacy) else tuple(blob.shape.dim))


def fill_blob(blob: Message, values: np.ndarray) -> None:
    blob.shape.dim.extend(values.shape)
    blob.MergeFromString(pb.RawBlob(data=np.asarray(values, "<f4").tobytes()).SerializeToString())


def fits(stored: Shape, wanted: Shape) -> bool:
    """Old files pad every shape to four axes with leading ones."""
    return stored in (wanted, (1,) * (4 - len(wanted)) + wanted)


def with_shared(arrays: Sequence[np.ndarray], shared: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """A layer's stored blobs, with `shared[index]` wherever the file leaves that one out."""
    padded = [*arrays, *[LEFT_OUT] * (max(shared, default=-1) + 1 - len(arrays))]
    return [shared.get(i, array) if array is LEFT_OUT else array for i, array in enumerate(padded)]


def read_blobs(path: Path) -> Blobs:
    try:
        if path.stat().st_size > MAX_WEIGHTS_BYTES:
            raise InputError(f"{path}: larger than Caffe's limit of 2 GiB")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    try:
        if content.startswith(_HDF5_SIGNATURE):
            return _read_hdf5(path)
        net = pb.NetParameter.FromString(content)
        layers = [layer for layer in (*net.layer, *net.layers) if layer.blobs]
        return {layer.name: [blob_values(blob) for blob in layer.blobs] for layer in layers}
    except (DecodeError, ValueError, OSError, KeyError) as error:
        raise InputError(f"{path}: truncated, or not a Caffe weights file ({error})") from error


def read_layer_types(path: Path) -> dict[str, str]:
    """By name, those of the layers in a binary file that `read_blobs` has read."""
    return {layer.name: layer.type for layer in pb.NetParameter.FromString(path.read_bytes()).layer}


def _read_hdf5(path: Path) -> Blobs:
    import h5py  # Slow to import, and rarely needed.

    blobs: Blobs = {}

    def collect(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            layer, _, index = name.rpartition("/")
            if 4 * math.prod(item.shape) > MAX_WEIGHTS_BYTES or int(index) >= _MAX_BLOBS:
                raise ValueError(f"'{name}' claims more than 2 GiB, or {_MAX_BLOBS} blobs")
            arrays = blobs.setdefault(layer, [])
            arrays += [LEFT_OUT] * (int(index) + 1 - len(arrays))
            arrays[int(index)] = np.array(item, np.float32)

    with h5py.File(path, "r") as file:
        file["data"].visititems(collect)
    return blobs


def write_hdf5(path: Path, blobs: Mapping[str, Sequence[np.ndarray]]) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        for name, arrays in blobs.items():
            for index, values in enumerate(arrays):
                file[f"data/{name}/{index}"] = values


def serialize(blobs: Mapping[str, Sequence[np.ndarray]], types: Mapping[str, str]) -> bytes:
    net = pb.NetParameter()
    for name, arrays in blobs.items():
        layer = net.layer.add(name=name, type=types[name])
        for values in arrays:
            fill_blob(layer.blobs.add(), values)
    return bytes(net.SerializeToString())
