"""Trains and evaluates on pycaffe's own solvers and nets."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from fedcaffe.engines.caffe.probe import load_net
from fedcaffe.engines.tasks import RATE_DROP, Request, Task, Trained
from fedcaffe.nets.caffemodel import blob_values, fill_blob
from fedcaffe.nets.graph import blob_name
from fedcaffe.nets.logits import predictions
from fedcaffe.nets.prototxt import parse, to_text
from fedcaffe.nets.schema import TEST, pb
from fedcaffe.nets.weights import Layout
from fedcaffe.nets.workload import Workload
from layers.batches import Source

_DRIVERS_FIELDS = (
    "test_iter test_interval test_state train_state snapshot snapshot_format snapshot_diff "
    "random_seed display debug_info average_loss"
).split()


def write_weights(net: Any, layout: Layout, weights: np.ndarray) -> None:
    for name, arrays in layout.to_blobs(weights).items():
        for blob, values in zip(net.params[name], arrays):
            blob.data[...] = values


def read_weights(net: Any, layout: Layout) -> np.ndarray:
    blobs = {name: [blob.data for blob in net.params[name]] for name in layout.layers}
    return layout.from_blobs(blobs, "the net")


class _Diverged(Exception):
    pass


class _Solver:
    """One solver for many tasks: Caffe never frees a Python layer, and is slow to build a net."""

    def __init__(
        self, caffe: Any, workload: Workload, rate: float | None, uneven: bool, prefix: Path
    ) -> None:
        """Caffe's `iter_size` is fixed, so `uneven` steps are summed, clipped and averaged here."""
        self._workload, self._prefix, self._uneven = workload, prefix, uneven
        settings = parse(workload.solver_text, pb.SolverParameter(), "the solver")
        for field in _DRIVERS_FIELDS:
            settings.ClearField(field)
        parse(workload.train.text, settings.net_param, "the net")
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
        fresh = pb.SolverState.FromString(self._snapshot().read_bytes())
        fresh.ClearField("learned_net")
        self._fresh_state = prefix.with_suffix(".fresh")
        self._fresh_state.write_bytes(fresh.SerializeToString())
        self._remove_snapshot()
        layout = workload.layout
        self._learned = {
            key: (layout.entries[key], blob)
            for name, layer in layout.layers.items()
            for key, blob in zip(layer.keys, self.net.params[name])
            if layout.entries[key].role == "parameter"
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
        state = pb.SolverState.FromString(path.read_bytes())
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
        side, layout = self._workload.train, self._workload.layout
        self._task, self._start = task, weights[: layout.parameters]
        self._summed = np.zeros_like(weights)
        self.solver.restore(str(self._fresh_state))
        write_weights(self.net, layout, weights)
        self.net.layer_dict[side.data_layer.name].set_participant(task.participant, task.round)
        if side.poison_layer:
            self.net.layer_dict[side.poison_layer.name].set_part(task.part)
        trace = np.full((task.steps, 3), (np.nan, 0, 1))
        try:
            for step, passes in enumerate(task.passes(self._workload.rule.iter_size)):
                self._passes = passes
                self._step(task, step)
                trace[step] = self._last_batch()
            update = read_weights(self.net, layout) - weights
        except _Diverged:
            update = np.full_like(weights, np.nan)
        return Trained(update[None], self._summed[None] if task.gradients else None, [trace])

    def _step(self, task: Task, step: int) -> None:
        if task.schedule and step in task.schedule.drops:
            factor = task.schedule.momentum_factor(step, self._workload.rule)
            self._set_stage(task.schedule.stage(step), factor)
        self.solver.step(1)
        if task.hook:
            update = self._gather("data") - self._start
            task.hook.project(update)
            self._scatter("data", self._start + update)

    def _last_batch(self) -> tuple[float, int, int]:
        side, blobs = self._workload.train, self.net.blobs
        losses = side.graph.losses().items()
        loss = sum(weight * blobs[blob_name(value)].data.sum() for value, weight in losses)
        labels = blobs[blob_name(side.labels)].data.ravel()
        logits = blobs[blob_name(side.logits)].data.reshape(len(labels), -1)
        return loss, (predictions(logits) == labels).sum(), len(labels)


class CaffeBackend:
    def __init__(self, caffe: Any, workload: Workload, gpu: int | None) -> None:
        self._caffe, self._workload, self._on_cpu = caffe, workload, gpu is None
        if gpu is None:
            caffe.set_mode_cpu()
        else:
            caffe.set_device(gpu)
            caffe.set_mode_gpu()
        self._scratch = tempfile.TemporaryDirectory(prefix="fedcaffe-")
        self._solvers: dict[tuple[float | None, bool], _Solver] = {}
        self._test_source = Source(workload.test.data, training=False)
        self._test_net: Any = None

    def _solver(self, rate: float | None, uneven: bool = False) -> _Solver:
        key = rate, uneven
        if key not in self._solvers:
            prefix = Path(self._scratch.name, f"solver{len(self._solvers)}")
            self._solvers[key] = _Solver(self._caffe, self._workload, rate, uneven, prefix)
            if self._on_cpu:
                self._solvers[key].guard_max_pooling()
        return self._solvers[key]

    def load(self, weights: np.ndarray) -> None:
        self._weights = weights
        self._test_net_is_current = False

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        self._test_net_is_current = False
        parts = []
        for task in tasks:
            iter_size = self._workload.rule.iter_size
            uneven = min(task.passes(iter_size)) < iter_size
            solver = self._solver(task.schedule.rate if task.schedule else None, uneven)
            self._caffe.set_random_seed(task.seed(self._workload.seed))
            with np.errstate(all="ignore"):  # The server reports a participant that diverged.
                parts.append(solver.run(task, self._weights if task.start is None else task.start))
        return Trained.joined(parts, range(len(tasks)))

    def _current_test_net(self) -> Any:
        trainer, side = self._solver(None).net, self._workload.test
        if self._test_net is None:
            self._test_net = load_net(self._caffe, side.net_to_logits(side.observers()), TEST)
            self._test_net.share_with(trainer)
        if not self._test_net_is_current:
            write_weights(trainer, self._workload.layout, self._weights)
            self._test_net_is_current = True
        return self._test_net

    def logits(self, request: Request) -> np.ndarray:
        side, net = self._workload.test, self._current_test_net()
        self._caffe.set_random_seed(self._workload.seed)
        poison = net.layer_dict[side.poison_layer.name] if side.poison_layer else None
        if poison and request.poison:
            poison.set_settings(request.poison)
        logits = np.empty((len(request.parts), len(request.images), side.classes), np.float32)
        for start in range(0, len(request.images), side.data.batch_size):
            rows = slice(start, start + side.data.batch_size)
            images = request.images[rows]
            labels = np.zeros(len(images))
            if images.ndim == 1:
                images, labels = self._test_source.pixels(images), self._test_source.labels[images]
            for index, part in enumerate(request.parts):
                net.layer_dict[side.data_layer.name].feed(images, labels)
                if poison:
                    poison.set_part(part)
                net.forward()
                scores = net.blobs[blob_name(side.logits)].data
                logits[index, rows] = scores.reshape(len(images), -1)
        return logits

    def close(self) -> None:
        for solver in self._solvers.values():
            vars(solver).clear()  # Caffe keeps the callback for ever, and would keep the net too.
        self._scratch.cleanup()
