"""Reads values and gradients from inside a pycaffe net."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcaffe.engines.tasks import Inspection
from fedcaffe.nets.graph import blob_name
from fedcaffe.nets.workload import PhaseNet


def inspect(net: Any, side: PhaseNet, inspection: Inspection) -> list[np.ndarray]:
    """Layers that work in place overwrite a value, so each is read as the pass goes by it."""
    order = list(net.layer_dict)
    makers = {value: node.name for node in side.graph.nodes for value in node.outputs}
    places = {value: order.index(makers[value]) for value in (*inspection.taps, side.logits)}
    blobs = {value: net.blobs[blob_name(value)] for value in places}
    net.layer_dict[side.data_layer.name].feed(inspection.images, np.zeros(len(inspection.images)))
    if side.poison_layer:
        net.layer_dict[side.poison_layer.name].set_part(None)
        if inspection.poison:
            net.layer_dict[side.poison_layer.name].set_settings(inspection.poison)

    found, done = {}, -1
    for value in sorted(places, key=places.__getitem__):
        if places[value] > done:
            net.forward(start=order[done + 1], end=order[places[value]])
        found[value], done = blobs[value].data.copy(), places[value]
    if inspection.goes_backward:
        blobs[side.logits].diff[...] = inspection.gradient_at(found[side.logits])
        for value in sorted(places, key=places.__getitem__, reverse=True):
            if places[value] < done:
                net.backward(start=order[done], end=order[places[value] + 1])
            found[value], done = blobs[value].diff.copy(), places[value]
    return [found[value] for value in inspection.taps]
