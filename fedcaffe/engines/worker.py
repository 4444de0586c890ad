"""A worker: one engine's backend, with the workload's data and solvers kept between rounds."""

from __future__ import annotations

import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Collection, Iterator, NamedTuple, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from fedcaffe.engines.caffe.probe import probe_layer
from fedcaffe.engines.kind import EngineKind, Place
from fedcaffe.engines.tasks import Backend, Inspection, Request, Task, Trained
from fedcaffe.errors import RunError
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.schema import pb
from fedcaffe.nets.spec import Spec
from fedcaffe.nets.workload import Workload
from layers.draws import following
from layers.loading.plugins import is_built_in, load_class
from layers.poisoning.poison import Poisoner, PoisonSettings
from layers.user_code.hidden_state import Findings, Watch
from layers.user_code.reads import Reads
from layers.user_code.study import UserCode, active_code


class Habits(NamedTuple):
    """What the user's code has done in one worker, beside its job."""

    reads: Reads
    findings: Findings


class Worker:
    def __init__(self, kind: EngineKind) -> None:
        self._kind = kind
        self._exits, self._code, self._opened = ExitStack(), ExitStack(), ExitStack()
        self._exits.callback(self._code.close)
        self._exits.callback(self._opened.close)
        self._backend: Backend
        self._models: dict[int, np.ndarray] = {}
        self._caffe = kind.start(self._exits)
        # Sums depend on how they are split among threads, so every task gets exactly one.
        self._exits.enter_context(threadpool_limits(1))

    def start(self) -> int:
        """The number of GPUs that it finds."""
        return self._kind.count_gpus()

    def versions(self) -> dict[str, str]:
        return {self._kind.name: self._kind.version()}

    def probe(self, layer: bytes, bottoms: Sequence[Shape], code: UserCode) -> Spec:
        with code, self._kind.isolated(), following(0):
            return probe_layer(self._caffe, pb.LayerParameter.FromString(layer), bottoms)

    def use_code(self, code: UserCode) -> None:
        """Import the user's modules from now on as the driver does. It is for a child process."""
        self._code.close()
        self._code.enter_context(code)

    def open(self, workload: Workload, place: Place) -> None:
        self._opened.close()
        self._workload = workload
        self._user_layers = workload.train.user_layers() + workload.test.user_layers()
        self._watch = Watch()
        for node in self._user_layers:
            self._watch.add(node.name, load_class(node.attrs["module"], node.attrs["layer"]))
        has_own_trigger = workload.poison is not None and not is_built_in(workload.poison.trigger)
        if workload.poison and has_own_trigger:
            self._watch.add("trigger", workload.poison.trigger)
        is_untraced = bool(workload.architecture and workload.architecture.why_not_traced)
        self._runs_users_code = bool(self._user_layers) or is_untraced
        self._draws_users_trigger = has_own_trigger and not _is_stamped(workload.poison)
        with self._kind.isolated(), following(workload.seed):
            self._backend = self._kind.backend(workload, place, self._opened)
        self._opened.callback(self._backend.close)
        for kind in self._backend.users_classes():
            self._watch.add(kind.__qualname__, kind)

    def has_users_code(self) -> bool:
        """Whether the net itself has any: a layer, an untraced module or a trigger."""
        poison = self._workload.poison
        return self._runs_users_code or bool(poison and not is_built_in(poison.trigger))

    def load(self, weights: np.ndarray) -> None:
        with self._kind.isolated():
            self._backend.load(weights)

    def load_numbered(self, number: int, weights: np.ndarray | None, kept: Collection[int]) -> None:
        """Load new weights, or those that it has under this number. It also keeps `kept`."""
        self._models = {each: self._models[each] for each in kept}
        if weights is not None:
            self._models[number] = weights
        self.load(self._models[number])

    def train(self, tasks: Sequence[Task], on_device: bool = False) -> Trained:
        tasks = [replace(task, hook=task.hook and task.hook.copy()) for task in tasks]
        plugins = [each for task in tasks for each in task.plugins() if not is_built_in(each)]
        for plugin in plugins:
            self._watch.add(type(plugin).__qualname__, type(plugin))
        if not (self._runs_users_code or self._draws_users_trigger or plugins):
            with self._kind.isolated():
                return self._backend.train(tasks, on_device)
        parts = []
        for task in tasks:
            with self._users_code(task.seed(self._workload.seed)):
                parts.append(self._backend.train([task]))
        return Trained.joined(parts, range(len(tasks)))

    def marks(self, request: Request) -> np.ndarray:
        """`Marks` of shape (parts, rows, labels, 3). Only a backend for tokens gives them."""
        backend: Any = self._backend
        with self._users_code(self._workload.seed):
            return np.asarray(backend.marks(request))

    def logits(self, request: Request) -> np.ndarray:
        has_plugin = request.trigger is not None and not is_built_in(request.trigger)
        if self._runs_users_code or self._draws_users_trigger or has_plugin:
            with self._users_code(self._workload.seed):
                return self._backend.logits(request)
        with self._kind.isolated():
            return self._backend.logits(request)

    def inspect(self, inspection: Inspection) -> list[np.ndarray]:
        if self._runs_users_code or inspection.poison:
            with self._users_code(self._workload.seed):
                return self._backend.inspect(inspection)
        with self._kind.isolated():
            return self._backend.inspect(inspection)

    def habits(self) -> Habits:
        code = active_code() or self._workload.code
        return Habits(code.finder.reads, self._watch.findings())

    @contextmanager
    def _users_code(self, seed: int) -> Iterator[None]:
        """Seed the global generators that users' code draws from, and name a layer that raises."""
        try:
            with self._kind.isolated(), following(seed):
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


def _is_stamped(poison: PoisonSettings | None) -> bool:
    return poison is None or Poisoner(poison, training=True).has_fixed_stamps


def _is_instance_of(candidate: Any, attrs: Any) -> bool:
    same_class = type(candidate).__name__ == attrs["layer"]
    return same_class and getattr(candidate, "param_str", None) == attrs["param_str"]
