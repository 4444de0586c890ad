"""Each layer type of the table as a pure function of tensors, so that it can be batched.

An op takes the node's attributes, its bottoms, its blobs, and `rows`: None, or a mask of the real
rows in a padded batch.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, Optional, Sequence, Union

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedcaffe.engines.pytorch.kernels.loss import LOSS_CAP
from fedcaffe.nets.tensors import reshaped, slice_sizes

Attrs = Mapping[str, Any]
Tensors = Sequence[Tensor]
RealRows = Optional[Tensor]
Op = Callable[[Attrs, Tensors, Tensors, RealRows], Union[Tensor, Tensors]]

_ONEDNN_BLOCK = 16


def channels_last(x: Tensor) -> Tensor:
    # With one channel PyTorch cannot tell the two layouts apart, unless the strides spell it out.
    if x.shape[1] == 1:
        return x.reshape(x.shape[0], *x.shape[2:], 1).permute(0, 3, 1, 2)
    return x.contiguous(memory_format=torch.channels_last)


def lowest(x: Tensor) -> float:
    return torch.finfo(x.dtype).min


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """`values` shaped to broadcast against `like`, starting at `axis`."""
    return values.reshape([1] * axis + list(values.shape) + [1] * (like.ndim - axis - values.ndim))


def convolution(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensors:
    bias = p[1] if len(p) > 1 else None
    if _corrupts_onednn(a, x[0], p[0]):
        # Taking every stride-th pixel first is the same sum, and needs no strided kernel.
        x = [_padded(image, a["pad"], a["pad"], 0) for image in x]
        x = [image[..., :: a["stride"][0], :: a["stride"][1]] for image in x]
        a = {**a, "stride": 1, "pad": 0}
    images = x if rows is not None or a.get("planar") else map(channels_last, x)
    geometry = a["stride"], a["pad"], a["dilation"], a["group"]
    return [F.conv2d(image, p[0], bias, *geometry) for image in images]


def _corrupts_onednn(a: Attrs, image: Tensor, kernels: Tensor) -> bool:
    """oneDNN's weight gradient of a narrow, strided 1x1 convolution overruns a buffer on AVX2."""
    is_strided_1x1 = kernels.shape[2:] == (1, 1) and max(a["stride"]) > 1
    return image.device.type == "cpu" and is_strided_1x1 and kernels.shape[1] < _ONEDNN_BLOCK


