"""Device, thread and precision settings."""

from __future__ import annotations

import re
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcaffe.nets.workload import Workload

GPU_MEMORY_SHARE = 0.9

# When no kernel's workspace fits, PyTorch says that cuDNN found no engine.
_OUT_OF_MEMORY = re.compile(
    "out of memory|ALLOC_FAILED|ALLOCATION_FAILED|unable to find (an engine|a valid cuDNN)", re.I
)


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@contextmanager
def selected(gpu: int | None, sharers: int = 1) -> Iterator[torch.device]:
    """The device, with this process held to its part of the memory that `sharers` may take."""
    if gpu is None:
        yield torch.device("cpu")
        return
    with torch.cuda.device(gpu):
        before = torch.cuda.get_per_process_memory_fraction(gpu)
        torch.cuda.set_per_process_memory_fraction(min(before, GPU_MEMORY_SHARE / sharers), gpu)
        try:
            yield torch.device("cuda", gpu)
        finally:
            torch.cuda.set_per_process_memory_fraction(before, gpu)


def seed(device: torch.device, value: int) -> None:
    """`torch.manual_seed` formats a stack trace for each unused kind of device, which is slow."""
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(value)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


class Target(NamedTuple):
    """What a graph is rewritten for."""

    device: torch.device
    planar: bool
    """Whether images keep Caffe's order. Channels-last is faster but for cuDNN's float32."""
    kernels: bool
    """Whether our own take part. They see one participant's float32 on the CPU."""

    @classmethod
    def of(cls, workload: Workload, device: torch.device, in_lanes: bool = False) -> Target:
        planar = device.type == "cuda" and workload.precision == "float32"
        suits = not in_lanes and device.type == "cpu" and workload.precision != "bfloat16"
        return cls(device, planar, workload.kernels and suits)


def pinned(values: np.ndarray, device: torch.device) -> Tensor:
    """On the host, where the device can fetch it without anything waiting."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return pinned(values, device).to(device, non_blocking=True)


@contextmanager
def own_defaults() -> Iterator[None]:
    """One thread and float32, whatever the program that calls us has set."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)


@contextmanager
def isolated() -> Iterator[None]:
    """Plain PyTorch, whatever modes the caller is in. Its generators are left as they were."""
    with ExitStack() as restore:
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for generator in (torch.default_generator, *gpus):
            restore.callback(generator.set_state, generator.get_state())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            restore.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            restore.enter_context(torch.device("cpu"))
        if torch.get_default_dtype() != torch.float32 or torch.get_num_threads() != 1:
            restore.enter_context(own_defaults())
        yield


@contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """cuDNN rounds convolutions to TF32 unless told not to, and then no longer matches Caffe."""
    with ExitStack() as restore:
        if device.type == "cuda":
            # The `allow_tf32` switches are left alone: PyTorch refuses to read them after these.
            rounding = "ieee" if precision == "float32" else "tf32"
            cudnn: Any = torch.backends.cudnn
            for owner, name, value in (
                (torch.backends.cuda.matmul, "fp32_precision", rounding),
                (cudnn.conv, "fp32_precision", rounding),
                (cudnn.rnn, "fp32_precision", rounding),
                (cudnn, "deterministic", True),
                (cudnn, "benchmark", False),
            ):
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


def autocast(device: torch.device, precision: str) -> torch.autocast:
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(
        kind, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False
    )
