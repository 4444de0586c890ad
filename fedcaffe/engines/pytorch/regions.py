"""Recomputes only what a trigger changes, and takes the rest from the clean pass.

A changed value is a `Patch`. Its box grows through each convolution and pooling by their receptive
field, until it no longer pays and the whole value is computed.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, NamedTuple, Optional, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedcaffe.engines.pytorch.ops import Tensors, lowest
from fedcaffe.nets.graph import Node
from fedcaffe.nets.table import LAYER_TYPES

LARGEST_SHARE = 0.7
"""Beyond this share of a feature map, cutting and pasting costs more than it saves."""

Apply = Callable[[Node, Tensors], Tensors]


class Box(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def around(cls, mask: np.ndarray) -> Box | None:
        rows, columns = np.nonzero(mask)
        if not len(rows):
            return None
        return cls(int(rows.min()), int(rows.max()) + 1, int(columns.min()), int(columns.max()) + 1)

    @classmethod
    def whole(cls, image: Tensor) -> Box:
        return cls(0, image.shape[2], 0, image.shape[3])

    @property
    def area(self) -> int:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    def within(self, other: Box) -> Box:
        return Box(*(pick(a, b) for pick, a, b in zip((max, min, max, min), self, other)))

    def joined(self, other: Box) -> Box:
        return Box(*(pick(a, b) for pick, a, b in zip((min, max, min, max), self, other)))

    def cut(self, image: Tensor, origin: Box | None = None) -> Tensor:
        """This box of an image, which itself covers `origin`."""
        top, left = (origin.top, origin.left) if origin else (0, 0)
        return image[..., self.top - top : self.bottom - top, self.left - left : self.right - left]


class Patch(NamedTuple):
    values: Tensor
    box: Optional[Box] = None
    """None if `values` is the whole value."""


def _region(clean: Tensor, patch: Patch | None, box: Box, fill: float = 0) -> Tensor:
    """A box of the changed value, padded where it reaches outside."""
    inside = box.within(Box.whole(clean))
    if patch is None:
        values = inside.cut(clean)
    elif patch.box is None or inside.within(patch.box) == inside:
        values = inside.cut(patch.values, patch.box)
    else:
        is_planar = clean.is_cuda and clean.is_contiguous()
        order = torch.contiguous_format if is_planar else torch.channels_last
        values = inside.cut(clean).clone(memory_format=order)
        common = inside.within(patch.box)
        common.cut(values, inside).copy_(common.cut(patch.values, patch.box))
    if inside == box:
        return values
    sides = (inside.left - box.left, box.right - inside.right)
    return F.pad(values, (*sides, inside.top - box.top, box.bottom - inside.bottom), value=fill)


def whole(clean: Tensor, patch: Patch | None) -> Tensor:
    if patch is None or patch.box is None:
        return clean if patch is None else patch.values
    return _region(clean, patch, Box.whole(clean))


def _is_pointwise(node: Node, clean: Tensors) -> bool:
    attrs = node.attrs
    if node.type not in LAYER_TYPES or not LAYER_TYPES[node.type].pointwise:
        return False
    if node.type in ("Scale", "Bias"):
        return len(clean) == 1 and attrs["axis"] + attrs["axes"] <= 2
    return bool(attrs.get("axis", 1) == 1 and attrs.get("stored", True) and not attrs.get("ratio"))


def _is_windowed(node: Node) -> bool:
    if node.type == "Pooling":
        # An average over a window that overhangs the padding has a divisor of its own.
        overhangs = any(a > p for a, p in zip(node.attrs["pad_after"], node.attrs["pad"]))
        return node.attrs["method"] == "MAX" or not overhangs
    return node.type == "Convolution" and len(node.inputs) == 1


def _reach(node: Node, changed: Box, output: Tensor) -> tuple[Box, Box]:
    """The outputs whose windows touch `changed`, and the inputs that those windows cover."""
    made, read = [], []
    geometry = zip(node.attrs["extent"], node.attrs["stride"], node.attrs["pad"], output.shape[2:])
    for (start, end), (extent, stride, pad, size) in zip((changed[:2], changed[2:]), geometry):
        first = max((start + pad - extent) // stride + 1, 0)
        last = min((end - 1 + pad) // stride, size - 1)
        made += [first, last + 1]
        read += [first * stride - pad, last * stride - pad + extent]
    return Box(*made), Box(*read)


def propagate(
    node: Node, apply: Apply, clean: Tensors, patches: Sequence[Patch | None], outputs: Tensors
) -> Sequence[Patch | None]:
    """A node's changed outputs, from its clean inputs and outputs and its inputs' patches."""
    changed = [patch for patch in patches if patch is not None]
    boxes = [patch.box for patch in changed if patch.box is not None]
    if not changed:
        return [None] * len(outputs)
    if len(boxes) == len(changed):
        box = boxes[0]
        if _is_pointwise(node, clean):
            for other in boxes[1:]:
                box = box.joined(other)
            regions = [_region(image, patch, box) for image, patch in zip(clean, patches)]
            return [Patch(values, box) for values in apply(node, regions)]
        if _is_windowed(node):
            made, read = _reach(node, box, outputs[0])
            if not made.area:
                return [None]
            if made.area <= LARGEST_SHARE * Box.whole(outputs[0]).area:
                fill = lowest(clean[0]) if node.attrs.get("method") == "MAX" else 0
                unpadded = replace(node, attrs={**node.attrs, "pad": (0, 0), "pad_after": (0, 0)})
                return [
                    Patch(apply(unpadded, [_region(clean[0], changed[0], read, fill)])[0], made)
                ]
    return [Patch(values) for values in apply(node, list(map(whole, clean, patches)))]


def through_inner_product(weights: Tensor, clean: Tensor, patch: Patch, output: Tensor) -> Patch:
    """The layer is linear, so its output moves by the changed inputs times their weights."""
    assert patch.box is not None
    columns = patch.box.cut(weights.reshape(len(weights), *clean.shape[1:])).flatten(1)
    return Patch(torch.addmm(output, (patch.values - patch.box.cut(clean)).flatten(1), columns.T))
