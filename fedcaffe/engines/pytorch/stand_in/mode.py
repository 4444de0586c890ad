"""Pycaffe's process-wide choice of device and seed."""

import torch

from fedcaffe.engines.pytorch.device import devices
from layers.loading.settings import InputError

_choice = {"gpu": 0, "on_gpu": False}


def set_mode_cpu() -> None:
    _choice["on_gpu"] = False


def set_mode_gpu() -> None:
    set_device(_choice["gpu"])
    _choice["on_gpu"] = True


def set_device(gpu: int) -> None:
    if not 0 <= gpu < devices.gpu_count():
        raise InputError(f"there is no GPU {gpu}: PyTorch finds {devices.gpu_count()}")
    _choice["gpu"] = gpu


def set_random_seed(seed: int) -> None:
    torch.manual_seed(seed)


def device() -> torch.device:
    return torch.device("cuda", _choice["gpu"]) if _choice["on_gpu"] else torch.device("cpu")
