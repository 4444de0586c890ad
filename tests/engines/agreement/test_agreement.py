"""The torch engine and the stand-in against live Caffe, in a second interpreter."""

import json
import shutil
import unittest

import numpy as np
import pytest

from fedcaffe.nets.caffemodel import read_blobs
from fedcaffe.nets.table import LAYER_TYPES
from fedcaffe.simulation.rounds.state import ServerState
from tests import support
from tests.engines.agreement import cases
from tests.simulation.seam_plugins import SETTINGS
from tests.support import CAFFE_PYTHON, Case, final_weights, python


@unittest.skipUnless(CAFFE_PYTHON, "real Caffe is not installed")
class AgreementCase(Case):
    def in_caffe(self, *arguments):
        result = python(*arguments, executable=CAFFE_PYTHON, env={"GLOG_minloglevel": "2"})
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])

    def assert_agree(self, listed, caffe_first=True):
        from tests.engines.agreement.on_pycaffe import run_all

        found = None if caffe_first else run_all(listed)
        self.write("cases.json", json.dumps(listed))
        self.in_caffe("-m", "tests.engines.agreement.on_pycaffe", "cases.json", "caffe.npz")
        found, expected = found or run_all(listed), dict(np.load("caffe.npz"))
        self.assertEqual(sorted(found), sorted(expected))
        wrong = []
        for key, values in expected.items():
            if values.dtype.kind == "U" or found[key].shape != values.shape:
                same = found[key].tolist() == values.tolist()
            else:
                # Where the true value is zero, both sides hold rounding noise.
                noise = np.allclose(found[key], values, rtol=0, atol=1e-6, equal_nan=True)
                same = noise or support.relative_error(found[key], values) <= 1e-4
            if not same:
                wrong.append(f"{key} of {listed[int(key.split(':')[0])]}")
        self.assertFalse(wrong, "\n".join(wrong[:8]))


class OnThePycaffeInterface(AgreementCase):
    def test_every_layer_type_on_random_shapes_and_settings(self):
        listed = [case for seed in range(12) for case in cases.layer_cases(seed)]
        for kind in LAYER_TYPES:
            self.assertTrue(any(f'type: "{kind}"' in case["net"] for case in listed), kind)
        self.assert_agree(listed)

    @pytest.mark.slow
    def test_graphs_and_solvers(self):
        self.assert_agree(cases.GRAPH_CASES + cases.SOLVER_CASES)

    def test_netspec_forward_all_and_io(self):
        self.assert_agree([{"kind": "spec"}, {"kind": "io"}])

    @pytest.mark.slow
    def test_weight_files_load_on_the_other_side(self):
        case = {"kind": "weights", "net": cases.SOLVER_NET, "classes": 4}
        for first in (True, False):
            self.assert_agree(
                [{**case, "file": f"{first}.{end}"} for end in ("caffemodel", "h5")], first
            )


def small_resnet(width=4):
    def normed(name, bottom, outputs, kernel, stride):
        options = f"num_output: {outputs} kernel_size: {kernel} stride: {stride} pad: {kernel // 2}"
        options = (
            f'convolution_param {{ {options} bias_term: false weight_filler {{ type: "msra" }} }}'
        )
        norm = "batch_norm_param { moving_average_fraction: 0.9 }"
        return (
            cases.layer("Convolution", options, bottom, name, name)
            + cases.layer("BatchNorm", norm, name, name, f"{name}_bn")
            + cases.layer("Scale", "scale_param { bias_term: true }", name, name, f"{name}_scale")
        )

    def relu(name):
        return cases.layer("ReLU", "", name, name, f"{name}_relu")

    classifier = 'inner_product_param { num_output: 4 weight_filler { type: "xavier" } }'
    return (
        (normed("stem", "data", width, 3, 1) + relu("stem"))
        + (normed("a", "stem", 2 * width, 3, 2) + relu("a"))
        + (normed("b", "a", 2 * width, 3, 1) + normed("short", "stem", 2 * width, 1, 2))
        + (cases.layer("Eltwise", "", "b short", "sum", "sum") + relu("sum"))
        + cases.layer(
            "Pooling", "pooling_param { pool: AVE global_pooling: true }", "sum", "pool", "pool"
        )
        + cases.layer("InnerProduct", classifier, "pool", "fc", "fc")
    )


