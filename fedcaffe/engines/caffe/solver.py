"""Local training on one of pycaffe's own solvers."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcaffe.engines.tasks import RATE_DROP, Task, Trained
from fedcaffe.nets.caffemodel import blob_values, fill_blob
from fedcaffe.nets.graph import blob_name
from fedcaffe.nets.logits import predictions
from fedcaffe.nets.prototxt import parse, to_text
from fedcaffe.nets.schema import Message, pb
from fedcaffe.nets.subsets import Frozen
from fedcaffe.nets.workload import PhaseNet, Workload
from layers.user_code.layer_state import LayerState
from layers.user_code.reads import listening

_EXTRA_LOSS = "the loss of a Training"
_DRIVERS_FIELDS = (
    "test_iter test_interval test_state train_state snapshot snapshot_format snapshot_diff "
    "random_seed display debug_info average_loss"
).split()


def write_weights(net: Any, frozen: Frozen, weights: np.ndarray) -> None:
    for name, arrays in frozen.whole.to_blobs(frozen.tensors(weights)).items():
        for blob, values in zip(net.params[name], arrays):
            blob.data[...] = values


def read_weights(net: Any, frozen: Frozen) -> np.ndarray:
    blobs = {name: [blob.data for blob in net.params[name]] for name in frozen.whole.layers}
    return frozen.taken_from(frozen.whole.from_blobs(blobs, "the net"))


def layer_states(net: Any, side: PhaseNet) -> list[LayerState]:
    names = [node.name for node in side.acting_layers() if node.name in net.layer_dict]
    return [LayerState(net.layer_dict[name]) for name in names]


def _freeze_statistics(net: Message) -> None:
    """Caffe does this to a net that it reads from a file, and aborts on one inside a solver."""
    for layer in net.layer:
        for blob in layer.param if layer.type == "BatchNorm" else ():
            blob.lr_mult = 0


def _add_extra_loss(net: Message, side: PhaseNet, taps: tuple[str, ...]) -> None:
    bottoms = [blob_name(value) for value in (*map(side.value_of, taps), side.labels)]
    layer = net.layer.add(name=_EXTRA_LOSS, type="Python", bottom=bottoms, top=[_EXTRA_LOSS])
    layer.loss_weight.append(1)
    layer.python_param.module = "fedcaffe.engines.caffe.extra_loss"
    layer.python_param.layer = "ExtraLoss"


def _mute_losses(net: Message, side: PhaseNet) -> None:
    weighted = {node.name for node in side.graph.nodes if any(node.loss_weights)}
    for layer in (layer for layer in net.layer if layer.name in weighted):
        layer.loss_weight[:] = [0] * len(layer.top)


class _Diverged(Exception):
    pass


class Variant(NamedTuple):
    """What a solver cannot change once it is built."""

    rate: float | None = None
    uneven: bool = False
    """Caffe's `iter_size` is fixed, so such steps are summed, clipped and averaged by us."""
    taps: tuple[str, ...] = ()
    replaces_loss: bool = False

    @classmethod
    def of(cls, task: Task, iter_size: int) -> Variant:
        rate = task.schedule.rate if task.schedule else None
        return cls(rate, min(task.passes(iter_size)) < iter_size, task.taps, task.replaces_loss)


