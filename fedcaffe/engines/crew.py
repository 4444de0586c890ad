"""The workers that an engine hands its jobs to, wherever they run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, Generic, NamedTuple, Sequence, TypeVar

import numpy as np

from fedcaffe.engines.tasks import Inspection, Request
from fedcaffe.engines.worker import Habits
from fedcaffe.nets.workload import Workload
from layers.loading.plugins import is_built_in

T = TypeVar("T")

_MODELS_KEPT = 2
"""A trigger search goes back and forth between two."""
_GLANCE = 1024


class Job(NamedTuple):
    """A call of a `Worker`'s method, once it has loaded one of the models."""

    method: str
    arguments: tuple[Any, ...]
    model: int = 0

    @property
    def has_users_code(self) -> bool:
        """Whether it brings a training or a trigger of the user's."""
        given = self.arguments[0]
        plugins: list[Any]
        if isinstance(given, (Request, Inspection)):
            plugins = [getattr(given, "trigger", None), given.poison and given.poison.trigger]
        else:
            plugins = [plugin for task in given for plugin in task.plugins()]
        return not all(is_built_in(plugin) for plugin in plugins if plugin is not None)


Keep = Callable[[int, Any], None]
"""Is given a job's index and result, in any order, and maybe from several threads."""


class Crew(ABC):
    size: int
    """How many workers it has."""
    gpus: Sequence[int] | None
    """Those that each machine uses. None leaves it to `open`."""
    place = ""
    """Where they run, in words, if not here."""
    is_in_process = False
    may_replace_workers = False

    @abstractmethod
    def open(self, workload: Workload) -> None:
        """Start the workers, unless they are running, and give them the workload."""

    @abstractmethod
    def run(self, models: Sequence[np.ndarray], jobs: Sequence[Job], keep: Keep) -> None:
        """Do the jobs, each on whichever worker is free."""

    @abstractmethod
    def habits(self) -> list[Habits]:
        """What the user's code has done in each worker since it began."""

    @abstractmethod
    def versions(self) -> dict[str, str]: ...

    @abstractmethod
    def close(self) -> None: ...


class RecentModels(Generic[T]):
    """Knows the last models again by their bits, so that none is sent twice.

    The model that is scored after one round is the one that the next round trains from.
    """

    def __init__(self, publish: Callable[[np.ndarray], T]) -> None:
        self._publish = publish
        self._recent: list[tuple[np.ndarray, T]] = []

    def published(self, models: Sequence[np.ndarray]) -> list[T]:
        """What `publish` has made of each of them."""
        found = [self._latest(np.ascontiguousarray(weights, np.float32)) for weights in models]
        del self._recent[max(len(models), _MODELS_KEPT) :]
        return found

    @property
    def kept(self) -> list[T]:
        return [published for _, published in self._recent]

    def _latest(self, weights: np.ndarray) -> T:
        for index, (known, _) in enumerate(self._recent):
            if _have_same_bits(known, weights):
                self._recent.insert(0, self._recent.pop(index))
                break
        else:
            own = weights.copy()
            self._recent.insert(0, (own, self._publish(own)))
        return self._recent[0][1]


def _have_same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    one, other = one.view(np.int32), other.view(np.int32)
    return np.array_equal(one[:_GLANCE], other[:_GLANCE]) and np.array_equal(one, other)
