"""LASA, MARS, FedDLAD, CrowdGuard and critical layers give what their authors' code gave."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe.methods.attacks.critical_layers import crafted, critical
from fedcaffe.nets.weights import Entry, LayerBlobs, Layout
from layers.data.batches import Examples
from tests.methods.defences.support import aggregate
from tests.methods.test_authors_vectors import stored
from tests.support import relative_error

each_case = pytest.mark.parametrize("case", range(3))
SPANS = [slice(0, 72), slice(72, 84), slice(84, 120), slice(120, 123)]
"""Of a perceptron of 6, 12 and 3 units."""


def normalized_net(as_in_caffe):
    """Two convolutions with BatchNorm, and a last layer. Caffe has its scales in a further layer."""
    scale = "scale" if as_in_caffe else "bn"
    tensors = [
        ("conv1", "parameter", (24, 2, 2, 2)),
        *[(f"{scale}1", "parameter", (24,))] * 2,
        ("conv2", "parameter", (6, 24, 1, 1)),
        *[(f"{scale}2", "parameter", (6,))] * 2,
        ("fc", "parameter", (3, 6)),
        ("fc", "parameter", (3,)),
        *(("bn1", role, (24,)) for role in ("mean", "variance")),
        *(("bn2", role, (6,)) for role in ("mean", "variance")),
    ]
    entries, size = {}, 0
    for number, (layer, role, shape) in enumerate(tensors):
        span = slice(size, size := size + math.prod(shape))
        entries[str(number)] = Entry(layer, role, shape, span, 1, 1)
    layers = {}
    for name in "conv1 bn1 scale1 conv2 bn2 scale2 fc".split():
        if keys := tuple(key for key in entries if entries[key].layer == name):
            layers[name] = LayerBlobs("Scale" if name.startswith("scale") else name, keys, None)
    return Layout(entries, layers, size - 60, size)


def perceptron(weights, images, taps=None):
    first, bias, second, last_bias = (weights[span] for span in SPANS)
    hidden = np.maximum(images @ first.reshape(12, 6).T + bias, 0)
    return {"hidden": hidden, "logits": hidden @ second.reshape(3, 12).T + last_bias}


@each_case
def test_lasa(case):
    theirs = stored("lasa", case)
    step = aggregate("lasa", theirs.updates, layout=normalized_net(False), compared=slice(None))[0]
    assert relative_error(step, theirs.step) < 1e-6


@each_case
@pytest.mark.parametrize("as_in_caffe", [False, True])
def test_mars(as_in_caffe, case):
    theirs, layout = stored("mars", case), normalized_net(as_in_caffe)
    _, weights, state = aggregate("mars", theirs.updates, layout=layout, weights=theirs.weights)
    assert_allclose(state["score"], theirs.energies.mean(axis=1), rtol=1e-5)
    assert_array_equal(weights, theirs.kept / 20)


@each_case
def test_feddlad(case):
    theirs = stored("feddlad", case)
    known = {"weights": theirs.weights, "samples": theirs.samples}
    step, weights, _ = aggregate("feddlad", theirs.updates, **known)
    assert_array_equal(weights > 0, theirs.kept)
    assert relative_error(step, theirs.step) < 1e-6


@each_case
def test_crowdguard(case):
    theirs = stored("crowdguard", case)
    _, weights, state = aggregate(
        "crowdguard",
        theirs.updates,
        weights=theirs.weights,
        network=SimpleNamespace(forward=perceptron, layer_taps=()),
        data_of=lambda id: Examples(theirs.images[id], theirs.labels[id]),
    )
    assert_array_equal(state["score"], theirs.votes.mean(axis=0))
    assert_array_equal(weights, theirs.kept / theirs.kept.sum())


@each_case
def test_critical_layers(case):
    theirs = stored("critical_layers", case)

    def success(weights):
        return np.mean(perceptron(weights, theirs.images)["logits"].argmax(axis=1) == 2)

    spans = critical(SPANS, theirs.clean, theirs.poisoned, success, theirs.tau)
    assert spans == [SPANS[index] for index in theirs.order if index >= 0]
    assert_allclose(crafted(theirs.mean, theirs.update, spans, 0.5), theirs.sent, atol=1e-6)