def deconvolution(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensors:
    bias = p[1] if len(p) > 1 else None
    geometry = a["stride"], a["pad"], 0, a["group"], a["dilation"]
    return [F.conv_transpose2d(image, p[0], bias, *geometry) for image in x]


def pooling(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    image, kernel, stride, pad, after = x[0], a["extent"], a["stride"], a["pad"], a["pad_after"]
    is_max = a["method"] == "MAX"
    if is_max and rows is None and not image.requires_grad:
        return _max_of_slices(_padded(image, pad, after, lowest(image)), kernel, stride)
    if all(last <= first <= k // 2 for k, first, last in zip(kernel, pad, after)):
        return (F.max_pool2d if is_max else F.avg_pool2d)(image, kernel, stride, pad)
    if is_max:
        return F.max_pool2d(_padded(image, pad, after, lowest(image)), kernel, stride)
    sums = F.avg_pool2d(_padded(image, pad, after, 0), kernel, stride, divisor_override=1)
    # Caffe's divisor counts the padding, and not what a window reaches beyond it.
    heights, widths = (
        (size + 2 * first - s * torch.arange(count, device=image.device)).clamp(max=k)
        for size, count, k, s, first in zip(image.shape[2:], sums.shape[2:], kernel, stride, pad)
    )
    return sums / (heights[:, None] * widths)


def _padded(image: Tensor, pad: Sequence[int], after: Sequence[int], value: float) -> Tensor:
    sides = (pad[1], after[1], pad[0], after[0])
    return F.pad(image, sides, value=value) if any(sides) else image


def _max_of_slices(image: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Several times as fast as max_pool2d, which also finds where each maximum is."""
    for axis, size, step in zip((2, 3), kernel, stride):
        windows = image.unfold(axis, size, step).unbind(-1)
        image = windows[0]
        for window in windows[1:]:
            image = torch.maximum(image, window)
    return image


def local_response(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    size, squares = a["local_size"], x[0] * x[0]
    if a["region"] == "ACROSS_CHANNELS":
        padded = F.pad(squares, (0, 0, 0, 0, size // 2, size // 2))
        scale = a["k"] + a["alpha"] * padded.unfold(1, size, 1).mean(-1)
    else:
        scale = 1 + a["alpha"] * F.avg_pool2d(F.pad(squares, [size // 2] * 4), size, 1)
    return x[0] * scale.pow(-a["beta"])


def inner_product(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    weights = p[0].T if a["transpose"] else p[0]
    return F.linear(x[0].flatten(a["axis"]), weights, p[1] if len(p) > 1 else None)


def batch_norm(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    """Blobs: the mean and variance, moved in place in training; then any fused Scale's."""
    values = x[0] if x[0].ndim > 1 else x[0][:, None]
    mean, variance, gain, bias = (*p, None, None)[:4]
    assert mean is not None and variance is not None
    momentum = 1 - a["fraction"]
    # With an axis of size 1, PyTorch's kernel can mistake the layout and give wrong gradients.
    if rows is None and min(values.shape) > 1:
        # Never a view of it: a ReLU in place on a view has a slow backward pass.
        return F.batch_norm(values, mean, variance, gain, bias, not a["stored"], momentum, a["eps"])
    used_mean, used_variance = mean, variance
    if not a["stored"]:
        used_mean, used_variance, count = _moments(values, rows)
        mean.add_(momentum * (used_mean.detach() - mean))
        unbiased = used_variance.detach() * count / (count - 1).clamp(min=1)
        variance.add_(momentum * (unbiased - variance))
    factor = torch.rsqrt(used_variance + a["eps"]) * (1 if gain is None else gain)
    normed = (values - _along(used_mean, 1, values)) * _along(factor, 1, values)
    return (normed if bias is None else normed + _along(bias, 1, values)).reshape(x[0].shape)


def _moments(values: Tensor, rows: RealRows) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and biased variance over the real rows, and its number of values."""
    rows = values.new_ones(values.shape[0]) if rows is None else rows
    by_row = values.reshape(*values.shape[:2], -1).float()
    count = rows.sum() * by_row.shape[2]
    mean = (by_row.sum(2) * rows[:, None]).sum(0) / count
    variance = ((by_row - mean[:, None]).square().sum(2) * rows[:, None]).sum(0) / count
    return mean, variance, count


def scale(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    factor, *bias = (_along(operand, a["axis"], x[0]) for operand in (*x[1:], *p))
    return x[0] * factor + bias[0] if bias else x[0] * factor


def relu(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    if a["negative_slope"]:
        return F.leaky_relu(x[0], a["negative_slope"])
    return F.relu(x[0], inplace=a.get("overwrite", False))


def dropout(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    """A second bottom is a mask that was drawn beforehand."""
    return x[0] * x[1].to(x[0].dtype) if len(x) > 1 else F.dropout(x[0], a["ratio"])


def _log_base(a: Attrs) -> float:
    return 1.0 if a["base"] == -1 else math.log(a["base"])


def _affine(a: Attrs, x: Tensors) -> Tensor:
    return x[0] * a["scale"] + a["shift"]


def eltwise(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    if a["operation"] == "MAX":
        # In Caffe the second bottom wins a tie with the first, and later ones lose ties.
        result = torch.where(x[0] > x[1], x[0], x[1])
        for other in x[2:]:
            result = torch.where(other > result, other, result)
        return result
    terms = [term if c == 1 else term * c for term, c in zip(x, a["coefficients"])]
    result = terms[0]
    for term in terms[1:]:
        result = result + term if a["operation"] == "SUM" else result * term
    return result


def crop(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    result = x[0]
    for axis, offset in enumerate(a["offsets"], a["axis"]):
        result = result.narrow(axis, offset, x[1].shape[axis])
    return result


def dummy_data(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensors:
    tops = []
    for shape, filler in zip(a["shapes"], a["fillers"]):
        if filler.type == "constant":
            tops.append(torch.full(shape, float(filler.value), device=a.get("device")))
        else:
            random = np.random.RandomState(int(torch.randint(2**31, ())))
            tops.append(torch.as_tensor(filler.draw(shape, random), device=a.get("device")))
    return tops


def _by_label(a: Attrs, x: Tensors, rows: RealRows) -> tuple[Tensor, Tensor, Tensor]:
    """Scores as (outer, classes, inner), labels as (outer, 1, inner), and which labels count."""
    axis = a["axis"]
    scores = x[0].reshape(math.prod(x[0].shape[:axis]), x[0].shape[axis], -1).float()
    labels = x[1].detach().long()
    counted = torch.ones_like(labels) if a["ignore"] is None else (labels != a["ignore"]).long()
    if rows is not None:
        counted = counted * _along(rows, 0, counted).long()
    shape = (scores.shape[0], 1, -1)
    return scores, (labels * counted).reshape(shape), counted.reshape(shape)


def softmax_loss(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensors:
    scores, labels, counted = _by_label(a, x, rows)
    losses = -scores.log_softmax(1).gather(1, labels)
    losses = losses.detach().clamp(max=LOSS_CAP) + (losses - losses.detach())
    outer = scores.shape[0] * (1 if rows is None else rows.mean())
    divisor: Any = {"FULL": outer * scores.shape[2], "BATCH_SIZE": outer, "NONE": 1}.get(
        a["divisor"]
    )
    loss = (losses * counted).sum() / (counted.sum().clamp(min=1) if divisor is None else divisor)
    return [loss, x[0].detach().softmax(a["axis"])] if a["tops"] == 2 else [loss]


def euclidean_loss(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    count = x[0].shape[0]
    squares = (x[0].reshape(count, -1) - x[1].reshape(count, -1)).square().sum(1)
    return squares.mean() / 2 if rows is None else (squares * rows).sum() / rows.sum() / 2


def accuracy(a: Attrs, x: Tensors, p: Tensors, rows: RealRows) -> Tensor:
    scores, labels, counted = _by_label(a, [x[0].detach(), x[1]], rows)
    own = scores.gather(1, labels)
    later = torch.arange(scores.shape[1], device=scores.device)[:, None] > labels
    ahead = ((scores > own) | ((scores == own) & later)).sum(1, keepdim=True)
    return ((ahead < a["top_k"]) * counted).sum() / counted.sum()


OPS: dict[str, Op] = {
    "Input": lambda a, x, p, rows: [],
    "DummyData": dummy_data,
    "Convolution": convolution,
    "Deconvolution": deconvolution,
    "Pooling": pooling,
    "LRN": local_response,
    "InnerProduct": inner_product,
    "BatchNorm": batch_norm,
    "Scale": scale,
    "Bias": lambda a, x, p, rows: x[0] + _along([*x, *p][1], a["axis"], x[0]),
    "Normalize": lambda a, x, p, rows: (x[0] - a["mean"]) / a["std"],
    "Dropout": dropout,
    "PReLU": lambda a, x, p, rows: torch.where(x[0] > 0, x[0], x[0] * _along(p[0], 1, x[0])),
    "ReLU": relu,
    "ELU": lambda a, x, p, rows: F.elu(x[0], a["alpha"]),
    "Sigmoid": lambda a, x, p, rows: x[0].sigmoid(),
    "TanH": lambda a, x, p, rows: x[0].tanh(),
    "Exp": lambda a, x, p, rows: (_affine(a, x) * _log_base(a)).exp(),
    "Log": lambda a, x, p, rows: _affine(a, x).log() / _log_base(a),
    "Power": lambda a, x, p, rows: _affine(a, x).pow(a["power"]),
    "Threshold": lambda a, x, p, rows: (x[0] > a["threshold"]).to(x[0].dtype),
    "AbsVal": lambda a, x, p, rows: x[0].abs(),
    "BNLL": lambda a, x, p, rows: F.softplus(x[0]),
    "Eltwise": eltwise,
    "Concat": lambda a, x, p, rows: torch.cat(list(x), a["axis"]),
    "Slice": lambda a, x, p, rows: x[0].split(slice_sizes(tuple(x[0].shape), a), a["axis"]),
    "Split": lambda a, x, p, rows: [x[0]] * a["tops"],
    "Silence": lambda a, x, p, rows: [],
    "Crop": crop,
    "Flatten": lambda a, x, p, rows: x[0].flatten(a["start"], a["end"]),
    "Reshape": lambda a, x, p, rows: x[0].reshape(reshaped(tuple(x[0].shape), a)),
    "Softmax": lambda a, x, p, rows: x[0].softmax(a["axis"]),
    "SoftmaxWithLoss": softmax_loss,
    "EuclideanLoss": euclidean_loss,
    "Accuracy": accuracy,
}


def apply(kind: str, attrs: Attrs, x: Tensors, p: Tensors, rows: RealRows = None) -> Tensors:
    result = OPS[kind](attrs, x, p, rows)
    return [result] if isinstance(result, Tensor) else result
