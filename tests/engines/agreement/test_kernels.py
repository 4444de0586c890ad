"""Our CPU kernels against live Caffe, on random shapes with odd sizes and short batches."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from tests.engines.agreement.cases import layer
from tests.engines.agreement.test_agreement import AgreementCase

# Run by each engine, on each folder's project: one participant's gradients, and the logits.
MEASURE = """
import numpy as np
from dataclasses import replace
from pathlib import Path
from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Request
from fedcaffe.simulation.prepared.setup import prepare

for folder in sorted(Path().glob("net*/solver.prototxt")):
    with Engine(workers=1, gpus=[]) as engine:
        simulation = prepare(read_project(folder), engine)
        engine.open(simulation.workload)
        layout, weights = simulation.workload.layout, simulation.initial_weights()
        task = replace(simulation.roster.honest_task(1, 0), gradients=True)
        trained = engine.train(weights, [task])
        size = layout.parameters
        moved = np.concatenate([trained.gradients[0][:size], trained.updates[0][size:]])
        found = {key.replace("/", " "): entry.of(moved) for key, entry in layout.entries.items()}
        request = Request(np.arange(7), (None, -1), simulation.workload.poison)
        found["logits"] = engine.logits(weights, [request])[0]
        np.savez(folder.with_name(engine.name), **found)
