"""A tiny data set, net and federation, and helpers to run them."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

import numpy as np

import fedcaffe
from fedcaffe import cli
from fedcaffe.config.project import read_project
from fedcaffe.engines.availability import real_caffe
from fedcaffe.engines.engine import Engine, choose_kind
from fedcaffe.simulation.prepared.setup import prepare

ROOT = Path(__file__).resolve().parent.parent
ENGINE = choose_kind("auto").name
CAFFE_PYTHON = shutil.which(os.environ.get("CAFFE_PYTHON") or ROOT / ".caffe/bin/python")

if ENGINE == "caffe":
    caffe = real_caffe()
else:
    from fedcaffe import pycaffe

    pycaffe.install()
    import caffe

FEED = """\
layer {
  name: "data" type: "Python" top: "raw" top: "truth" include { phase: TRAIN }
  python_param { module: "layers" layer: "PartitionDataLayer"
    param_str: "{root: data.npz, batch_size: 8, participants: 12, alpha: 2, holdout: 16}" }
}
layer {
  name: "data" type: "Python" top: "raw" top: "truth" include { phase: TEST }
  python_param { module: "layers" layer: "PartitionDataLayer"
    param_str: "{root: data.npz, batch_size: 25}" }
}
layer {
  name: "poison" type: "Python" bottom: "raw" bottom: "truth" top: "data" top: "label"
  python_param { module: "layers" layer: "PoisonDataLayer"
    param_str: "{target: 2, per_batch: 3, trigger: {size: [1, 2], gap: [1, 1]}}" }
}
"""
BODY = """\
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
  pooling_param { pool: MAX kernel_size: 2 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
  inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
"""
NORMED_BODY = BODY.replace(
    'layer { name: "relu"',
    """layer { name: "bn" type: "BatchNorm" bottom: "conv" top: "conv"
  batch_norm_param { moving_average_fraction: 0.9 } }
layer { name: "gain" type: "Scale" bottom: "conv" top: "conv" scale_param { bias_term: true } }
layer { name: "relu\"""",
)
LOSS = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }\n'
SOLVER = """\
net: "net.prototxt"
base_lr: 0.05
lr_policy: "fixed"
momentum: 0.9
weight_decay: 0.0005
"""
EXPERIMENT = """\
rounds: 4
cohort: 4
warmup: {rounds: 1}
attack: {attackers: 2, shots: multi, epochs: 3}
report: false
"""


def tiny_arrays(train=256, test=60, side=8, classes=4, channels=1):
    """Each class is a bright row of its own, in noise."""
    random, arrays = np.random.RandomState(0), {}
    for split, count in (("train", train), ("test", test)):
        labels = np.arange(count) % classes
        images = random.randint(0, 90, (count, channels, side, side)).astype(np.uint8)
        images[np.arange(count), :, side - 1 - labels % side] += 150
        arrays.update({f"x_{split}": images, f"y_{split}": labels})
    return arrays


def write_project(folder, body=BODY, solver=SOLVER, experiment=EXPERIMENT, **data):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "data.npz", **tiny_arrays(**data))
    (folder / "net.prototxt").write_text(FEED + body + LOSS)
    (folder / "solver.prototxt").write_text(solver)
    (folder / "experiment.yaml").write_text(experiment)
    return folder / "solver.prototxt"


def final_weights(run):
    with np.load(Path(getattr(run, "path", run), "checkpoint.npz")) as stored:
        return stored["weights"]


