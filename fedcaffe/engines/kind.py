"""What differs between the engines. Each answers for itself, and nothing asks for its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import ExitStack, nullcontext
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

from fedcaffe.engines.tasks import Backend
from fedcaffe.nets.architecture import Architecture, ModuleRequest
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.schema import Message
from fedcaffe.nets.text_models import HuggingFace
from fedcaffe.nets.workload import Workload


class Place(NamedTuple):
    """Where a worker computes."""

    gpu: int | None
    sharers: int
    """How many processes divide that GPU's memory."""


class EngineKind(ABC):
    name: str
    aborts: bool
    """Whether bad input can end its process."""
    prefers_gpus: bool
    """Whether it takes a GPU unasked, and trains a whole cohort there at once."""

    @abstractmethod
    def lack(self) -> str | None:
        """Why this Python does not have it, if it does not."""

    @abstractmethod
    def check(self, workload: Workload) -> None:
        """Refuse what it cannot run."""

    @abstractmethod
    def check_layer(self, layer: Message, bottoms: Sequence[Shape]) -> None:
        """Refuse a layer outside the table that it could not set up either."""

    @abstractmethod
    def describe_module(self, request: ModuleRequest) -> Architecture:
        """A user's `nn.Module`, or a refusal."""

    @abstractmethod
    def check_tokens(self) -> None:
        """Refuse inputs that are tokens, if it cannot run them."""

    @abstractmethod
    def head_classes(self, model: HuggingFace) -> list[str] | None:
        """The labels of the head that a pretrained model keeps, if it has one."""

    @abstractmethod
    def check_gpu(self, gpu: int, found: int) -> None:
        """Refuse a GPU that it cannot use. `found` is what `count_gpus` gave."""

    @abstractmethod
    def host(self, factory: Callable[[], Any], alone: bool, on_gpu: bool) -> Any:
        """A `Local` or a `Child` for a worker. Only one that is `alone` may be local."""

    # The rest is called in a worker.

    @abstractmethod
    def start(self, exits: ExitStack) -> Any:
        """Its pycaffe."""

    def isolated(self) -> ContextManager[Any]:
        """A block that neither feels nor changes the library's global state in this process."""
        return nullcontext()

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def count_gpus(self) -> int:
        """How many GPUs it finds, or 0 if it cannot tell."""

    @abstractmethod
    def backend(self, workload: Workload, place: Place, exits: ExitStack) -> Backend: ...
