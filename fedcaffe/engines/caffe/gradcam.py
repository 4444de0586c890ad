"""Grad-CAM (Selvaraju et al., 2017), written on the pycaffe interface that both engines have."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcaffe.engines.caffe.probe import load_net
from fedcaffe.nets.graph import Node, blob_name
from fedcaffe.nets.logits import predictions
from fedcaffe.nets.schema import TEST
from fedcaffe.nets.workload import Side, Workload
from layers.bilinear import upsample


class Attention(NamedTuple):
    maps: np.ndarray
    """(N, H, W) in [0, 1]: where the evidence for the predicted class is."""
    predicted: np.ndarray


def _feature_layer(side: Side) -> Node | None:
    """The last layer that gives feature maps, leaving pooling aside."""
    for node in reversed(side.graph.leading_to([side.logits]).nodes):
        shape = side.graph.shapes[node.outputs[0]]
        if len(shape) == 4 and min(shape[2:]) > 1 and node.type not in ("Pooling", "Dropout"):
            return None if node in (side.data_layer, side.poison_layer) else node
    return None


def attention(
    caffe: Any, workload: Workload, weights: Path, images: np.ndarray, part: int | None
) -> Attention | None:
    side = workload.test
    features = _feature_layer(side)
    if features is None:
        return None
    message = side.net_to_logits()
    message.force_backward = True
    net = load_net(caffe, message, TEST)
    net.copy_from(str(weights))
    net.layer_dict[side.data_layer.name].feed(images, np.zeros(len(images)))
    if side.poison_layer:
        net.layer_dict[side.poison_layer.name].set_part(part)
    net.forward()
    logits = net.blobs[blob_name(side.logits)]
    predicted = predictions(logits.data.reshape(len(images), -1))
    logits.diff[...] = np.eye(side.classes)[predicted].reshape(logits.diff.shape)
    order = list(net.layer_dict)
    net.backward(start=order[-1], end=order[order.index(features.name) + 1])
    blob = net.blobs[blob_name(features.outputs[0])]
    maps = np.maximum(0, (blob.diff.mean(axis=(2, 3), keepdims=True) * blob.data).sum(axis=1))
    return Attention(_enlarged(np.nan_to_num(maps), images.shape[2:]), predicted)


def _enlarged(maps: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    factor = max(size[0] // maps.shape[1], 1), max(size[1] // maps.shape[2], 1)
    large = upsample(maps, factor)
    # Unpadded convolutions see no border, so centre what is left of the image.
    margins = [max(want - have, 0) for want, have in zip(size, large.shape[1:])]
    large = np.pad(large, [(0, 0), *((margin // 2, margin - margin // 2) for margin in margins)])
    return large / np.maximum(large.max(axis=(1, 2), keepdims=True), 1e-30)
