"""PyTorch as an engine. Only a worker imports it: that is slow, and it may not be there."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable, ContextManager, Sequence

from fedcaffe.engines import availability
from fedcaffe.engines.kind import EngineKind, Place
from fedcaffe.engines.processes import Child, Local
from fedcaffe.engines.tasks import Backend
from fedcaffe.nets.architecture import Architecture, ModuleRequest
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.schema import Message
from fedcaffe.nets.spec import Unsupported, require
from fedcaffe.nets.table import describe
from fedcaffe.nets.text_models import HuggingFace
from fedcaffe.nets.workload import Workload

_PACKAGES = {"torch": "PyTorch", "llvmlite": "the compiler of the torch engine's kernels"}


class PyTorch(EngineKind):
    name, aborts, prefers_gpus = "torch", False, True

    def lack(self) -> str | None:
        for package, name in _PACKAGES.items():
            if not availability.has(package):
                return f"{name} is not installed (pip install {package})"
        return None

    def check(self, workload: Workload) -> None:
        """It has every solver, and has seen each layer."""

    def check_layer(self, layer: Message, bottoms: Sequence[Shape]) -> None:
        try:
            if layer.type != "Python":
                describe(layer, bottoms)
        except Unsupported as error:
            raise Unsupported(f"{error} in the torch engine; use real Caffe") from error

    def describe_module(self, request: ModuleRequest) -> Architecture:
        from fedcaffe.engines.pytorch.modules.describing import describe

        return describe(request)

    def check_tokens(self) -> None:
        """It runs them."""

    def head_classes(self, model: HuggingFace) -> list[str] | None:
        from fedcaffe.engines.pytorch.text.pretrained import head_classes

        return head_classes(model)

    def check_gpu(self, gpu: int, found: int) -> None:
        require(gpu < found, f"--gpu {gpu}: PyTorch finds {found} GPUs")

    def host(self, factory: Callable[[], Any], alone: bool, on_gpu: bool) -> Any:
        # Python layers bind to whichever `caffe` is imported, so the stand-in keeps apart from it.
        return Local(factory) if alone and availability.real_caffe() is None else Child(factory)

    def start(self, exits: ExitStack) -> Any:
        from fedcaffe.engines.pytorch import stand_in
        from fedcaffe.engines.pytorch.device import devices

        stand_in.install(force=True)
        exits.enter_context(devices.own_defaults())
        return stand_in

    def isolated(self) -> ContextManager[Any]:
        from fedcaffe.engines.pytorch.device import devices

        return devices.isolated()

    def version(self) -> str:
        import torch

        return str(torch.__version__)

    def count_gpus(self) -> int:
        from fedcaffe.engines.pytorch.device import devices

        return devices.gpu_count()

    def backend(self, workload: Workload, place: Place, exits: ExitStack) -> Backend:
        from fedcaffe.engines.pytorch.backend import TorchBackend
        from fedcaffe.engines.pytorch.device import devices
        from fedcaffe.engines.pytorch.text.backend import TextBackend

        device = exits.enter_context(devices.selected(place.gpu, place.sharers))
        return (TextBackend if workload.test.tokens else TorchBackend)(workload, device)
