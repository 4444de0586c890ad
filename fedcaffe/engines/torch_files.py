"""Reads and writes PyTorch's files as NumPy arrays, importing PyTorch only when asked to."""

from __future__ import annotations

import argparse
import io
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping

import numpy as np
import safetensors.numpy

from layers.settings import InputError

_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}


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
        arrays[name] = values.astype(np.float32).reshape(tensor["shape"])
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
        return value.detach().float().numpy() if isinstance(value, torch.Tensor) else value

    try:
        with torch.serialization.safe_globals(_harmless_types()):
            return converted(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise InputError(
            f"{path}: damaged, or holds more than tensors and numbers ({type(error).__name__}); "
            "save model.state_dict(), not the model"
        ) from error


def serialized(arrays: Mapping[str, np.ndarray], path: Path) -> bytes:
    """A state dict, in the format that the file's name asks for."""
    if path.suffix == ".safetensors":
        return safetensors.numpy.save(dict(arrays))
    torch, stream = _torch(path), io.BytesIO()
    torch.save({key: torch.tensor(values) for key, values in arrays.items()}, stream)
    return stream.getvalue()
