"""Reads and writes PyTorch's files as NumPy arrays, importing PyTorch only when asked to."""

from __future__ import annotations

import argparse
import io
import pickle
import warnings
import zipfile
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping

import numpy as np
import safetensors.numpy

from layers.loading.settings import InputError

_SAFETENSORS_TYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    "BF16": "<u2",
    "BOOL": "?",
    "C64": "<c8",
}
_NEWEST_SAFE_PROTOCOL = 3


def _torch(path: Path) -> Any:
    if find_spec("torch") is None:
        raise InputError(
            f"{path}: PyTorch files need PyTorch. Where it is installed, `fedcaffe train` reads "
            "them, and `fedcaffe export` converts a run's model"
        )
    return import_module("torch")


def is_safetensors(path: Path) -> bool:
    """It starts with the length of its JSON header, in eight bytes."""
    with path.open("rb") as stream:
        start = stream.read(9)
    return start[4:] == b"\0\0\0\0{"


def _load_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        stored = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: a damaged safetensors file ({error})") from error
    arrays = {}
    for name, tensor in stored:
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise InputError(f"{path}: '{name}' is {tensor['dtype']}; save it as float32")
        values = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]])
        if tensor["dtype"] == "BF16":  # NumPy lacks it. It is the upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        kind = np.float32 if values.dtype.kind == "f" else values.dtype
        arrays[name] = values.astype(kind).reshape(tensor["shape"])
    return arrays


def _harmless_types() -> list[Any]:
    """What training scripts save beside the weights: their flags, and NumPy's numbers."""
    makers: list[Any] = [values.__reduce__()[0] for values in (np.float64(0), np.zeros(1))]
    as_numpy_1 = [(maker, f"numpy.core.multiarray.{maker.__name__}") for maker in makers]
    dtypes = [type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8", "u1", "u4")]
    return [argparse.Namespace, type(Path()), np.ndarray, np.dtype, *makers, *as_numpy_1, *dtypes]


def load_arrays(path: Path) -> Any:
    if is_safetensors(path):
        return _load_safetensors(path)
    torch = _torch(path)

    def converted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: converted(item) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        return (value.float() if value.is_floating_point() else value).detach().numpy()

    try:
        with torch.serialization.safe_globals(_harmless_types()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return converted(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        if (protocol := _pickle_protocol(path)) > _NEWEST_SAFE_PROTOCOL:
            raise InputError(
                f"{path}: was saved with pickle_protocol={protocol}, which PyTorch reads only in a "
                "way that can run code. Save its state dict again without that argument, or as "
                "safetensors"
            ) from error
        raise InputError(
            f"{path}: damaged, or holds more than tensors and numbers ({type(error).__name__}); "
            "save model.state_dict(), not the model"
        ) from error


def _pickle_protocol(path: Path) -> int:
    """That of a PyTorch file, or 0 if it is too damaged to tell."""
    with path.open("rb") as stream:
        start = stream.read(2)
    if start == b"PK":
        with suppress(zipfile.BadZipFile, StopIteration), zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            start = archive.read(name)[:2]
    return start[1] if len(start) == 2 and start[:1] == pickle.PROTO else 0


def serialized(arrays: Mapping[str, np.ndarray], path: Path) -> bytes:
    """A state dict, in the format that the file's name asks for."""
    if path.suffix == ".safetensors":
        return safetensors.numpy.save({key: np.array(arrays[key], order="C") for key in arrays})
    torch, stream = _torch(path), io.BytesIO()
    torch.save({key: torch.tensor(values) for key, values in arrays.items()}, stream)
    return stream.getvalue()