"""
FILLER = 'filler { type: "uniform" min: 0.5 max: 1 }'


def convolution(name, bottom, outputs, geometry, bias=f"bias_{FILLER}"):
    options = f'num_output: {outputs} {geometry} weight_filler {{ type: "xavier" }} {bias}'
    return layer("Convolution", f"convolution_param {{ {options} }}", bottom, name, name)


def dense(name, bottom, outputs):
    options = f'inner_product_param {{ num_output: {outputs} weight_filler {{ type: "xavier" }} }}'
    return layer("InnerProduct", options, bottom, name, name)


def normed(r, name, bottom, outputs, geometry):
    """A convolution, which may have a BatchNorm, with or without a Scale and its bias."""
    if r.random() < 0.3:
        return convolution(name, bottom, outputs, geometry)
    text = convolution(name, bottom, outputs, geometry, "bias_term: false")
    text += layer(
        "BatchNorm", "batch_norm_param { moving_average_fraction: 0.8 }", name, name, f"{name}n"
    )
    scale = r.choice([None, "", f"bias_term: true bias_{FILLER}"])
    if scale is not None:
        text += layer("Scale", f"scale_param {{ {FILLER} {scale} }}", name, name, f"{name}s")
    return text


def relu(name):
    return layer("ReLU", "", name, name, f"{name}r")


def random_body(seed):
    r = random.Random(seed)
    first, second, third = (r.choice([16, 20, 31, 32, 37, 48, 70]) for _ in range(3))
    same = r.choice(["kernel_size: 3 pad: 1", "kernel_size: 3 pad: 1", "kernel_size: 5 pad: 2"])
    other = r.choice(
        [
            "kernel_size: 3 stride: 2 pad: 1",
            "kernel_size: 1 stride: 2",
            "kernel_size: [2, 3] stride: [1, 2] pad: [1, 0]",
            "kernel_size: 3 pad: [2, 0]",
        ]
    )
    pool = f"pooling_param {{ kernel_size: {r.randint(2, 3)} stride: {r.choice([1, 1, 2])} }}"
    return (
        (normed(r, "a", "data", first, f"kernel_size: 3 pad: {r.randint(0, 1)}") + relu("a"))
        + (normed(r, "b", "a", second, "kernel_size: 3 pad: 1") + relu("b") * r.randint(0, 1))
        + normed(r, "c", "b", first, same)
        + layer("Eltwise", "", r.choice(["a c", "c a"]), "sum", "sum")
        + relu("sum") * r.randint(0, 1)
        + (normed(r, "d", "sum", third, other) + relu("d"))
        + layer("Pooling", pool, "d", "pool", "pool")
        + (dense("wide", "pool", 19) + relu("wide") + dense("fc", "wide", 4))
    )


def random_lenet(seed):
    """A net that trains on compiled steps, and starts with a pooled convolution."""
    r = random.Random(seed)
    pool = "pooling_param { kernel_size: 2 stride: 2 }"
    first = r.choice(["kernel_size: 3 pad: 1", "kernel_size: 5", "kernel_size: [3, 5] pad: [1, 0]"])
    leaky = layer("ReLU", "relu_param { negative_slope: 0.1 }", "wide", "wide", "leaky")
    return (
        (convolution("a", "data", r.choice([16, 20, 29]), first) + relu("a") * r.randint(0, 1))
        + layer("Pooling", pool, "a", "p", "p")
        + (convolution("b", "p", r.choice([16, 50]), "kernel_size: 5 pad: 2") + relu("b"))
        + layer("Pooling", pool, "b", "q", "q")
        + (dense("wide", "q", r.choice([7, 53])) + r.choice([relu("wide"), leaky]))
        + dense("fc", "wide", 4)
    )


class Kernels(AgreementCase):
    def add_project(self, name, body, images, batch, height, width, blank_rows=0):
        """One participant holds `images`, and takes steps too small to amplify any rounding."""
        self.project(body=body, solver='net: "net.prototxt" base_lr: 1e-9 lr_policy: "fixed"')
        Path(name).mkdir()
        for file in ("net.prototxt", "solver.prototxt"):
            Path(file).rename(Path(name, file))
        pixels = np.random.RandomState(0).randint(0, 256, (images + 7, 3, height, width), np.uint8)
        pixels[:, :, :blank_rows] = 0
        labels = np.arange(len(pixels)) % 4
        splits = {
            "x_train": pixels[7:],
            "y_train": labels[7:],
            "x_test": pixels[:7],
            "y_test": labels[:7],
        }
        np.savez(Path(name, "data.npz"), **splits)
        data = {"participants": 1, "holdout": 0, "batch_size": batch}
        self.write(f"{name}/experiment.yaml", json.dumps({"cohort": 1, "layers": {"data": data}}))

    def assert_engines_agree(self):
        self.in_caffe("-c", MEASURE)
        exec(MEASURE, {})
        for folder in (path.parent for path in Path().glob("net*/solver.prototxt")):
            found, expected = (np.load(folder / f"{name}.npz") for name in ("torch", "caffe"))
            largest = max(np.abs(expected[key]).max() for key in expected)
            for key in expected:
                with self.subTest(net=folder.name, blob=key):
                    if np.abs(expected[key]).max() > 1e-5 * largest:
                        self.assert_close(found[key], expected[key])
                    else:  # A shift that a later BatchNorm takes away has only rounding noise.
                        self.assertLess(np.abs(found[key]).max(), 1e-5 * largest)

    @pytest.mark.slow
    def test_random_nets(self):
        for seed in range(10):
            r = random.Random(seed)
            batch = r.randint(3, 7)
            sizes = batch + r.randint(1, 2), batch, r.randint(9, 14), r.randint(9, 14)
            self.add_project(f"net{seed}", random_body(seed), *sizes)
        self.assert_engines_agree()

    @pytest.mark.slow
    def test_random_nets_like_mnistnet(self):
        for seed in range(5):
            self.add_project(
                f"net{seed}", random_lenet(seed), 11 + seed, 9, 12, 16, blank_rows=seed
            )
        self.assert_engines_agree()

    @pytest.mark.slow
    def test_layers_that_share_statistics_move_them_in_the_order_written(self):
        shared = 'param { name: "mean" } param { name: "variance" } param { name: "count" }'
        body = ""
        for name in "ab":
            body += convolution(name, "data", 16, "kernel_size: 3", "bias_term: false")
            options = f"{shared} batch_norm_param {{ moving_average_fraction: 0.5 }}"
            body += layer("BatchNorm", options, name, name, f"{name}n")
        body += layer("Eltwise", "", "a b", "sum", "sum") + dense("fc", "sum", 4)
        self.add_project("net", body, 4, 4, 6, 6)
        self.assert_engines_agree()

    @pytest.mark.slow
    def test_blank_pixels_and_a_bias_of_zero_pass_no_gradient(self):
        same = "kernel_size: 3 pad: 1"
        body = convolution("a", "data", 16, same, "") + relu("a")
        body += convolution("b", "a", 16, same, "") + relu("b") + dense("fc", "b", 4)
        self.add_project("net", body, 4, 4, 9, 9, blank_rows=5)
        self.assert_engines_agree()
