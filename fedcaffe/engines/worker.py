"""A worker: one engine's backend, with the model's data and solvers kept between rounds."""

from __future__ import annotations

import random
import traceback
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from fedcaffe.engines import availability
from fedcaffe.engines.caffe.gradcam import Attention, attention
from fedcaffe.engines.caffe.probe import probe_layer
from fedcaffe.engines.tasks import Backend, Request, Task, Trained
from fedcaffe.errors import RunError
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.schema import pb
from fedcaffe.nets.spec import Spec
from fedcaffe.nets.workload import Workload
from layers.plugins import load_class, modules_from


class Worker:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._exits = ExitStack()
        self._opened = ExitStack()
        self._exits.callback(self._opened.close)
        self._backend: Backend
        if engine == "caffe":
            self._caffe = availability.real_caffe()
        else:
            self._caffe = import_module("fedcaffe.engines.pytorch.stand_in")
            self._caffe.install(force=True)
            self._devices = import_module("fedcaffe.engines.pytorch.devices")
            self._exits.enter_context(self._devices.one_thread())
        # Sums depend on how they are split among threads, so every task gets exactly one.
        self._exits.enter_context(threadpool_limits(1))

    def start(self) -> int:
        """The number of GPUs that PyTorch finds."""
        return int(self._devices.gpu_count()) if self._engine == "torch" else 0

    def versions(self) -> dict[str, str]:
        return {self._engine: str(import_module(self._engine).__version__)}

    def probe(self, layer: bytes, bottoms: Sequence[Shape], folders: Sequence[Path]) -> Spec:
        with modules_from(folders):
            return probe_layer(self._caffe, pb.LayerParameter.FromString(layer), bottoms)

    def use_folders(self, folders: Sequence[Path]) -> None:
        self._opened.close()
        self._opened.enter_context(modules_from(folders))

    def open(self, workload: Workload, gpu: int | None, stack: bool, sharers: int) -> None:
        """`sharers` is how many processes divide that GPU's memory."""
        self._workload = workload
        self._user_layers = workload.train.user_layers() + workload.test.user_layers()
        for node in self._user_layers:
            load_class(node.attrs["module"], node.attrs["layer"])
        if self._engine == "caffe":
            backend = import_module("fedcaffe.engines.caffe.backend")
            self._backend = backend.CaffeBackend(self._caffe, workload, gpu)
        else:
            backend = import_module("fedcaffe.engines.pytorch.backend")
            device = self._opened.enter_context(self._devices.selected(gpu, sharers))
            self._backend = backend.TorchBackend(workload, device, stack)
        self._opened.callback(self._backend.close)

    def load(self, weights: np.ndarray) -> None:
        self._backend.load(weights)

    def train_on_device(self, tasks: Sequence[Task]) -> Trained:
        """The torch engine's `train`, whose matrices may stay tensors."""
        backend: Any = self._backend
        return self.train(tasks) if self._user_layers else backend.train_on_device(tasks)

    def train(self, tasks: Sequence[Task]) -> Trained:
        if not self._user_layers:
            return self._backend.train(tasks)
        parts = []
        for task in tasks:
            with self._users_code(task.seed(self._workload.seed)):
                parts.append(self._backend.train([task]))
        return Trained.joined(parts, range(len(tasks)))

    def logits(self, request: Request) -> np.ndarray:
        if not self._user_layers:
            return self._backend.logits(request)
        with self._users_code(self._workload.seed):
            return self._backend.logits(request)

    def attention(self, weights: Path, images: np.ndarray, part: int | None) -> Attention | None:
        return attention(self._caffe, self._workload, weights, images, part)

    @contextmanager
    def _users_code(self, seed: int) -> Iterator[None]:
        """Seed the global generators that users' layers draw from, and name a layer that raises."""
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        except (Exception, SystemExit) as error:
            for frame, line in traceback.walk_tb(error.__traceback__):
                for node in self._user_layers:
                    if _is_instance_of(frame.f_locals.get("self"), node.attrs):
                        place = f"{frame.f_code.co_filename}, line {line}"
                        raise RunError(f"{node.where} raised {error!r} ({place})") from error
            raise

    def close(self) -> None:
        self._exits.close()


def _is_instance_of(candidate: Any, attrs: Any) -> bool:
    same_class = type(candidate).__name__ == attrs["layer"]
    return same_class and getattr(candidate, "param_str", None) == attrs["param_str"]