class Solver:
    """One solver for many tasks: Caffe never frees a Python layer, and is slow to build a net."""

    def __init__(self, caffe: Any, workload: Workload, variant: Variant, prefix: Path) -> None:
        rate, uneven, taps, replaces_loss = variant
        self._workload, self._prefix, self._uneven = workload, prefix, uneven
        self._draws_its_own = True
        settings = parse(workload.solver_text, pb.SolverParameter(), "the solver")
        for field in _DRIVERS_FIELDS:
            settings.ClearField(field)
        parse(workload.train.text, settings.net_param, "the net")
        _freeze_statistics(settings.net_param)
        if replaces_loss:
            _mute_losses(settings.net_param, workload.train)
        if taps:
            _add_extra_loss(settings.net_param, workload.train, taps)
        settings.snapshot_prefix = str(prefix)
        if uneven:
            settings.iter_size, settings.clip_gradients = 1, -1
        if rate is not None:
            # No milestones: they differ by participant, so `_set_stage` moves the rate.
            del settings.stepvalue[:]
            settings.base_lr, settings.lr_policy, settings.gamma = rate, "multistep", RATE_DROP
        path = prefix.with_suffix(".prototxt")
        path.write_text(to_text(settings), encoding="utf-8")
        self.solver = caffe.get_solver(str(path))
        self.net = self.solver.net
        self._layer_states = layer_states(self.net, workload.train)
        fresh = _read_state(self._snapshot())
        fresh.ClearField("learned_net")
        self._fresh_state = prefix.with_suffix(".fresh")
        self._fresh_state.write_bytes(fresh.SerializeToString())
        self._remove_snapshot()
        layout = workload.layout
        self._learned = {
            key: (layout.entries[key], blob)
            for name, layer in workload.frozen.whole.layers.items()
            for key, blob in zip(layer.keys, self.net.params[name])
            if key in layout.entries and layout.entries[key].role == "parameter"
        }.values()
        self.solver.add_callback(self._on_start, self._on_gradients)

    def guard_max_pooling(self) -> None:
        """On the CPU, a window of NaNs has its maximum at index -1, and backward writes there."""
        pools = [
            node for node in self._workload.train.graph.nodes if node.attrs.get("method") == "MAX"
        ]
        order = list(self.net.layer_dict)
        self._pool_tops = {order.index(node.name): blob_name(node.outputs[0]) for node in pools}
        self.net.after_forward(self._after_layer)

    def _after_layer(self, index: int) -> None:
        top = self._pool_tops.get(index)
        if top and self.net.blobs[top].data.min() == np.finfo(np.float32).min:
            raise _Diverged

    def _snapshot(self) -> Path:
        self.solver.snapshot()
        return Path(f"{self._prefix}_iter_{self.solver.iter}.solverstate")

    def _remove_snapshot(self) -> None:
        for file in self._prefix.parent.glob(f"{self._prefix.name}_iter_*"):
            file.unlink()

    def _set_stage(self, stage: int, momentum_factor: float) -> None:
        """Pycaffe can set neither a rate nor the momentum, but a restored state can."""
        path = self._snapshot()
        state = _read_state(path)
        state.current_step = stage
        for blob in state.history:
            values = blob_values(blob) * np.float32(momentum_factor)
            blob.Clear()
            fill_blob(blob, values)
        path.write_bytes(state.SerializeToString())
        self.solver.restore(str(path))
        self._remove_snapshot()

    def _gather(self, field: str) -> np.ndarray:
        return np.concatenate([getattr(blob, field).ravel() for _, blob in self._learned])

    def _scatter(self, field: str, vector: np.ndarray) -> None:
        for entry, blob in self._learned:
            getattr(blob, field)[...] = entry.of(vector)

    def _on_start(self) -> None:
        for _ in range(self._passes - 1 if self._uneven else 0):
            self.net.forward()
            self.net.backward()

    def _on_gradients(self) -> None:
        task, passes = self._task, self._passes
        if not (task.hook or task.gradients or self._uneven):
            return
        gradient = self._gather("diff") / passes
        if task.hook:
            task.hook.adjust(gradient, self._gather("data") - self._start)
        self._summed[: len(gradient)] += gradient
        if self._uneven:
            bound, length = self._workload.rule.clip_gradients, np.linalg.norm(gradient) * passes
            self._scatter("diff", gradient * (bound / length if 0 <= bound < length else 1))
        elif task.hook:
            self._scatter("diff", gradient * passes)

    def run(self, task: Task, weights: np.ndarray) -> Trained:
        layout, frozen = self._workload.layout, self._workload.frozen
        self._task, self._start = task, weights[: layout.parameters]
        self._summed = np.zeros_like(weights)
        self.solver.restore(str(self._fresh_state))
        write_weights(self.net, frozen, weights)
        self._set_layers(task)
        trace = np.full((task.steps, 3), (np.nan, 0, 1))
        try:
            for step, passes in enumerate(task.passes(self._workload.rule.iter_size)):
                self._passes = passes
                self._step(task, step)
                trace[step] = self._last_batch()
            update = read_weights(self.net, frozen) - weights
        except _Diverged:
            update = np.full_like(weights, np.nan)
        return Trained(update[None], self._summed[None] if task.gradients else None, [trace])

    def _set_layers(self, task: Task) -> None:
        side, settings, layers = self._workload.train, self._workload.poison, self.net.layer_dict
        for state in self._layer_states:
            state.restore()
        layers[side.data_layer.name].set_participant(
            task.participant, task.round, task.training_set
        )
        poison = layers[side.poison_layer.name] if side.poison_layer else None
        if poison and settings:
            if task.trigger or not self._draws_its_own:
                poison.set_settings(settings.drawing(task.trigger))
            self._draws_its_own = task.trigger is None
            poison.set_part(task.part)
        if task.taps:
            layers[_EXTRA_LOSS].use(task.hook, poison)

    def _step(self, task: Task, step: int) -> None:
        if task.schedule and step in task.schedule.drops:
            factor = task.schedule.momentum_factor(step, self._workload.rule)
            self._set_stage(task.schedule.stage(step), factor)
        self.solver.step(1)
        if task.rate_factor != 1:
            # Every solver's step, left in `diff`, is in proportion to its rate.
            for _, blob in self._learned:
                blob.data[...] += np.float32(1 - task.rate_factor) * blob.diff
        if task.hook:
            update = self._gather("data") - self._start
            task.hook.project(update)
            self._scatter("data", self._start + update)

    def _last_batch(self) -> tuple[float, int, int]:
        side, blobs = self._workload.train, self.net.blobs
        losses = () if self._task.replaces_loss else side.graph.losses().items()
        loss = sum(weight * blobs[blob_name(value)].data.sum() for value, weight in losses)
        loss += blobs[_EXTRA_LOSS].data.sum() if self._task.taps else 0
        labels = blobs[blob_name(side.labels)].data.ravel()
        logits = blobs[blob_name(side.logits)].data.reshape(len(labels), -1)
        return loss, (predictions(logits) == labels).sum(), len(labels)


def _read_state(path: Path) -> Any:
    with listening(None):  # A plug-in may have asked for this training, and the file is not its.
        return pb.SolverState.FromString(path.read_bytes())
