"""A stand-in for pycaffe, on the torch engine's layer table.

Where real Caffe would abort the process, this raises `InputError`.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from fedcaffe.engines.pytorch.graph.blobs import Layer
from fedcaffe.engines.pytorch.stand_in import io, net_spec
from fedcaffe.engines.pytorch.stand_in.net_spec import NetSpec, layers, params, to_proto
from fedcaffe.nets.schema import TEST, TRAIN, pb
from fedcaffe.nets.table import LAYER_TYPES
from layers.loading.settings import InputError

if find_spec("torch"):  # Beside real Caffe there may be none, and `install` must still work.
    from fedcaffe.engines.pytorch.stand_in.mode import (
        set_device,
        set_mode_cpu,
        set_mode_gpu,
        set_random_seed,
    )
    from fedcaffe.engines.pytorch.stand_in.net import Net
    from fedcaffe.engines.pytorch.stand_in.solvers import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        get_solver,
    )

__all__ = [
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "get_solver",
    "install",
    "io",
    "layer_type_list",
    "layers",
    "params",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
    "to_proto",
]
__version__ = "1.0.0"

proto = ModuleType("caffe.proto")
_caffe_pb2 = vars(proto)["caffe_pb2"] = ModuleType("caffe.proto.caffe_pb2")
vars(_caffe_pb2).update(vars(pb), TRAIN=TRAIN, TEST=TEST)


def layer_type_list() -> list[str]:
    return sorted([*LAYER_TYPES, "Python"])


def install(force: bool = False) -> None:
    """Answer `import caffe` from now on, unless real Caffe imports and `force` is off."""
    if not force:
        try:
            if hasattr(import_module("caffe"), "Net"):
                return
        except ImportError:
            pass
    if not find_spec("torch"):
        raise InputError("the pycaffe stand-in needs PyTorch (pip install torch)")
    this = sys.modules[__name__]
    sys.modules.update({"caffe": this, "caffe.proto": proto, "caffe.proto.caffe_pb2": _caffe_pb2})
    sys.modules.update({"caffe.io": io, "caffe.net_spec": net_spec})