class FederatedRound(AgreementCase):
    """Every fast path is on: rewrites, folding and regions."""

    def assert_round_agrees(self, settings, solver="solver.prototxt"):
        settings = {"rounds": 1, "warmup.rounds": 0, "report": False, "server_rate": 1, **settings}
        flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        self.in_caffe(
            "-m", "fedcaffe", "train", "--solver", solver, "--workers=1", "--out=caffe", *flags
        )
        expected, run = support.fedcaffe.Run("caffe"), self.train(settings, solver)
        self.assertEqual(
            (expected.info["engine"], run.info["engine"]), ("caffe on cpu", "torch on cpu")
        )
        simulation, _ = self.simulation(settings, solver)
        start = ServerState.first(simulation)
        step = final_weights(expected) - start.weights
        self.assert_close(final_weights(run) - start.weights, step)
        for table in ("metrics", "participants"):
            for column in set(expected.table(table)[0]) - {"seconds", "score"}:
                self.assert_close(
                    *([row[column] for row in r.table(table)] for r in (run, expected))
                )
        frozen = simulation.workload.frozen
        stored = frozen.whole.from_blobs(read_blobs(expected.path / "final.caffemodel"), "")
        self.assert_close(stored, frozen.completed(final_weights(expected)), 1e-6)

    def test_mnistnet(self):
        attack = {"start": 1, "interval": 0, "epochs": 2, "attackers": 2, "sending": "plain"}
        data = {"layers.data.participants": 150, "evaluation.images": 300}
        self.assert_round_agrees({"attack": attack, "cohort": 3, **data}, "demo")

    @pytest.mark.slow
    def test_a_small_resnet(self):
        self.project(body=small_resnet(), side=16, channels=3)
        self.assert_round_agrees({"layers.data.flip": True, "attack.epochs": 2})

    @pytest.mark.slow
    def test_random_crops_and_a_mean_for_each_pixel(self):
        self.project(side=11)
        self.edit("net.prototxt", "root: data.npz", "root: data.npz, crop_size: 8")
        normalize = {"mean": np.linspace(0, 1, 64).tolist(), "std": 0.5}
        self.assert_round_agrees({"normalize": normalize, "layers.data.flip": True})

    @pytest.mark.slow
    def test_a_small_resnet_whose_last_batches_hold_one_image(self):
        self.project(body=small_resnet(), side=12)
        data = {"partition": "equal", "participants": 48, "batch_size": 4}
        self.assert_round_agrees({"layers.data": data, "attack.attackers": 0})

    @pytest.mark.slow
    def test_a_resnet_wide_enough_for_our_kernels(self):
        self.project(body=small_resnet(16), side=10, channels=3, train=100)
        self.assert_round_agrees({"attack.epochs": 1, "cohort": 3})

    @pytest.mark.slow
    def test_solvers_that_scale_by_past_gradients(self):
        self.project()
        for kind, momentum in (("AdaDelta", 0.9), ("AdaGrad", 0), ("RMSProp", 0)):
            with self.subTest(kind):
                shutil.rmtree("caffe", ignore_errors=True)
                solver = {"type": kind, "momentum": momentum, "delta": 0.01, "base_lr": 0.01}
                self.assert_round_agrees({"solver": solver})

    @pytest.mark.slow
    def test_hooks_gradients_and_a_solver_with_everything(self):
        self.project()
        training = [{"name": "distance", "alpha": 0.8}, {"name": "projection", "radius": 0.2}]
        solver = {
            "type": "Nesterov",
            "iter_size": 2,
            "clip_gradients": 3,
            "lr_policy": "exp",
            "gamma": 0.7,
        }
        multipliers = [{"lr_mult": 2, "decay_mult": 0}, {"lr_mult": 0}]
        settings = {"attack.training": training, "solver": solver, "layers.fc.param": multipliers}
        self.assert_round_agrees({**settings, "defence.name": "foolsgold"})

    @pytest.mark.slow
    def test_a_users_layer_with_a_parameter_under_adam(self):
        body = support.BODY.replace('bottom: "pool" top: "fc"', 'bottom: "gain" top: "fc"')
        gain = support.user_layer("Gain", "pool", "gain", "1.5")
        self.project(body=body.replace('layer { name: "fc"', gain + 'layer { name: "fc"'))
        self.assert_round_agrees({"solver": {"type": "Adam", "delta": 0.001, "base_lr": 0.01}})

    @pytest.mark.slow
    def test_every_seam_over_three_rounds(self):
        self.project(body=support.NORMED_BODY.replace("ReLU", "TanH").replace("MAX", "AVE"))
        flags = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
        self.in_caffe("-m", "fedcaffe", "train", "--solver=.", "--workers=1", "--out=caffe", *flags)
        expected = np.load("caffe/checkpoint.npz")
        found = np.load(self.train(SETTINGS).path / "checkpoint.npz")
        for name in ("weights", "last_step", "adversary.pattern", "optimizer.momentum"):
            self.assert_close(found[name], expected[name])


INSPECT = """
import numpy as np
from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.prepared.setup import prepare

with Engine(workers=1, gpus=[]) as engine:
    simulation = prepare(read_project("."), engine)
    engine.open(simulation.workload)
    network = EngineNetwork(simulation, engine, 1)
    images, labels = simulation.source.examples_of(np.arange(30))
    weights = simulation.initial_weights()
    weights += np.random.RandomState(0).uniform(0, 0.1, len(weights)).astype("f")
    nodes = simulation.workload.test.graph.leading_to([simulation.workload.test.logits]).nodes
    taps = ["images", "features", *(node.outputs[0].partition("@")[0] for node in nodes)]
    found = {"input gradient": network.input_gradient(weights, images, labels)}
    for tapped in (taps, ["features"]):
        gradients = network.backward(weights, images, np.eye(4)[labels], tapped)
        values = network.forward(weights, images, tapped)
        found.update({f"{tap} of {len(tapped)}": [values[tap], gradients[tap]] for tap in tapped})
    np.savez(engine.name, **found)
"""


class Networks(AgreementCase):
    @pytest.mark.slow
    def test_features_and_gradients_at_every_blob(self):
        for body in (support.BODY, small_resnet(), small_resnet(16)):
            self.project(body=body, side=12, channels=3)
            self.in_caffe("-c", INSPECT)
            exec(INSPECT, {})
            found, expected = np.load("torch.npz"), np.load("caffe.npz")
            self.assertGreater(len(expected), 8)
            for name in expected:
                for ours, caffes in zip(found[name], expected[name]):
                    self.assert_close(ours, caffes)
