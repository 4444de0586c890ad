"""Real Caffe as an engine."""

from __future__ import annotations

import subprocess
import sys
from contextlib import ExitStack
from typing import Any, Callable, Sequence

from fedcaffe.engines import availability
from fedcaffe.engines.caffe.backend import CaffeBackend
from fedcaffe.engines.kind import EngineKind, Place
from fedcaffe.engines.processes import Child, Local
from fedcaffe.engines.tasks import Backend
from fedcaffe.nets.architecture import Architecture, ModuleRequest
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.schema import Message
from fedcaffe.nets.solver import ADAM_W
from fedcaffe.nets.spec import require
from fedcaffe.nets.text_models import HuggingFace
from fedcaffe.nets.workload import Workload
from layers.loading.settings import InputError


class RealCaffe(EngineKind):
    name, aborts, prefers_gpus = "caffe", True, False

    def lack(self) -> str | None:
        caffe, problem = availability.import_caffe()
        return None if caffe else f"real Caffe does not import ({problem})"

    def check(self, workload: Workload) -> None:
        require(workload.precision == "float32", f"precision {workload.precision} needs PyTorch")
        require(workload.rule.type != ADAM_W, "real Caffe has no AdamW solver; use --engine torch")
        require(
            "Python" in availability.real_caffe().layer_type_list(),
            "this Caffe was built without Python layers; rebuild it with WITH_PYTHON_LAYER := 1, "
            "or use --engine torch",
        )

    def check_layer(self, layer: Message, bottoms: Sequence[Shape]) -> None:
        """Caffe may know it."""

    def describe_module(self, request: ModuleRequest) -> Architecture:
        raise InputError("real Caffe cannot run a PyTorch module; use --engine torch")

    def check_tokens(self) -> None:
        raise InputError(
            "real Caffe cannot train on text: its blobs hold no integers, and its nets no padding "
            "masks or pretrained transformers; use --engine torch"
        )

    def head_classes(self, model: HuggingFace) -> list[str] | None:
        return None

    def check_gpu(self, gpu: int, found: int) -> None:
        # Caffe has no way to ask: it aborts.
        command = [sys.executable, "-c", f"import caffe; caffe.set_device({gpu})"]
        attempt = subprocess.run(command, capture_output=True, text=True, check=False)
        fatal = next((line for line in attempt.stderr.splitlines() if line.startswith("F")), "")
        cause = fatal.partition("] ")[2] or "it aborts"
        require(not attempt.returncode, f"--gpu {gpu}: Caffe cannot use it: {cause}")

    def host(self, factory: Callable[[], Any], alone: bool, on_gpu: bool) -> Any:
        if not on_gpu and availability.caffe_has_cuda():
            return Child(factory, CUDA_VISIBLE_DEVICES="")  # It takes GPU 0 even in CPU mode.
        return Local(factory) if alone else Child(factory)

    def start(self, exits: ExitStack) -> Any:
        return availability.real_caffe()

    def version(self) -> str:
        return str(availability.real_caffe().__version__)

    def count_gpus(self) -> int:
        return 0

    def backend(self, workload: Workload, place: Place, exits: ExitStack) -> Backend:
        return CaffeBackend(availability.real_caffe(), workload, place.gpu)
