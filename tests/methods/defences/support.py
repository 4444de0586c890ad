from types import SimpleNamespace

import numpy as np

from fedcaffe import Context
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.optimizers import SGD, advance
from fedcaffe.nets.weights import Entry, LayerBlobs, Layout
from fedcaffe.simulation.rounds.aggregation import decide
from fedcaffe.simulation.rounds.server import settle
from layers.data.batches import Examples


def layout_of(size, classes=1, statistics=0):
    """One weight matrix, then optionally a BatchNorm's variances."""
    parameters = size - statistics
    entries = {
        "fc/0": Entry(
            "fc", "parameter", (classes, parameters // classes), slice(0, parameters), 1, 1
        )
    }
    if statistics:
        entries["bn/1"] = Entry("bn", "variance", (statistics,), slice(parameters, size), 0, 0)
    return Layout(entries, {"fc": LayerBlobs("InnerProduct", ("fc/0",), None)}, parameters, size)


def context_for(updates, classes=1, statistics=0, root=None, **fields):
    """The server's view of a linear model."""
    count, size = updates.shape
    layout = layout_of(size, classes, statistics)
    matrix = layout.entries["fc/0"]

    def logits(weights, images):
        return images @ matrix.of(weights).T

    def unmoved(weights, *task, **options):
        return np.zeros_like(weights)

    probes = np.random.RandomState(0).random_sample((4, *matrix.shape[1:]))
    defaults = {
        "round": 1,
        "ids": np.arange(count),
        "samples": np.ones(count),
        "layout": layout,
        "weights": np.zeros(size, np.float32),
        "compared": slice(layout.parameters),
        "random": np.random.RandomState(0),
        "server_rate": 1,
        "base_lr": 1,
        "weight_decay": 0,
        "train_on_root": lambda: np.array(np.ones(size) if root is None else root, np.float32),
        "network": SimpleNamespace(
            classes=classes,
            image_shape=matrix.shape[1:],
            random_inputs=lambda random, count: np.float32(random.rand(count, *matrix.shape[1:])),
            logits=logits,
            train=unmoved,
            forward=lambda weights, images, taps: {"features": logits(weights, images)},
            layer_taps=["features"],
        ),
        "root_set": lambda: (probes, np.zeros(4, int)),
        "data_of": lambda id: Examples(probes, np.zeros(4, int)),
        "gradients": -updates,
    }
    return Context(**{**defaults, **fields})


def as_matrix(rows):
    return np.array(rows, np.float32).reshape(len(rows), -1)


def aggregate(name, rows, options=None, state=None, **context):
    updates = as_matrix(rows)
    defence = DEFENCES[name](name=name, **options or {})
    return defence.aggregate(updates, context_for(updates, **context), state or {})


def serve(name, rows, options=None, clip=None, noise=0, **fields):
    """The decision, with the global model that follows from it as `weights`."""
    updates = as_matrix(rows)
    defence, context = DEFENCES[name](name=name, **options or {}), context_for(updates, **fields)
    decision = decide(updates, context, [defence], [{}], clip)
    weights, _ = advance(SGD(), decision.step, context, {})
    decision.warnings.extend(settle(weights, noise, context))
    return SimpleNamespace(weights=weights, **vars(decision))
