"""The one table of layer types, behind the checks, the torch engine and the pycaffe stand-in."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

from fedcaffe.nets import neurons, spatial, tensors
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.schema import Message
from fedcaffe.nets.spec import Spec, Unsupported, require
from layers.loading.settings import InputError, suggest

MAX_BLOB_VALUES = 2**31 - 1
MAX_AXES = 32
_MANY = 10_000
_INSTEAD_OF_TRANSFORMING = ", and scale or shift with a Power layer, or mirror with flip: true"


class LayerType(NamedTuple):
    describe: Callable[[Message, Sequence[Shape]], Spec]
    sections: str = ""
    """The `*_param` sections that it reads, without the suffix."""
    bottoms: tuple[int, int] = (1, 1)
    tops: tuple[int, int] = (1, 1)
    pointwise: bool = False
    """An output pixel depends on the same input pixel alone."""
    in_place: bool = False
    """Its top may be its bottom."""
    reads_top: bool = False
    """Caffe's backward pass reads its top, which a later layer must therefore not overwrite."""


def _activation(section: str = "", in_place: bool = True, reads_top: bool = False) -> LayerType:
    return LayerType(
        neurons.activation, section, pointwise=True, in_place=in_place, reads_top=reads_top
    )


LAYER_TYPES = {
    "Input": LayerType(tensors.net_input, "input", (0, 0), (1, _MANY)),
    "DummyData": LayerType(tensors.dummy_data, "dummy_data", (0, 0), (1, _MANY)),
    "Convolution": LayerType(spatial.convolution, "convolution", (1, _MANY), (1, _MANY)),
    "Deconvolution": LayerType(spatial.convolution, "convolution", (1, _MANY), (1, _MANY)),
    "Pooling": LayerType(spatial.pooling, "pooling", tops=(1, 2)),
    "LRN": LayerType(spatial.local_response, "lrn", reads_top=True),
    "InnerProduct": LayerType(neurons.inner_product, "inner_product"),
    "BatchNorm": LayerType(neurons.batch_norm, "batch_norm", pointwise=True, in_place=True),
    "Scale": LayerType(neurons.scale, "scale", (1, 2), pointwise=True, in_place=True),
    "Bias": LayerType(neurons.bias, "bias", (1, 2), pointwise=True, in_place=True),
    "Dropout": LayerType(neurons.dropout, "dropout", pointwise=True, in_place=True),
    "PReLU": LayerType(neurons.prelu, "prelu", pointwise=True, in_place=True),
    "ReLU": _activation("relu"),
    "ELU": _activation("elu", reads_top=True),
    "Sigmoid": _activation("sigmoid", reads_top=True),
    "TanH": _activation("tanh", reads_top=True),
    "Exp": _activation("exp", reads_top=True),
    "Threshold": _activation("threshold"),
    "Power": _activation("power"),
    "AbsVal": _activation(in_place=False),
    "BNLL": _activation(in_place=False),
    "Log": _activation("log", in_place=False),
    "Eltwise": LayerType(tensors.eltwise, "eltwise", (2, _MANY), pointwise=True),
    "Concat": LayerType(tensors.concat, "concat", (1, _MANY), pointwise=True),
    "Slice": LayerType(tensors.slices, "slice", tops=(1, _MANY), pointwise=True),
    "Split": LayerType(tensors.copies, tops=(1, _MANY), pointwise=True),
    "Silence": LayerType(tensors.copies, bottoms=(1, _MANY), tops=(0, 0)),
    "Crop": LayerType(tensors.crop, "crop", (2, 2)),
    "Flatten": LayerType(tensors.flatten, "flatten"),
    "Reshape": LayerType(tensors.reshape, "reshape"),
    "Softmax": LayerType(neurons.softmax, "softmax", in_place=True, reads_top=True),
    "SoftmaxWithLoss": LayerType(neurons.softmax_loss, "softmax loss", (2, 2), (1, 2)),
    "EuclideanLoss": LayerType(neurons.euclidean_loss, "", (2, 2)),
    "Accuracy": LayerType(neurons.accuracy, "accuracy", (2, 2), (1, 2)),
}

CAFFE_ONLY_TYPES = (
    "ArgMax BatchReindex ContrastiveLoss Data Embed Filter HDF5Data HDF5Output HingeLoss Im2col "
    "ImageData InfogainLoss LSTM LSTMUnit MVN MemoryData MultinomialLogisticLoss Parameter RNN "
    "Reduction SPP SigmoidCrossEntropyLoss Tile WindowData"
).split()


def describe(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    """Check a layer of the table, whose `phase` is set, against the shapes of its bottoms."""
    if layer.type in CAFFE_ONLY_TYPES:
        raise Unsupported(f"type '{layer.type}' is not implemented")
    if layer.type not in LAYER_TYPES:
        known = [*LAYER_TYPES, *CAFFE_ONLY_TYPES, "Python"]
        raise InputError(f"unknown type '{layer.type}'{suggest(layer.type, known)}")
    kind = LAYER_TYPES[layer.type]
    refuse_other_sections(layer, kind.sections.split())
    for what, names, (least, most) in (
        ("bottoms", layer.bottom, kind.bottoms),
        ("tops", layer.top, kind.tops),
    ):
        allowed = {least: f"{least}", _MANY: f"{least} or more"}.get(most, f"{least} to {most}")
        require(least <= len(names) <= most, f"takes {allowed} {what}, not {len(names)}")
    in_place = set(layer.top) & set(layer.bottom)
    require(kind.in_place or not in_place, f"{layer.type} cannot work in place; rename its top")
    spec = kind.describe(layer, bottoms)
    for shape in [*spec.tops, *(blob.shape for blob in spec.blobs)]:
        require(all(size > 0 for size in shape), f"shape {shape} has an empty axis")
        fits = math.prod(shape) <= MAX_BLOB_VALUES and len(shape) <= MAX_AXES
        require(fits, f"shape {shape} is over Caffe's limit of 2^31 values or {MAX_AXES} axes")
    return spec


def refuse_other_sections(layer: Message, sections: Sequence[str]) -> None:
    require(not layer.blobs, "weights written in the prototxt are not supported; use a .caffemodel")
    for field, _ in layer.ListFields():
        if field.name.endswith("_param") and field.name[: -len("_param")] not in sections:
            hint = _INSTEAD_OF_TRANSFORMING * (field.name == "transform_param")
            raise InputError(f"{field.name} has no effect on a {layer.type} layer; remove it{hint}")
