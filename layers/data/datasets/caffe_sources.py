"""What Caffe's own data layers read: LMDB databases, lists of images, and lists of HDF5 files."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable, Iterator, Literal, Optional, Tuple

import numpy as np
from google.protobuf import descriptor_pb2
from google.protobuf.message import DecodeError
from pydantic import PositiveInt

from layers.data.datasets.arrays import Found, Size, SplitArrays, as_labels, claimed_bytes
from layers.data.datasets.opencv_images import decoded
from layers.data.messages import message_classes
from layers.loading.settings import InputError, Settings, suggest
from layers.loading.yaml_text import read_text

_MAX_LIST_BYTES = 2**28
_DATUM = "channels:int32 height:int32 width:int32 data:bytes label:int32 floats:float encoded:bool"

_Item = Tuple[object, np.ndarray, int]
"""Where an image is, its values, and its label."""


class Split(Settings):
    type: Literal["Data", "ImageData", "HDF5Data"]
    source: str
    prefix: str = ""
    """What comes before each relative path in a list."""
    colour: Optional[bool] = None
    """Whether images are decoded to three channels or to one. By default, as they are stored."""
    size: Optional[Tuple[PositiveInt, PositiveInt]] = None
    tops: Tuple[str, str] = ("data", "label")


class Splits(Settings):
    train: Split
    test: Split


def find(splits: Splits) -> Found:
    def decode(resize: Size) -> SplitArrays:
        return SplitArrays(*_read(splits.train), *_read(splits.test))

    files = [file for split in (splits.train, splits.test) for file in _files(split)]
    return Found(Path(splits.train.source), files, decode, splits.model_dump_json())


def _files(split: Split) -> list[Path]:
    source = Path(split.source)
    files = [source / "data.mdb"] if split.type == "Data" else [source]
    if split.type != "Data" and source.is_file():
        files += [file for file, _ in _listed(split)]
    for file in (file for file in files if not file.is_file()):
        raise InputError(
            f"{file}: is not there. Make it as for Caffe, or give the data layer a dataset by name"
        )
    return files


def _listed(split: Split) -> Iterator[tuple[Path, int]]:
    for number, line in enumerate(read_text(Path(split.source), _MAX_LIST_BYTES).splitlines(), 1):
        words = line.strip().rsplit(None, 1) if split.type == "ImageData" else [line.strip(), "0"]
        if not line.strip():
            continue
        if len(words) < 2 or not words[1].isdecimal():
            raise InputError(f"{split.source}: line {number} must be a path and a label from 0")
        yield (
            Path(words[0] if Path(words[0]).is_absolute() else split.prefix + words[0]),
            int(words[1]),
        )


def _read(split: Split) -> tuple[np.ndarray, np.ndarray]:
    if split.type == "HDF5Data":
        return _from_hdf5(split)
    if split.type == "Data":
        return _stacked(split, _from_lmdb(split))
    return _stacked(split, _from_list(split))


def _from_list(split: Split) -> Iterator[_Item]:
    for file, label in _listed(split):
        yield file, decoded(file.read_bytes(), file, split.colour is not False, split.size), label


def _stacked(split: Split, items: Iterable[_Item]) -> tuple[np.ndarray, np.ndarray]:
    images: list[np.ndarray] = []
    labels = []
    for where, image, label in items:
        if images and (image.shape, image.dtype) != (images[0].shape, images[0].dtype):
            raise InputError(f"{where}: is {image.shape}, and the first image {images[0].shape}")
        claimed_bytes(split.source, (len(images) + 1, *image.shape), image.itemsize)
        images.append(image)
        labels.append(label)
    return np.array(images), np.array(labels)


def _datum_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="datum.proto", package="caffe")
    message, kinds = file.message_type.add(name="Datum"), descriptor_pb2.FieldDescriptorProto
    for number, (name, kind) in enumerate((each.split(":") for each in _DATUM.split()), 1):
        label = kinds.LABEL_REPEATED if name == "floats" else kinds.LABEL_OPTIONAL
        message.field.add(
            name=name, number=number, label=label, type=kinds.Type.Value(f"TYPE_{kind.upper()}")
        )
    return message_classes(file)["Datum"]


def _from_lmdb(split: Split) -> Iterator[_Item]:
    import lmdb

    parse = _datum_class().FromString
    try:
        with lmdb.open(split.source, readonly=True, lock=False) as database:
            # It is mapped, so reading past its end would kill the process.
            needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            if Path(split.source, "data.mdb").stat().st_size < needed:
                raise ValueError("it is shorter than its pages")
            with database.begin() as reading:
                for key, content in reading.cursor():
                    datum = parse(content)
                    where = f"{split.source}: {key!r}"
                    yield where, _values(datum, split, where), datum.label
    except InputError:
        raise
    except (lmdb.Error, DecodeError, OSError, ValueError) as error:
        raise InputError(f"{split.source}: cut off, or no LMDB of Datums ({error})") from error


def _values(datum: Any, split: Split, where: str) -> np.ndarray:
    if datum.encoded:
        return decoded(datum.data, where, split.colour)
    if split.colour is not None:
        raise ValueError("force_color and force_gray are for encoded images")
    # Floats are on the scale of pixels, as the layer's mean and scale are.
    values = np.frombuffer(datum.data, np.uint8) if datum.data else np.float32(datum.floats) / 255
    return np.reshape(values, (datum.channels, datum.height, datum.width))


def _from_hdf5(split: Split) -> tuple[np.ndarray, np.ndarray]:
    import h5py

    inputs: list[np.ndarray] = []
    labels = []
    for file, _ in _listed(split):
        try:
            with h5py.File(file, "r") as stored:
                for name in (name for name in split.tops if name not in stored):
                    raise ValueError(f"it has no '{name}'{suggest(name, stored)}")
                own, own_labels = (stored[name] for name in split.tops)
                claimed_bytes("it", own.shape, 4)
                if own.ndim < 2 or (inputs and own.shape[1:] != inputs[0].shape[1:]):
                    raise ValueError(f"its inputs have shape {own.shape}")
                inputs.append(np.asarray(own, np.float32))
                labels.append(as_labels("it", np.asarray(own_labels)))
        except (OSError, ValueError) as error:
            raise InputError(f"{file}: cannot be read as the layer's tops ({error})") from error
    if not inputs:
        raise InputError(f"{split.source}: lists no files")
    return np.concatenate(inputs), np.concatenate(labels)
