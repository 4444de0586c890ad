"""Trains and evaluates on pycaffe's own solvers and nets."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from fedcaffe.engines.caffe import inspection as inspecting
from fedcaffe.engines.caffe.probe import load_net
from fedcaffe.engines.caffe.solver import Solver, Variant, layer_states, write_weights
from fedcaffe.engines.tasks import Inspection, Request, Task, Trained
from fedcaffe.nets.graph import blob_name
from fedcaffe.nets.schema import TEST
from fedcaffe.nets.workload import Workload
from layers.data.batches import Source
from layers.user_code.layer_state import LayerState


class CaffeBackend:
    def __init__(self, caffe: Any, workload: Workload, gpu: int | None) -> None:
        self._caffe, self._workload, self._on_cpu = caffe, workload, gpu is None
        if gpu is None:
            caffe.set_mode_cpu()
        else:
            caffe.set_device(gpu)
            caffe.set_mode_gpu()
        self._scratch = tempfile.TemporaryDirectory(prefix="fedcaffe-")
        self._solvers: dict[Variant, Solver] = {}
        self._test_source = Source(workload.test.data, training=False)
        self._test_nets: dict[bool, Any] = {}
        self._layer_states: dict[bool, list[LayerState]] = {}

    def _solver(self, variant: Variant) -> Solver:
        if variant not in self._solvers:
            prefix = Path(self._scratch.name, f"solver{len(self._solvers)}")
            self._solvers[variant] = Solver(self._caffe, self._workload, variant, prefix)
            if self._on_cpu:
                self._solvers[variant].guard_max_pooling()
        return self._solvers[variant]

    def load(self, weights: np.ndarray) -> None:
        self._weights = weights
        self._test_net_is_current = False

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        self._test_net_is_current = False
        parts = []
        for task in tasks:
            solver = self._solver(Variant.of(task, self._workload.rule.iter_size))
            self._caffe.set_random_seed(task.seed(self._workload.seed))
            with np.errstate(all="ignore"):  # The server reports a participant that diverged.
                parts.append(solver.run(task, self._weights if task.start is None else task.start))
        return Trained.joined(parts, range(len(tasks)))

    def _test_net(self, backward: bool) -> Any:
        trainer, side = self._solver(Variant()).net, self._workload.test
        if backward not in self._test_nets:
            message = side.net_to_logits(() if backward else side.observers())
            message.force_backward = backward
            self._test_nets[backward] = load_net(self._caffe, message, TEST)
            self._test_nets[backward].share_with(trainer)
            self._layer_states[backward] = layer_states(self._test_nets[backward], side)
        for state in self._layer_states[backward]:
            state.restore()
        if not self._test_net_is_current:
            write_weights(trainer, self._workload.frozen, self._weights)
            self._test_net_is_current = True
        self._caffe.set_random_seed(self._workload.seed)
        return self._test_nets[backward]

    def inspect(self, inspection: Inspection) -> list[np.ndarray]:
        return inspecting.inspect(self._test_net(backward=True), self._workload.test, inspection)

    def logits(self, request: Request) -> np.ndarray:
        side, net = self._workload.test, self._test_net(backward=False)
        poison = net.layer_dict[side.poison_layer.name] if side.poison_layer else None
        if poison and request.poison:
            poison.set_settings(request.poison.drawing(request.trigger))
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

    def users_classes(self) -> Sequence[type]:
        return ()

    def close(self) -> None:
        for solver in self._solvers.values():
            vars(solver).clear()  # Caffe keeps the callback for ever, and would keep the net too.
        self._scratch.cleanup()
