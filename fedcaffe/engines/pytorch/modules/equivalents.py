"""The layer of ours that each of PyTorch's is, where there is one."""

from __future__ import annotations

import operator
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedcaffe.nets.fillers import Shape


class Untraceable(Exception):
    """The module must run as it is. The message says why."""


class Layer(NamedTuple):
    type: str
    attrs: dict[str, Any] = {}
    fields: tuple[str, ...] = ()
    """The names of its blobs in the PyTorch module."""


SAME = Layer("")
"""It gives what it takes."""
FLATTEN = Layer("Flatten", {"start": 1, "end": -1})
SUM = Layer("Eltwise", {"operation": "SUM", "coefficients": (1, 1)})


def _both(value: Any) -> tuple[Any, Any]:
    values = tuple(value) if isinstance(value, (tuple, list, np.ndarray)) else (value,)
    return values[0], values[-1]


def _pair(value: Any) -> tuple[int, int]:
    first, second = _both(value)
    return int(first), int(second)  # They may be NumPy's, which a kernel does not take.


def _with_bias(module: nn.Module) -> tuple[str, ...]:
    return ("weight",) if module.bias is None else ("weight", "bias")


def _convolution(module: nn.Conv2d, shape: Shape) -> Layer | None:
    dilation = _pair(module.dilation)
    extent = tuple(step * (size - 1) + 1 for size, step in zip(_pair(module.kernel_size), dilation))
    by_name = {"valid": (0, 0), "same": tuple(size // 2 for size in extent)}
    pad = by_name[module.padding] if isinstance(module.padding, str) else _pair(module.padding)
    is_lopsided = module.padding == "same" and not all(size % 2 for size in extent)
    if module.padding_mode != "zeros" or is_lopsided or len(shape) != 3:
        return None
    geometry = {"extent": extent, "stride": _pair(module.stride), "pad": pad, "dilation": dilation}
    return Layer("Convolution", {**geometry, "group": int(module.groups)}, _with_bias(module))


def _linear(module: nn.Linear, shape: Shape) -> Layer | None:
    attrs = {"axis": 1, "transpose": False}
    return Layer("InnerProduct", attrs, _with_bias(module)) if len(shape) == 1 else None


def _batch_norm(module: Any, shape: Shape) -> Layer | None:
    if module.momentum is None or not module.track_running_stats:
        return None
    fraction, eps = 1 - float(module.momentum), float(module.eps)
    attrs = {"stored": not module.training, "fraction": fraction, "eps": eps}
    fields = ("running_mean", "running_var", *(_with_bias(module) if module.affine else ()))
    return Layer("BatchNorm", {**attrs, "counted": False}, fields)


def _windows(method: str, shape: Shape, kernel: Any, stride: Any, pad: Any) -> Layer | None:
    if len(shape) != 3:
        return None
    kernel, stride, pad = _pair(kernel), _pair(stride or kernel), _pair(pad)
    # PyTorch rounds down, so the last window may stop short of the padding, or of the image.
    after = tuple(p - (n + 2 * p - k) % s for n, k, s, p in zip(shape[1:], kernel, stride, pad))
    attrs = {"method": method, "extent": kernel, "stride": stride, "pad": pad, "pad_after": after}
    return Layer("Pooling", attrs)


def _max_pool(module: nn.MaxPool2d, shape: Shape) -> Layer | None:
    if module.ceil_mode or module.return_indices or _pair(module.dilation) != (1, 1):
        return None
    return _windows("MAX", shape, module.kernel_size, module.stride, module.padding)


def _average_pool(module: nn.AvgPool2d, shape: Shape) -> Layer | None:
    skips_padding = any(_pair(module.padding)) and not module.count_include_pad
    if module.ceil_mode or module.divisor_override or skips_padding:
        return None
    return _windows("AVE", shape, module.kernel_size, module.stride, module.padding)


def _adaptive_pool(module: nn.AdaptiveAvgPool2d, shape: Shape) -> Layer | None:
    sizes = [(size, made or size) for size, made in zip(shape[1:], _both(module.output_size))]
    if any(size % made for size, made in sizes):
        return None
    return _windows("AVE", shape, [size // made for size, made in sizes], None, 0)


def _dropout(module: nn.Dropout, shape: Shape) -> Layer | None:
    if not (module.training and module.p):
        return SAME
    return Layer("Dropout", {"ratio": float(module.p)}) if module.p < 1 else None


def _flatten(module: nn.Flatten, shape: Shape) -> Layer | None:
    return FLATTEN if module.start_dim == 1 and module.end_dim in (-1, len(shape)) else None


_MODULES: dict[type, Callable[[Any, Shape], Layer | None]] = {
    nn.Conv2d: _convolution,
    nn.Linear: _linear,
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.MaxPool2d: _max_pool,
    nn.AvgPool2d: _average_pool,
    nn.AdaptiveAvgPool2d: _adaptive_pool,
    nn.Dropout: _dropout,
    nn.Flatten: _flatten,
    nn.Identity: lambda module, shape: SAME,
    nn.ReLU: lambda module, shape: Layer("ReLU", {"negative_slope": 0}),
    nn.LeakyReLU: lambda module, shape: Layer(
        "ReLU", {"negative_slope": float(module.negative_slope)}
    ),
    nn.ELU: lambda module, shape: Layer("ELU", {"alpha": float(module.alpha)}),
    nn.Sigmoid: lambda module, shape: Layer("Sigmoid"),
    nn.Tanh: lambda module, shape: Layer("TanH"),
}


def _max_pool_function(
    kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **flags: bool
) -> nn.Module:
    return nn.MaxPool2d(kernel_size, stride, padding, dilation, **flags)


def _dropout_function(p: float = 0.5, training: bool = True, inplace: bool = False) -> nn.Module:
    return nn.Dropout(p).train(training)


def _flatten_function(start_dim: int = 0, end_dim: int = -1) -> nn.Module:
    return nn.Flatten(start_dim, end_dim)


def _view_function(*sizes: Any) -> nn.Module:
    """Any two axes are taken for rows and features. Running the trace then shows if they are."""
    return nn.Flatten(1 if len(sizes[0] if len(sizes) == 1 else sizes) == 2 else 0)


# Functions, and methods by name, as the module that their other arguments make.
_FUNCTIONS: dict[Any, Callable[..., nn.Module]] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, "relu", "relu_"], nn.ReLU),
    **dict.fromkeys([torch.sigmoid, "sigmoid"], nn.Sigmoid),
    **dict.fromkeys([torch.tanh, "tanh"], nn.Tanh),
    **dict.fromkeys([torch.flatten, "flatten"], _flatten_function),
    **dict.fromkeys([torch.reshape, "reshape", "view"], _view_function),
    "contiguous": nn.Identity,
    F.leaky_relu: nn.LeakyReLU,
    F.elu: nn.ELU,
    F.max_pool2d: _max_pool_function,
    F.avg_pool2d: nn.AvgPool2d,
    F.adaptive_avg_pool2d: nn.AdaptiveAvgPool2d,
    F.dropout: _dropout_function,
}


def of_module(module: nn.Module, shape: Shape) -> Layer:
    """`shape` is that of one image's input. A subclass may do anything, so it is not known."""
    if type(module) not in _MODULES:
        raise Untraceable(f"it has a {type(module).__name__}")
    layer = _MODULES[type(module)](module, shape)
    if layer is None:
        raise Untraceable(f"it has {module} on inputs of shape {shape}")
    return layer


def of_function(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Layer:
    first, *others = arguments or [None]
    if function in (operator.add, torch.add, "add") and not options:
        shapes = [each.shape if isinstance(each, Tensor) else None for each in arguments]
        if shapes == [shapes[0]] * 2 and shapes[0]:
            return SUM
    elif function is torch.cat and [*others, *options.values()] == [1]:
        return Layer("Concat", {"axis": 1})
    elif function in _FUNCTIONS and isinstance(first, Tensor):
        return of_module(_FUNCTIONS[function](*others, **options), tuple(first.shape[1:]))
    raise Untraceable(f"it calls {getattr(function, '__name__', function)}")
