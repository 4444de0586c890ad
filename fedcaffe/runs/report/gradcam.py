"""Grad-CAM (Selvaraju et al., 2017)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedcaffe.methods.network import Network
from fedcaffe.nets.graph import MODULE, NORMALIZE, blob_name
from fedcaffe.nets.logits import predictions
from fedcaffe.nets.workload import PhaseNet
from layers.bilinear import upsample


class Attention(NamedTuple):
    maps: np.ndarray
    """(N, H, W) in [0, 1]: where the evidence for the predicted class is."""
    predicted: np.ndarray


def _feature_maps(side: PhaseNet) -> str | None:
    """The last blob that holds feature maps, leaving pooling aside."""
    for node in reversed(side.graph.leading_to([side.logits]).nodes):
        for value in node.outputs[::-1] if node.type == MODULE else node.outputs[:1]:
            shape = side.graph.shapes[value]
            if len(shape) == 4 and min(shape[2:]) > 1 and node.type not in ("Pooling", "Dropout"):
                is_input = node in (side.data_layer, side.poison_layer) or node.type == NORMALIZE
                return None if is_input else blob_name(value)
    return None


def attention(
    network: Network, side: PhaseNet, weights: np.ndarray, images: np.ndarray
) -> Attention | None:
    tap, logits = _feature_maps(side), blob_name(side.logits)
    if tap is None:
        return None
    values = network.forward(weights, images, [tap, logits])
    predicted = predictions(values[logits].reshape(len(images), -1))
    gradient = network.backward(weights, images, np.eye(side.classes)[predicted], [tap])[tap]
    maps = np.maximum(0, (gradient.mean(axis=(2, 3), keepdims=True) * values[tap]).sum(axis=1))
    return Attention(_enlarged(np.nan_to_num(maps), images.shape[2:]), predicted)


def _enlarged(maps: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    factor = max(size[0] // maps.shape[1], 1), max(size[1] // maps.shape[2], 1)
    large = upsample(maps, factor)
    # Unpadded convolutions see no border, so centre what is left of the image.
    margins = [max(want - have, 0) for want, have in zip(size, large.shape[1:])]
    large = np.pad(large, [(0, 0), *((margin // 2, margin - margin // 2) for margin in margins)])
    return large / np.maximum(large.max(axis=(1, 2), keepdims=True), 1e-30)