def files_in(folder):
    """Each file's content, but for the lock's."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def relative_error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-12)


def python(*arguments, executable=sys.executable, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    command = [str(executable), *map(str, arguments)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=600, **options
    )


def each(cases):
    """Makes a test of each case, which workers can share as they cannot a loop of `subTest`."""

    class Expanded:
        def __init__(self, test):
            self._test = test

        def __set_name__(self, owner, name):
            delattr(owner, name)
            for number, case in enumerate(cases):
                arguments = case if isinstance(case, tuple) else (case,)
                label = re.sub(r"\W+", "_", str(arguments[0]).rpartition(":")[2])[:40].strip("_")
                label += f"_{number}" * hasattr(owner, f"{name}_{label}")
                setattr(owner, f"{name}_{label}", _with_arguments(self._test, arguments))

    return Expanded


def _with_arguments(test, arguments):
    def run(self):
        test(self, *arguments)

    vars(run).update(vars(test))  # With its marks.
    return run


class Case(unittest.TestCase):
    """Each test works in an empty folder of its own."""

    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        self.folder = Path(scratch.name).resolve()
        os.chdir(self.folder)

    def enter(self, context):
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        return stack.enter_context(context)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        self.assertIn(old, text)
        (self.folder / name).write_text(text.replace(old, new))

    def project(self, **parts):
        return write_project(self.folder, **parts)

    def train(self, settings=None, solver="solver.prototxt", **flags):
        flags = {"workers": 1, "gpu": "none", **flags}
        return fedcaffe.train(solver, settings=settings, **flags)

    def simulation(self, settings=None, solver="solver.prototxt", **options):
        """A checked study with its open engine."""
        engine = self.enter(Engine(**{"workers": 1, "gpus": [], **options}))
        simulation = prepare(read_project(solver, settings=settings), engine)
        engine.open(simulation.workload)
        return simulation, engine

    def command(self, *arguments):
        """(exit status, stdout, stderr) of the fedcaffe command, run in this process."""
        out, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            status = cli.main([str(argument) for argument in arguments])
        return status, out.getvalue(), errors.getvalue()

    def succeed(self, *arguments):
        status, out, errors = self.command(*arguments)
        self.assertEqual(status, 0, errors)
        return out

    def assert_refused(self, arguments, *fragments):
        status, _, errors = self.command(*arguments)
        self.assertEqual(status, 2, errors)
        self.assertEqual(errors.count("error: "), 1, errors)
        for fragment in fragments:
            self.assertIn(fragment, errors)

    def assert_same_run(self, one, other):
        np.testing.assert_array_equal(final_weights(one), final_weights(other))
        runs = [fedcaffe.Run(getattr(run, "path", run)) for run in (one, other)]
        for table in ("metrics", "participants", "defence", "warnings"):
            first, second = ([{**row, "seconds": 0} for row in run.table(table)] for run in runs)
            self.assertEqual(first, second)

    def assert_close(self, found, expected, tolerance=1e-4):
        self.assertEqual(np.shape(found), np.shape(expected))
        self.assertLessEqual(relative_error(found, expected), tolerance)


def user_layer(kind, bottom, top, param_str="", extra=""):
    """The prototxt of a layer from tests/layers/user_layers.py, named after its top."""
    param = f'module: "tests.layers.user_layers" layer: "{kind}" param_str: "{param_str}"'
    wiring = f'name: "{top}" type: "Python" bottom: "{bottom}" top: "{top}" {extra}'
    return f"layer {{ {wiring} python_param {{ {param} }} }}\n"


def inputs(**shapes):
    tops = " ".join(f'top: "{name}"' for name in shapes)
    dims = " ".join(f"shape {{ dim: {list(shape)} }}" for shape in shapes.values())
    return f'force_backward: true layer {{ name: "in" type: "Input" {tops} input_param {{ {dims} }} }}\n'


class NetCase(Case):
    def net(self, text, phase=caffe.TRAIN):
        return caffe.Net(str(self.write("plain.prototxt", text)), phase)

    def assert_backward_is_the_derivative(self, net, blob, output):
        random = np.random.RandomState(0)
        blob.data[...] = random.random_sample(blob.data.shape)
        seed = random.normal(size=net.forward()[output].shape)
        net.clear_param_diffs()
        net.blobs[output].diff[...] = seed
        net.backward()
        found, expected = blob.diff.copy(), np.zeros(blob.data.shape)
        for index in np.ndindex(*expected.shape):
            for sign in (1, -1):
                blob.data[index] += sign * 0.125
                expected[index] += sign * (net.forward()[output] * seed).sum() / 0.25
                blob.data[index] -= sign * 0.125
        self.assertTrue(expected.any())
        self.assert_close(found, expected)
