"""The helpers of `caffe.io` that turn arrays into messages, and back."""

from __future__ import annotations

from typing import Iterable

import numpy as np

from fedcaffe.nets.schema import Message, pb

_OLD_AXES = ("num", "channels", "height", "width")


def blobproto_to_array(blob: Message, return_diff: bool = False) -> np.ndarray:
    is_old = any(map(blob.HasField, _OLD_AXES))
    shape = [getattr(blob, axis) for axis in _OLD_AXES] if is_old else list(blob.shape.dim)
    return np.array(blob.diff if return_diff else blob.data, np.float64).reshape(shape)


def array_to_blobproto(arr: np.ndarray, diff: np.ndarray | None = None) -> Message:
    gradients = [] if diff is None else _numbers(diff)
    return pb.BlobProto(shape={"dim": arr.shape}, data=_numbers(arr), diff=gradients)


def arraylist_to_blobprotovector_str(arraylist: Iterable[np.ndarray]) -> bytes:
    blobs = [array_to_blobproto(values) for values in arraylist]
    return bytes(pb.BlobProtoVector(blobs=blobs).SerializeToString())


def blobprotovector_str_to_arraylist(str: bytes) -> list[np.ndarray]:
    return [blobproto_to_array(blob) for blob in pb.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: np.ndarray, label: int | None = None) -> Message:
    if arr.ndim != 3:
        raise ValueError(f"a Datum holds (channels, height, width), not shape {arr.shape}")
    content = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": _numbers(arr)}
    return pb.Datum(**dict(zip(_OLD_AXES[1:], arr.shape)), **content, label=label)


def datum_to_array(datum: Message) -> np.ndarray:
    pixels = np.frombuffer(datum.data, np.uint8).copy()
    values = pixels if len(pixels) else np.array(datum.float_data, np.float64)
    return values.reshape(datum.channels, datum.height, datum.width)


def _numbers(values: np.ndarray) -> list[float]:
    return list(values.astype(np.float64).ravel().tolist())
