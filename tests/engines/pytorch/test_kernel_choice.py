"""Which layers our CPU kernels take, and that taking them changes no run."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from fedcaffe.engines import availability
from fedcaffe.engines.pytorch.device.devices import Target
from fedcaffe.engines.pytorch.graph.rewrite import optimized
from fedcaffe.engines.pytorch.kernels import buffers, compiler
from fedcaffe.engines.tasks import Inspection
from fedcaffe.nets.resnet import resnet
from fedcaffe.simulation.rounds.network import EngineNetwork
from tests.engines.agreement import cases
from tests.engines.agreement.test_agreement import small_resnet
from tests.engines.agreement.test_kernels import convolution, dense, random_lenet, relu
from tests.engines.pytorch.test_fast_paths import POOLED
from tests.support import Case, final_weights

CPU = torch.device("cpu")


class Choice(Case):
    def nodes(self, settings=None, solver="solver.prototxt"):
        workload = self.simulation(settings, solver)[0].workload
        kept = list(workload.train.graph.losses())
        return optimized(workload.train, kept, Target.of(workload, CPU), training=True).nodes

    def test_resnet18_has_twenty_convolutions_of_which_sixteen_are_winograds(self):
        self.project(side=32, channels=3, train=40, test=5)
        self.write("net.prototxt", resnet(18, "cifar10", False))
        data = {"dataset": "auto", "root": "data.npz", "participants": 4, "holdout": 0}
        nodes = self.nodes({"layers.data": data, "attack.attackers": 0})
        left = {node.type for node in nodes if "kernel" not in node.attrs}
        self.assertEqual(left, {"Python", "SoftmaxWithLoss"})
        plans = [node.attrs["plan"] for node in nodes if "plan" in node.attrs]
        self.assertEqual(Counter(plan.is_winograd for plan in plans), {True: 16, False: 4})

    def test_other_shapes_stay_on_pytorch(self):
        self.project(body=small_resnet(16))
        for options in (
            {"group": 2},
            {"dilation": [2], "pad": [2]},
            {"kernel_size": [13], "pad": [6]},
        ):
            nodes = self.nodes({"layers.b.convolution_param": options})
            ours = [node.name for node in nodes if "plan" in node.attrs]
            self.assertEqual(ours, ["stem", "a", "short"])
        self.project(body=small_resnet(7))
        self.assertFalse(any("plan" in node.attrs for node in self.nodes()))

    def test_the_setting_turns_every_one_off(self):
        self.project(body=small_resnet(16), train=60)
        ours = self.train({"rounds": 1})
        with mock.patch.object(compiler.Kernel, "__call__", side_effect=AssertionError):
            plain = self.train({"rounds": 1, "kernels": False})
            self.train({"rounds": 1, "precision": "bfloat16"})
        self.assertFalse(np.array_equal(final_weights(ours), final_weights(plain)))
        self.assert_close(final_weights(ours), final_weights(plain))

    def assert_kernels_change_nothing(self):
        ours, plain = (self.train({"rounds": 1, "kernels": on}) for on in (True, False))
        self.assert_close(final_weights(ours), final_weights(plain))

    def test_two_pools_after_a_relu(self):
        pool = "pooling_param { kernel_size: 2 stride: 2 }"
        body = convolution("a", "data", 16, "kernel_size: 3 pad: 1") + relu("a")
        body += cases.layer("Pooling", pool, "a", "b", "b") + cases.layer(
            "Pooling", pool, "b", "c", "c"
        )
        self.project(body=body + dense("fc", "c", 4))
        self.assert_kernels_change_nothing()

    def test_the_gradient_of_a_flat_image_follows_the_pools_rule_for_ties(self):
        same, pool = "kernel_size: 3 pad: 1", "pooling_param { kernel_size: 2 stride: 2 }"
        body = convolution("a", "data", 16, same) + convolution("b", "a", 16, same)
        self.project(body=body + cases.layer("Pooling", pool, "b", "c", "c") + dense("fc", "c", 4))
        found = []
        for kernels in (True, False):
            simulation, engine = self.simulation({"kernels": kernels})
            taps = simulation.workload.test.data_layer.outputs[:1]
            flat = Inspection(np.full((2, 1, 8, 8), 0.3, np.float32), taps, labels=np.arange(2))
            found += engine.inspect(simulation.initial_weights(), flat)
        self.assert_close(*found)

    def test_a_patchs_gradient_is_that_part_of_the_whole(self):
        for body in (random_lenet(0), random_lenet(3), POOLED, small_resnet(16)):
            self.project(body=body, side=24, channels=3, train=60, test=5)
            found = []
            for kernels in (True, False):
                simulation, engine = self.simulation({"kernels": kernels, "attack.attackers": 0})
                network, first = EngineNetwork(simulation, engine, 1), simulation.initial_weights()
                images, labels = simulation.source.examples_of(np.arange(5))
                images[:, :, :12] = 0.5
                patches = np.zeros((4, 3, 24, 24), bool)
                patches[3, :, 4:9, :5] = True
                patches[0, :, 2:7, 2:7], patches[1, 1, 20:, :3], patches[2, :, 1:] = 1, 1, 1
                models = [first, first * 1.5]
                found.append([network.patch_gradients(models, images, labels, p) for p in patches])
            whole = [network.input_gradient(weights, images, labels) for weights in models]
            for patch, ours, plain in zip(patches, *found):
                self.assert_close(np.array(ours), whole * patch)
                self.assert_close(np.array(plain), whole * patch)

    def test_a_program_whose_default_type_is_double_gets_the_same_run(self):
        self.project(body=small_resnet(16), train=60)
        expected = self.train({"rounds": 2})
        self.addCleanup(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        self.assert_close(final_weights(self.train({"rounds": 2})), final_weights(expected))

    def test_a_missing_compiler_is_named(self):
        with mock.patch.object(availability, "has", lambda package: package != "llvmlite"):
            command = ["check", "--solver", "demo", "--engine", "torch"]
            self.assert_refused(command, "pip install llvmlite")

    @pytest.mark.slow
    def test_a_run_repeats_to_the_bit_whatever_the_workers_and_the_buffers_held(self):
        self.project(body=small_resnet(20), side=9)
        lent = buffers._lent

        def dirty(size):
            values = lent(size)
            values[:] = np.nan
            return values

        with mock.patch.object(buffers, "_lent", dirty):
            alone = self.train({"rounds": 2})
        self.assertTrue(np.isfinite(final_weights(alone)).all())
        self.assert_same_run(self.train({"rounds": 2}, workers=2), alone)
