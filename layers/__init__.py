"""Caffe Python layers for federated experiments, usable alone in any Caffe project."""

from importlib import import_module
from typing import Any

from layers.bilinear import bilinear_filter, fill_deconvolutions, kernel_initializer
from layers.data.partition import Partition, dirichlet_partition, equal_partition
from layers.loading.settings import InputError
from layers.poisoning.phrases import TextTrigger
from layers.poisoning.triggers import Stamp, StampTrigger, Trigger

__all__ = [
    "InputError",
    "Partition",
    "Stamp",
    "StampTrigger",
    "TextTrigger",
    "Trigger",
    "bilinear_filter",
    "dirichlet_partition",
    "equal_partition",
    "fill_deconvolutions",
    "kernel_initializer",
]

CAFFE_LAYERS = ("PartitionDataLayer", "PoisonDataLayer", "NormalizeLayer", "BilinearUpsampleLayer")


def __getattr__(name: str) -> Any:
    # These subclass caffe.Layer, and the rest of the package must import without Caffe.
    if name in CAFFE_LAYERS:
        return getattr(import_module("layers.caffe_layers"), name)
    raise AttributeError(f"module 'layers' has no attribute {name!r}")
