"""Finds out which engines this Python has."""

from __future__ import annotations

import importlib
import importlib.util
import os
import subprocess
import sys
from functools import lru_cache
from typing import Any

import psutil

from layers.settings import InputError, suggest

ENGINES = ("auto", "caffe", "torch")


@lru_cache(maxsize=None)
def _import_caffe() -> tuple[Any, str]:
    os.environ.setdefault("GLOG_minloglevel", "2")
    try:
        caffe = importlib.import_module("caffe")
    except Exception as error:  # Broken builds fail in many ways.
        return None, repr(error)
    if caffe.__name__ != "caffe" or not hasattr(caffe, "Net"):
        return None, "the `caffe` that imports is not real Caffe"
    return caffe, ""


def real_caffe() -> Any:
    return _import_caffe()[0]


def caffe_has_cuda() -> bool:
    """Pycaffe does not say, but a CUDA build loads cuBLAS."""
    return not psutil.MACOS and any("cublas" in m.path for m in psutil.Process().memory_maps())


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def choose_engine(name: str) -> str:
    if name not in ENGINES:
        raise InputError(f"unknown engine '{name}'{suggest(name, ENGINES)}")
    if name != "torch" and real_caffe() is not None:
        return "caffe"
    if name != "caffe" and has_torch():
        return "torch"
    lacks = {
        "caffe": f"real Caffe does not import ({_import_caffe()[1]})",
        "torch": "PyTorch is not installed (pip install torch)",
    }
    raise InputError(f"in {sys.executable}, {lacks.get(name) or ', and '.join(lacks.values())}")


def require_python_layers() -> None:
    if "Python" not in real_caffe().layer_type_list():
        raise InputError(
            "this Caffe was built without Python layers; rebuild it with WITH_PYTHON_LAYER := 1, "
            "or use --engine torch"
        )


def require_gpu(engine: str, gpu: int, torch_gpus: int) -> None:
    if engine == "torch":
        if gpu >= torch_gpus:
            raise InputError(f"--gpu {gpu}: PyTorch finds {torch_gpus} GPUs")
        return
    # Caffe has no way to ask: it aborts.
    command = [sys.executable, "-c", f"import caffe; caffe.set_device({gpu})"]
    attempt = subprocess.run(command, capture_output=True, text=True, check=False)
    if attempt.returncode:
        said = next((line for line in attempt.stderr.splitlines() if line.startswith("F")), "")
        raise InputError(
            f"--gpu {gpu}: Caffe cannot use it: {said.partition('] ')[2] or 'it aborts'}"
        )
