"""`caffe.Net`."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from fedcaffe.engines.pytorch.graph.blobs import Blob, python_layer
from fedcaffe.engines.pytorch.stand_in.builtin import BuiltinLayer
from fedcaffe.engines.pytorch.stand_in.splits import with_splits
from fedcaffe.nets import caffemodel
from fedcaffe.nets.fillers import Filler
from fedcaffe.nets.graph import Param, Params, loss_weights
from fedcaffe.nets.prototxt import NetFile, read_net
from fedcaffe.nets.schema import Message, pb
from fedcaffe.nets.spec import BlobSpec, require
from fedcaffe.nets.table import refuse_other_sections
from layers.loading.settings import InputError


@dataclass
class _Slot:
    message: Message
    layer: Any
    bottom: list[Blob]
    top: list[Blob]
    loss_weights: tuple[float, ...]
    keys: tuple[str, ...]
    runs_backward: bool = False
    propagate_down: Sequence[bool] = ()


def _filled(rows: np.ndarray, size: int) -> np.ndarray:
    return np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1))


class Net:
    """`Net(prototxt, phase, weights=...)`, or the older `Net(prototxt, weights, phase)`."""

    def __init__(
        self,
        network_file: str | NetFile,
        phase: Any,
        level: Any = 0,
        stages: Iterable[str] | None = None,
        weights: str | None = None,
    ) -> None:
        if isinstance(phase, str):
            weights, phase, level = phase, level, 0
        for file in (network_file, weights):
            if isinstance(file, (str, Path)) and not Path(file).is_file():
                raise RuntimeError(f"Could not open file {file}")
        if not isinstance(network_file, NetFile):
            written = read_net(Path(network_file))
            written.message.state.level = level
            network_file = written.in_state(phase, pb.NetState(stage=stages))
        self.blobs: OrderedDict[str, Blob] = OrderedDict()
        self._slots: list[_Slot] = []
        self._after_forward: list[Callable[[int], None]] = []
        self._params = Params()
        self._owned: dict[str, Blob] = {}
        for message, where in with_splits(network_file):
            self._add(message, where)
        self._plan_backward(network_file.message.force_backward)
        self._index()
        if weights is not None:
            self.copy_from(weights)

    def _add(self, message: Message, where: str) -> None:
        bottom = [self.blobs[name] for name in message.bottom]
        top = [self.blobs.setdefault(name, Blob()) for name in message.top]
        try:
            if message.type == "Python":
                refuse_other_sections(message, ["python"])
                param = message.python_param
                layer = python_layer(param.module, param.layer, param.param_str, message.phase)
            else:
                layer = BuiltinLayer(message)
            layer.setup(bottom, top)
            repeated = any(slot.keys and slot.message.name == message.name for slot in self._slots)
            require(not (repeated and layer.blobs), "two layers with weights have this name")
            layer.reshape(bottom, top)
            keys = self._params.add(
                message, [BlobSpec(blob.shape, Filler()) for blob in layer.blobs]
            )
            slot = _Slot(message, layer, bottom, top, loss_weights(message), keys)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        for key, blob in zip(keys, layer.blobs):
            owner = self._owned.setdefault(key, blob)
            blob.share_data(owner)
            blob.share_diff(owner)
        for blob, weight in zip(top, slot.loss_weights):
            if weight:
                blob.diff[...] = weight
        self._slots.append(slot)

    def _plan_backward(self, force: bool) -> None:
        """Gradients flow only between something that learns and a loss, unless forced."""
        above_params: set[str] = set()
        for slot in self._slots:
            learns = [bool(self._params.by_key[key].lr_mult) for key in slot.keys]
            if isinstance(slot.layer, BuiltinLayer):
                slot.layer.learns = [force or each for each in learns]
            flowing = [name in above_params for name in slot.message.bottom]
            slot.propagate_down = list(slot.message.propagate_down) or flowing
            slot.runs_backward = any(flowing) or any(learns)
            if slot.runs_backward:
                above_params.update(slot.message.top)
        flows_back: set[str] = set()
        for slot in reversed(self._slots):
            tops, is_loss = set(slot.message.top), any(slot.loss_weights)
            if not (is_loss or tops & flows_back):
                slot.runs_backward, slot.propagate_down = False, [False] * len(slot.bottom)
            flows_back.update(n for n, on in zip(slot.message.bottom, slot.propagate_down) if on)
        for slot in self._slots if force else ():
            label = 1 if slot.message.type == "SoftmaxWithLoss" else None
            slot.runs_backward = True
            slot.propagate_down = [index != label for index in range(len(slot.bottom))]

    def _index(self) -> None:
        named = [(slot.message.name, slot) for slot in self._slots]
        self._layer_names = [name for name, _ in named]
        self.layers = [slot.layer for slot in self._slots]
        self.layer_dict = OrderedDict((name, slot.layer) for name, slot in named)
        self.params = OrderedDict((name, slot.layer.blobs) for name, slot in named if slot.keys)
        self.top_names = OrderedDict((name, list(slot.message.top)) for name, slot in named)
        self.bottom_names = OrderedDict((name, list(slot.message.bottom)) for name, slot in named)
        self.blob_loss_weights: OrderedDict[str, float] = OrderedDict()
        self.inputs: list[str] = []
        unread: set[str] = set()
        for slot in self._slots:
            self.blob_loss_weights.update(zip(slot.message.top, slot.loss_weights))
            self.inputs += slot.message.top if slot.message.type == "Input" else []
            unread = unread - set(slot.message.bottom) | set(slot.message.top)
        self.outputs = sorted(unread)

    def learnable(self) -> list[tuple[Blob, Param]]:
        """Each blob that a solver updates, once, with its multipliers."""
        return [(blob, self._params.by_key[key]) for key, blob in self._owned.items()]

    def _between(self, first: str | None, last: str | None) -> list[_Slot]:
        start = None if first is None else self._layer_names.index(first)
        return self._slots[start : None if last is None else self._layer_names.index(last) + 1]

    def _assign(self, field: str, given: dict[str, np.ndarray], expected: list[str]) -> None:
        if given and set(given) != set(expected):
            raise ValueError(f"the arguments {sorted(given)} do not match the net's {expected}")
        for name, values in given.items():
            if values.shape[:1] != self.blobs[name].shape[:1]:
                raise ValueError(f"'{name}' is not batch sized")
            getattr(self.blobs[name], field)[...] = values

    def after_forward(self, callback: Callable[[int], None]) -> None:
        """Call back with each layer's index, once it has run."""
        self._after_forward.append(callback)

    def forward(
        self,
        blobs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: np.ndarray,
    ) -> dict[str, np.ndarray]:
        self._assign("data", inputs, self.inputs)
        for slot in self._between(start, end):
            slot.layer.reshape(slot.bottom, slot.top)
            slot.layer.forward(slot.bottom, slot.top)
            for callback in self._after_forward:
                callback(self.layers.index(slot.layer))
        names = self.outputs if end is None else self.top_names[end]
        return {name: self.blobs[name].data for name in [*names, *(blobs or [])]}

    def forward_all(
        self, blobs: Sequence[str] | None = None, **inputs: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Any number of inputs, in batches of the net's size. Zeros fill up the last one."""
        count, size = len(next(iter(inputs.values()))), next(iter(self.blobs.values())).shape[0]
        results = []
        for start in range(0, count, size):
            batch = {
                name: _filled(rows[start : start + size], size) for name, rows in inputs.items()
            }
            tops = self.forward(blobs, None, None, **batch)
            results.append({name: top.copy() for name, top in tops.items()})
        names = results[0] if results else [*self.outputs, *(blobs or [])]
        return {
            name: np.array([row for result in results for row in result[name]][:count])
            for name in names
        }

    def backward(
        self,
        diffs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: np.ndarray,
    ) -> dict[str, np.ndarray]:
        self._assign("diff", outputs, self.outputs)
        for slot in reversed(self._between(end, start)):
            if slot.runs_backward and (slot.bottom or slot.keys or slot.message.type == "Python"):
                slot.layer.backward(slot.top, slot.propagate_down, slot.bottom)
        names = self.inputs if end is None else self.bottom_names[end]
        return {name: self.blobs[name].diff for name in [*names, *(diffs or [])]}

    def reshape(self) -> None:
        for slot in self._slots:
            slot.layer.reshape(slot.bottom, slot.top)

    def clear_param_diffs(self) -> None:
        for blob in self._owned.values():
            blob.diff[...] = 0

    def _require_fit(self, name: str, shapes: Sequence[tuple[int, ...]]) -> None:
        own = [blob.shape for blob in self.params[name]]
        fits = len(own) == len(shapes) and all(map(caffemodel.fits, shapes, own))
        require(fits, f"layer '{name}' has blobs {own}, and the source has {list(shapes)}")

    def share_with(self, other: Net) -> None:
        for name in self.params.keys() & other.params.keys():
            self._require_fit(name, [blob.shape for blob in other.params[name]])
            for blob, source in zip(self.params[name], other.params[name]):
                blob.share_data(source)

    def copy_from(self, path: str) -> None:
        keys = {slot.message.name: slot.keys for slot in self._slots}
        for name, stored in caffemodel.read_blobs(Path(path)).items():
            if name in self.params:
                pairs = enumerate(zip(keys[name], self.params[name]))
                shared = {i: blob.data for i, (key, blob) in pairs if key != f"{name}/{i}"}
                arrays = caffemodel.with_shared(stored, shared)
                self._require_fit(name, [values.shape for values in arrays])
                for blob, values in zip(self.params[name], arrays):
                    blob.data[...] = values.reshape(blob.shape)

    load_hdf5 = copy_from

    def _arrays(self) -> caffemodel.Blobs:
        return {name: [blob.data for blob in blobs] for name, blobs in self.params.items()}

    def save(self, path: str) -> None:
        types = {name: layer.type for name, layer in self.layer_dict.items()}
        Path(path).write_bytes(caffemodel.serialize(self._arrays(), types))

    def save_hdf5(self, path: str) -> None:
        caffemodel.write_hdf5(Path(path), self._arrays())
