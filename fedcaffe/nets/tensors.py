"""Shapes and settings of the layers that make, cut, join and reshape blobs."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

from fedcaffe.nets.fillers import Filler, Shape
from fedcaffe.nets.schema import Message, enum_name, pb
from fedcaffe.nets.spec import Spec, canonical_axis, require


def _one_for_each_top(values: Sequence[Any], layer: Message, what: str) -> list[Any]:
    require(len(values) in (1, len(layer.top)), f"needs one {what}, or one for each top")
    return list(values) * (len(layer.top) // len(values))


def net_input(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    shapes = [tuple(shape.dim) for shape in layer.input_param.shape] or [()]
    return Spec(_one_for_each_top(shapes, layer, "shape"))


def dummy_data(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    param = layer.dummy_data_param
    legacy = [param.num, param.channels, param.height, param.width]
    if any(legacy):
        require(not param.shape, "give shape or num, channels, height and width, not both")
        shapes = list(zip(*(_one_for_each_top(sizes, layer, "size") for sizes in legacy)))
    else:
        shapes = _one_for_each_top([tuple(shape.dim) for shape in param.shape], layer, "shape")
    fillers = _one_for_each_top(param.data_filler or [pb.FillerParameter()], layer, "data_filler")
    return Spec(shapes, {"shapes": shapes, "fillers": list(map(Filler.of, fillers, shapes))})


def eltwise(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    param = layer.eltwise_param
    operation = enum_name(param, "operation")
    require(len(set(bottoms)) == 1, f"its bottoms differ in shape: {bottoms}")
    require(len(param.coeff) in (0, len(bottoms)), "needs a coeff for each bottom, or none")
    require(operation == "SUM" or not param.coeff, f"coeff is for SUM, not {operation}")
    coefficients = tuple(param.coeff) or (1,) * len(bottoms)
    return Spec(bottoms[:1], {"operation": operation, "coefficients": coefficients})


def _axis_or_legacy(param: Message, legacy: str, shape: Shape) -> int:
    require(not (param.HasField("axis") and param.HasField(legacy)), f"give axis or {legacy}")
    return canonical_axis(getattr(param, legacy if param.HasField(legacy) else "axis"), shape)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def concat(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    axis = _axis_or_legacy(layer.concat_param, "concat_dim", bottoms[0])
    others = {(len(shape), _resized(shape, axis, 0)) for shape in bottoms}
    require(len(others) == 1, f"its bottoms differ outside axis {axis}: {bottoms}")
    return Spec([_resized(bottoms[0], axis, sum(shape[axis] for shape in bottoms))], {"axis": axis})


def slice_sizes(shape: Shape, attrs: Mapping[str, Any]) -> list[int]:
    size, points, tops = shape[attrs["axis"]], attrs["points"], attrs["tops"]
    if not points:
        require(not size % tops, f"{size} cannot be sliced evenly into {tops} tops")
        return [size // tops] * tops
    sizes = [end - start for start, end in zip((0, *points), (*points, size))]
    require(len(sizes) == tops, f"{tops} tops need {tops - 1} slice points")
    require(min(sizes) > 0, f"slice points {points} must rise, between 0 and {size}")
    return sizes


def slices(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    axis = _axis_or_legacy(layer.slice_param, "slice_dim", bottoms[0])
    attrs = {"axis": axis, "points": tuple(layer.slice_param.slice_point), "tops": len(layer.top)}
    sizes = slice_sizes(bottoms[0], attrs)
    return Spec([_resized(bottoms[0], axis, size) for size in sizes], attrs)


def copies(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    return Spec([bottoms[0]] * len(layer.top), {"tops": len(layer.top)})


def crop(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    source, workload = bottoms
    require(len(source) == len(workload), f"its bottoms differ in their axes: {bottoms}")
    axis = canonical_axis(layer.crop_param.axis, source)
    offsets = list(layer.crop_param.offset) or [0]
    require(len(offsets) in (1, len(source) - axis), "needs one offset, or one a cropped axis")
    offsets *= (len(source) - axis) // len(offsets)
    fits = all(o + m <= s for o, m, s in zip(offsets, workload[axis:], source[axis:]))
    require(fits, f"cannot crop {workload} out of {source} at offsets {offsets}")
    return Spec([source[:axis] + workload[axis:]], {"axis": axis, "offsets": tuple(offsets)})


def flatten(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    shape, param = bottoms[0], layer.flatten_param
    start, end = canonical_axis(param.axis, shape), canonical_axis(param.end_axis, shape)
    require(start <= end, f"axis {start} is after end_axis {end}")
    flat = (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
    return Spec([flat], {"start": start, "end": end})


def reshaped(shape: Shape, attrs: Mapping[str, Any]) -> Shape:
    start, end = attrs["start"], attrs["end"]
    require(0 not in attrs["dims"][len(shape) - start :], f"dim 0 has no axis to copy in {shape}")
    dims = [size or shape[start + axis] for axis, size in enumerate(attrs["dims"])]
    count = math.prod(shape[start:end])
    if dims.count(-1) == 1:
        dims[dims.index(-1)] = count // -math.prod(dims)
    fits = math.prod(dims) == count and all(size > 0 for size in dims)
    require(fits, f"cannot reshape {shape} to {attrs['dims']}")
    return (*shape[:start], *dims, *shape[end:])


def reshape(layer: Message, bottoms: Sequence[Shape]) -> Spec:
    shape, param = bottoms[0], layer.reshape_param
    start = param.axis if param.axis >= 0 else len(shape) + param.axis + 1
    end = len(shape) if param.num_axes == -1 else start + param.num_axes
    require(0 <= start <= end <= len(shape), f"axis and num_axes are outside shape {shape}")
    attrs = {"start": start, "end": end, "dims": tuple(param.shape.dim)}
    return Spec([reshaped(shape, attrs)], attrs)
