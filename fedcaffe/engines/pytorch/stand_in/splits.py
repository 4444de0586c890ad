"""Inserts Split layers where a top has several readers, under the names that Caffe gives them."""

from __future__ import annotations

from collections import Counter

from fedcaffe.nets.graph import Wiring, with_phase
from fedcaffe.nets.prototxt import NetFile
from fedcaffe.nets.schema import Message, pb
from layers.loading.settings import InputError


def with_splits(net: NetFile) -> list[tuple[Message, str]]:
    """Each layer of a net that is `in_state`, with where it is written."""
    layers = [with_phase(layer, net.message.state.phase) for layer in net.message.layer]
    wiring, links, readers = Wiring(), [], Counter[str]()
    for index, layer in enumerate(layers):
        try:
            inputs, outputs = wiring.connect(layer)
        except InputError as error:
            raise InputError(f"{net.where(index)}: {error}") from error
        links.append((inputs, outputs))
        readers.update(inputs)
        readers.update(value for value, weight in zip(outputs, layer.loss_weight) if weight)

    result = []
    branches: dict[str, list[str]] = {}
    for index, (layer, (inputs, outputs)) in enumerate(zip(layers, links)):
        for position, value in enumerate(inputs):
            if value in branches:
                layer.bottom[position] = branches[value].pop(0)
        result.append((layer, net.where(index)))
        for position, value in enumerate(outputs):
            if readers[value] > 1:
                split = _split(layer, position, readers[value])
                branches[value] = list(split.top[bool(split.loss_weight) :])
                result.append((split, net.where(index)))
    return result


def _split(layer: Message, position: int, count: int) -> Message:
    name = f"{layer.top[position]}_{layer.name}_{position}_split"
    tops = [f"{name}_{branch}" for branch in range(count)]
    split = pb.LayerParameter(name=name, type="Split", bottom=[layer.top[position]], top=tops)
    if layer.loss_weight and layer.loss_weight[position]:
        split.loss_weight.extend([layer.loss_weight[position], *[0] * (count - 1)])
        layer.loss_weight[position] = 0
    return split
