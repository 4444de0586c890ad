"""Maps between PyTorch state dicts and a net's blobs, by layer name."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

import numpy as np

from fedcaffe.engines.torch_files import is_safetensors, load_arrays
from fedcaffe.nets.caffemodel import Blobs
from fedcaffe.nets.weights import Layout
from layers.loading.settings import InputError

_SIGNATURES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
# What DataParallel and torch.compile put in names.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_STATISTICS = ("running_mean", "running_var")
_PARAMETERS = ("weight", "bias")


class Checkpoint(NamedTuple):
    state_dict: dict[str, np.ndarray]
    epoch: int | None
    rate: float | None


def is_checkpoint(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4).startswith(_SIGNATURES) or is_safetensors(path)


def read(path: Path) -> Checkpoint:
    """A state dict: bare, or beside others' values such as the DBA code's `epoch` and `lr`."""
    content = load_arrays(path)
    state = _state_dict(content, path)
    names = {key: _WRAPPERS.sub("", str(key)) for key in state}
    epoch, rate = (_number(content.get(key)) for key in ("epoch", "lr"))
    arrays = {names[key]: values for key, values in state.items()}
    return Checkpoint(arrays, None if epoch is None else int(epoch), rate)


def _is_state_dict(content: Any) -> bool:
    values = content.values() if isinstance(content, dict) else []
    return bool(values) and all(isinstance(value, np.ndarray) for value in values)


def _state_dict(content: Any, path: Path) -> dict[Any, np.ndarray]:
    if _is_state_dict(content):
        return dict(content)
    entries = content if isinstance(content, dict) else {}
    found = [key for key, value in entries.items() if _is_state_dict(value)]
    usual = [key for key in _CONTAINERS if key in found]
    if usual or len(found) == 1:
        return dict(entries[(usual or found)[0]])
    if found:
        raise InputError(f"{path}: holds several state dicts, {found}; save the one to start from")
    raise InputError(f"{path}: holds no state dict; save model.state_dict()")


def _number(value: Any) -> float | None:
    is_number = isinstance(value, (int, float, np.number, np.ndarray)) and np.size(value) == 1
    return float(np.ravel(value)[0]) if is_number and np.isfinite(value).all() else None


def _names(layout: Layout) -> Iterator[tuple[str, str, list[str]]]:
    """Each layer with its module and fields. A Scale after a BatchNorm belongs to that module."""
    before = ("", "")
    for name, layer in layout.layers.items():
        module = before[1] if (before[0], layer.type) == ("BatchNorm", "Scale") else name
        before = layer.type, name
        module = re.sub(r"^(layer\d+)_(\d+)_", r"\1.\2.", module)
        module = re.sub(r"(shortcut|downsample)_(\d+)$", r"\1.\2", module)
        fields = _STATISTICS if layer.type == "BatchNorm" else _PARAMETERS
        extra = [f"blob{index}" for index in range(2, len(layer.keys))]
        yield name, module, [*fields, *extra][: len(layer.keys)]


def _unwrapped(state: dict[str, np.ndarray], modules: set[str]) -> dict[str, np.ndarray]:
    """Drop the name of a module that only holds the net, such as Lightning's `model.`."""
    stored = {key.rpartition(".")[0] for key in state}
    prefixes = Counter(
        name[: -len(module)] for name in stored for module in modules if name.endswith(f".{module}")
    )
    if modules & stored or not prefixes:
        return state
    (prefix, count), *others = prefixes.most_common()
    if any(other == count for _, other in others):  # Two nets, such as a teacher and a student.
        return state
    return {key[len(prefix) :] if key.startswith(prefix) else key: state[key] for key in state}


def fitted(state: dict[str, np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    """`state` under a module's own `names`, whatever wrapped either of them."""
    own = {_WRAPPERS.sub("", name): name for name in names}
    state = _unwrapped(state, {name.rpartition(".")[0] for name in own})
    return {own.get(name, name): values for name, values in state.items()}


def to_blobs(state: dict[str, np.ndarray], layout: Layout) -> Blobs:
    blobs: Blobs = {}
    used = set()
    state = _unwrapped(state, {module for _, module, _ in _names(layout)})
    for name, module, fields in _names(layout):
        keys = [f"{module}.{field}" for field in fields]
        if all(key in state for key in keys):
            count = [np.ones(1, np.float32)] * (layout.layers[name].type == "BatchNorm")
            blobs[name] = [state[key] for key in keys] + count
            used.add(module)
    unused = {key.rpartition(".")[0] for key in state} - used
    return {**{module: [] for module in sorted(unused)}, **blobs}


def to_state_dict(weights: np.ndarray, layout: Layout) -> dict[str, np.ndarray]:
    state = {}
    for name, module, fields in _names(layout):
        for field, key in zip(fields, layout.layers[name].keys):
            state[f"{module}.{field}"] = layout.entries[key].of(weights)
        if layout.layers[name].type == "BatchNorm":
            state[f"{module}.num_batches_tracked"] = np.zeros((), np.int64)
    return state
