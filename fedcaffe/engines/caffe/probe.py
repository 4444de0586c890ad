"""Learns a layer's shapes and initial blobs by setting it up in a net of its own."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.prototxt import to_text
from fedcaffe.nets.schema import Message, pb
from fedcaffe.nets.spec import BlobSpec, Spec
from fedcaffe.nets.table import refuse_other_sections
from layers.loading.plugins import load_class
from layers.loading.settings import InputError


def load_net(caffe: Any, net: Message, phase: int) -> Any:
    """Pycaffe builds nets from files only."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "net.prototxt")
        path.write_text(to_text(net), encoding="utf-8")
        return caffe.Net(str(path), phase)


def probe_layer(caffe: Any, layer: Message, bottoms: Sequence[Shape]) -> Spec:
    param = layer.python_param
    if layer.type == "Python":
        refuse_other_sections(layer, ["python"])
        if not issubclass(load_class(param.module, param.layer), caffe.Layer):
            raise InputError(f"{param.module}.{param.layer} must subclass caffe.Layer")
    net = pb.NetParameter()
    for name, shape in dict(zip(layer.bottom, bottoms)).items():
        source = net.layer.add(name=f"{name} input", type="Input", top=[name])
        source.input_param.shape.add(dim=shape)
    net.layer.append(layer)
    caffe.set_random_seed(0)
    try:
        alone = load_net(caffe, net, layer.phase)
        if layer.type != "Python":  # Some of Caffe's layers abort only when they run.
            alone.forward()
    except (Exception, SystemExit) as error:
        # Pycaffe wraps what a Python layer raises while the net is being built.
        original = (isinstance(error, SystemError) and error.__cause__) or error
        raise InputError(f"setting it up raised {original!r}") from original
    blobs = [np.array(blob.data) for blob in alone.params.get(layer.name, [])]
    return Spec(
        [tuple(alone.blobs[name].shape) for name in layer.top],
        {"module": param.module, "layer": param.layer, "param_str": param.param_str},
        [BlobSpec(values.shape, values) for values in blobs],
    )
