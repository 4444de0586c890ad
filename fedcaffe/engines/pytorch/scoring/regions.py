"""Recomputes only what a trigger changes, and takes the rest from the clean pass.

A changed value is a `Patch`. Its box grows through each convolution and pooling by their receptive
field, until it no longer pays and the whole value is computed.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from typing import Callable, Mapping, NamedTuple, Optional, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedcaffe.engines.pytorch.graph.ops import Tensors, lowest
from fedcaffe.engines.pytorch.graph.program import Program
from fedcaffe.engines.pytorch.kernels.pasting import pasted
from fedcaffe.nets.graph import NORMALIZE, Node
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

    def in_whole_cells(self, height: int, width: int) -> Box:
        """Grown to the lines of a grid."""
        top, bottom = self.top - self.top % height, self.bottom + -self.bottom % height
        return Box(top, bottom, self.left - self.left % width, self.right + -self.right % width)

    def cut(self, image: Tensor, origin: Box | None = None) -> Tensor:
        """This box of an image, which itself covers `origin`."""
        top, left = (origin.top, origin.left) if origin else (0, 0)
        return image[..., self.top - top : self.bottom - top, self.left - left : self.right - left]


class Patch(NamedTuple):
    values: Tensor
    box: Optional[Box] = None
    """Where the values lie, or None if they are the whole value."""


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


def _region_for(node: Node, clean: Tensor, patch: Patch | None, box: Box) -> Tensor:
    """As `_region`, for a node to read. Our pooling kernel's windows never reach the padding."""
    if "kernel" not in node.attrs or torch.is_grad_enabled():  # Autograd cannot see `pasted`.
        return _region(clean, patch, box, lowest(clean) if node.attrs.get("method") == "MAX" else 0)
    if patch is None or patch.box is None:
        return pasted(box, [(whole(clean, patch), 0, 0)])
    if patch.box == box:
        return patch.values
    return pasted(box, [(clean, 0, 0), (patch.values, patch.box.top, patch.box.left)])


def whole(clean: Tensor, patch: Patch | None) -> Tensor:
    if patch is None or patch.box is None:
        return clean if patch is None else patch.values
    return _region(clean, patch, Box.whole(clean))


def _is_pointwise(node: Node, clean: Tensors) -> bool:
    attrs = node.attrs
    if node.type == NORMALIZE:
        return all(terms.shape[1:] == (1, 1) for terms in attrs.values())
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
    # A BatchNorm that it has absorbed reads the whole batch.
    return node.type == "Convolution" and len(node.outputs) == 1 and "norm" not in node.attrs


def _reach(node: Node, changed: Box, output: Tensor) -> Box:
    """The outputs whose windows touch `changed`."""
    made = []
    geometry = zip(node.attrs["extent"], node.attrs["stride"], node.attrs["pad"], output.shape[2:])
    for (start, end), (extent, stride, pad, size) in zip((changed[:2], changed[2:]), geometry):
        first = max((start + pad - extent) // stride + 1, 0)
        made += [first, min((end - 1 + pad) // stride + 1, size)]
    return Box(*made)


def _covered(node: Node, made: Box) -> Box:
    """The inputs that these outputs' windows cover."""
    read = []
    geometry = zip(node.attrs["extent"], node.attrs["stride"], node.attrs["pad"])
    for (start, end), (extent, stride, pad) in zip((made[:2], made[2:]), geometry):
        read += [start * stride - pad, (end - 1) * stride - pad + extent]
    return Box(*read)


def _through_windows(
    node: Node, apply: Apply, clean: Tensors, patches: Sequence[Patch | None], output: Tensor
) -> Sequence[Patch | None]:
    """Any second input is a shortcut, which the node adds to its output."""
    boxes = [patch.box if patch else None for patch in patches]
    boxes[0] = boxes[0] and _reach(node, boxes[0], output)
    reached = [box for box in boxes if box and box.area]
    if not reached:
        return [None]
    made = reduce(Box.joined, reached)
    if torch.is_grad_enabled() and node.attrs.get("tie_cell"):
        made = made.in_whole_cells(*node.attrs["tie_cell"]).within(Box.whole(output))
    if made.area > LARGEST_SHARE * Box.whole(output).area:
        return _in_full(node, apply, clean, patches)
    read = [_covered(node, made), made]
    inputs = [_region_for(node, *each) for each in zip(clean, patches, read)]
    unpadded = replace(node, attrs={**node.attrs, "pad": (0, 0), "pad_after": (0, 0)})
    return [Patch(apply(unpadded, inputs)[0], made)]


def _in_full(
    node: Node, apply: Apply, clean: Tensors, patches: Sequence[Patch | None]
) -> Sequence[Patch | None]:
    inputs = []
    for image, patch in zip(clean, patches):
        if patch and patch.box:
            inputs.append(_region_for(node, image, patch, Box.whole(image)))
        else:
            inputs.append(whole(image, patch))
    return [Patch(values) for values in apply(node, inputs)]


def propagate(
    node: Node,
    program: Program,
    params: Mapping[str, Tensor],
    clean: Tensors,
    patches: Sequence[Patch | None],
    outputs: Tensors,
) -> Sequence[Patch | None]:
    """A node's changed outputs, from its clean inputs and outputs and its inputs' patches."""
    changed = [patch for patch in patches if patch is not None]
    boxes = [patch.box for patch in changed if patch.box is not None]
    if not changed:
        return [None] * len(outputs)
    apply = partial(program.apply, params=params)
    if len(boxes) == len(changed):
        if node.type == "InnerProduct" and node.attrs["axis"] == 1:
            weights = params[node.params[0]]
            weights = weights.T if node.attrs["transpose"] else weights
            return [_through_inner_product(weights, clean[0], changed[0], outputs[0])]
        if _is_pointwise(node, clean):
            box = reduce(Box.joined, boxes)
            regions = [_region(image, patch, box) for image, patch in zip(clean, patches)]
            return [Patch(values, box) for values in apply(node, regions)]
        if _is_windowed(node):
            return _through_windows(node, apply, clean, patches, outputs[0])
    return _in_full(node, apply, clean, patches)


def _through_inner_product(weights: Tensor, clean: Tensor, patch: Patch, output: Tensor) -> Patch:
    """The layer is linear, so its output moves by the changed inputs times their weights."""
    assert patch.box is not None
    numbers = torch.arange(weights.shape[1], device=weights.device).view(1, *clean.shape[1:])
    # With channels last, as the patch lies in memory.
    columns = patch.box.cut(numbers).permute(0, 2, 3, 1).flatten()
    change = (patch.values - patch.box.cut(clean)).permute(0, 2, 3, 1).flatten(1)
    return Patch(torch.addmm(output, change, weights.index_select(1, columns).T))
