"""Finds out which engines this Python has."""

from __future__ import annotations

import importlib
import importlib.util
import os
from functools import lru_cache
from typing import Any

import psutil


@lru_cache(maxsize=None)
def import_caffe() -> tuple[Any, str]:
    os.environ.setdefault("GLOG_minloglevel", "2")
    try:
        caffe = importlib.import_module("caffe")
    except Exception as error:  # Broken builds fail in many ways.
        return None, repr(error)
    if caffe.__name__ != "caffe" or not hasattr(caffe, "Net"):
        return None, "the `caffe` that imports is not real Caffe"
    return caffe, ""


def real_caffe() -> Any:
    return import_caffe()[0]


def caffe_has_cuda() -> bool:
    """Pycaffe does not say, but a CUDA build loads cuBLAS."""
    return not psutil.MACOS and any("cublas" in m.path for m in psutil.Process().memory_maps())


def has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
