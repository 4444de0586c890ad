"""Which layers our CPU kernels take, how exact they are, and their cache and memory."""

import gc
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fedcaffe.engines import availability
from fedcaffe.engines.pytorch.device.devices import Target
from fedcaffe.engines.pytorch.graph.rewrite import optimized
from fedcaffe.engines.pytorch.kernels import buffers, compiler
from fedcaffe.engines.pytorch.kernels.convolution import Convolution, Layer
from fedcaffe.engines.pytorch.kernels.dense import Dense, Sizes
from fedcaffe.engines.pytorch.kernels.operation import applied
from fedcaffe.engines.pytorch.kernels.plans import Plan
from fedcaffe.engines.pytorch.kernels.pooled_convolution import PooledConvolution
from fedcaffe.engines.pytorch.kernels.pooling import Pool, Pooling
from fedcaffe.engines.tasks import Inspection
from fedcaffe.nets.resnet import resnet
from fedcaffe.simulation.rounds.network import EngineNetwork
from tests.engines.agreement import cases
from tests.engines.agreement.test_agreement import small_resnet
from tests.engines.agreement.test_kernels import convolution, dense, random_lenet, relu
from tests.engines.pytorch.test_fast_paths import POOLED
from tests.support import ROOT, Case, final_weights, python

CPU = torch.device("cpu")


def convolve(layer, images, weights, bias, shortcut, of_norm=()):
    inputs = [images] if shortcut is None else [images, shortcut]
    return applied(Convolution(layer), inputs, [weights, bias, *of_norm])


def max_pool(pool, images):
    return applied(Pooling(pool), [images])


def with_gradients(function, inputs, dtype):
    leaves = [values.to(dtype).requires_grad_() for values in map(torch.clone, inputs)]
    outputs = function(*leaves)
    seed = torch.from_numpy(np.random.RandomState(0).normal(size=outputs.shape)).to(dtype)
    return [outputs.detach(), *torch.autograd.grad(outputs, leaves, seed)]


class Arithmetic(Case):
    def assert_as_in_double_precision(self, ours, plain, inputs, tolerance=1e-5):
        found = with_gradients(ours, inputs, torch.float32)
        for values, expected in zip(found, with_gradients(plain, inputs, torch.float64)):
            self.assert_close(values, expected, tolerance)

    def assert_normed_convolution(self, images, outputs, stride=1, tolerance=1e-5):
        weights = torch.randn(outputs, images.shape[1], 3, 3)
        plan = Plan.of(images.shape[1], outputs, (3, 3), (stride, stride))
        stored = torch.zeros(2, outputs), torch.zeros(2, outputs, dtype=torch.float64)

        def ours(images, weights, *affine):
            layer = Layer(plan, (1, 1), False, (0.1, 1e-5))
            return convolve(layer, images, weights, None, None, [*stored[0], *affine])

        def plain(images, weights, *affine):
            raw = F.conv2d(images, weights, None, stride, 1)
            return F.batch_norm(raw, *stored[1], *affine, True, 0.1, 1e-5)

        inputs = images, weights, *torch.randn(2, outputs)
        self.assert_as_in_double_precision(ours, plain, inputs, tolerance)
        for found, expected in zip(*stored):
            self.assert_close(found, expected, tolerance)

    @pytest.mark.slow
    def test_the_resnets_layers_on_full_and_short_batches(self):
        torch.manual_seed(0)
        for inputs, outputs, side, stride in [(32, 32, 32, 1), (64, 128, 16, 2), (256, 256, 4, 1)]:
            for count in (65, 64, 1):
                with self.subTest(inputs=inputs, count=count):
                    images = torch.randn(count, inputs, side, side).relu()
                    self.assert_normed_convolution(images, outputs, stride)

    def test_images_smaller_than_a_tile(self):
        torch.manual_seed(0)
        for height, width in [(1, 1), (1, 7), (2, 3)]:
            self.assert_normed_convolution(torch.randn(9, 16, height, width), 16)

    def test_each_of_winograds_forms_on_whole_and_ragged_tiles(self):
        torch.manual_seed(0)
        for taps, stride, pad, side in [
            (5, 1, 0, 11),
            (5, 1, 0, 5),
            (5, 1, 2, 7),
            (3, 2, 1, 8),
            (3, 2, 0, 12),
        ]:
            layer = Layer(Plan.of(20, 50, (taps, taps), (stride, stride)), (pad, pad), False)
            self.assertTrue(layer.plan.is_winograd)
            self.assert_as_in_double_precision(
                lambda x, w, b, layer=layer: convolve(layer, x, w, b, None),
                lambda x, w, b, s=stride, p=pad: F.conv2d(x, w, b, s, p),
                [
                    torch.rand(3, 20, side, side + 1),
                    torch.randn(50, 20, taps, taps),
                    torch.randn(50),
                ],
            )

    def test_inner_products_on_batches_that_fill_no_vector_or_several(self):
        torch.manual_seed(0)
        for shape, outputs in [((91,), 46), ((1,), 1), ((5, 3, 7), 19)]:
            sizes = Sizes(int(np.prod(shape)), outputs)
            for count in (1, 8, 9, 17, 41):
                inputs = torch.randn(count, *shape), torch.randn(outputs, sizes.inputs)
                self.assert_as_in_double_precision(
                    lambda x, w, b, sizes=sizes: applied(Dense(sizes, relu=True), [x], [w, b]),
                    lambda x, w, b: F.linear(x.flatten(1), w, b).relu(),
                    [*inputs, torch.rand(outputs) + 3],
                )

    def test_pooled_convolutions_of_any_channels_window_stride_and_padding(self):
        torch.manual_seed(0)
        for inputs, outputs, window, stride, pad in [
            (1, 20, (5, 5), (1, 1), (0, 0)),
            (3, 6, (3, 7), (2, 1), (1, 3)),
            (15, 53, (4, 5), (1, 3), (2, 0)),
        ]:
            layer = Layer(Plan.of(inputs, outputs, window, stride), pad, relu=True)
            images = torch.randn(11, inputs, 13, 18)
            images[:, :, :7] = 0.5  # Ties, which go to the first.
            self.assert_as_in_double_precision(
                lambda x, w, b, at=layer: applied(PooledConvolution(at, True), [x], [w, b]),
                lambda x, w, b, s=stride, p=pad: F.max_pool2d(F.conv2d(x, w, b, s, p), 2).relu(),
                [images, torch.randn(outputs, inputs, *window), torch.randn(outputs)],
            )

    def test_average_pooling_over_windows_that_overlap_or_leave_gaps(self):
        images = torch.randn(3, 21, 7, 9, generator=torch.manual_seed(0))
        for window, stride in [((7, 3), (7, 3)), ((2, 3), (1, 2)), ((1, 1), (5, 2))]:
            self.assert_as_in_double_precision(
                lambda x, w=window, s=stride: applied(Pooling(Pool(21, w, s, False, True)), [x]),
                lambda x, w=window, s=stride: F.avg_pool2d(x, w, s),
                [images],
            )

    def test_a_mean_far_above_the_deviation(self):
        """Plain sums of squares would lose the variance altogether."""
        torch.manual_seed(0)
        plan, (mean, variance) = Plan.of(16, 16, (3, 3), (1, 1)), torch.zeros(2, 16)
        images, weights = torch.randn(8, 16, 12, 12), torch.randn(16, 16, 3, 3) / 12
        layer = Layer(plan, (1, 1), False, (1.0, 1e-5))
        convolve(
            layer, images, weights, torch.full((16,), 3000.0), None, [mean, variance, None, None]
        )
        self.assert_close(variance, F.conv2d(images, weights, padding=1).var((0, 2, 3)))

    def test_a_first_pixel_far_from_the_rest(self):
        torch.manual_seed(0)
        images = torch.randn(64, 16, 32, 32)
        images[0, :, 0, 0] = 1000
        for stride in (1, 2):
            self.assert_normed_convolution(images, 16, stride, tolerance=1e-4)

    def test_pooling_gives_a_tie_to_the_first(self):
        images = torch.randint(-1, 3, (3, 21, 6, 9), generator=torch.manual_seed(0))
        for window, stride in [((2, 3), (2, 3)), ((2, 3), (1, 2)), ((1, 1), (5, 2))]:
            self.assert_as_in_double_precision(
                lambda x, w=window, s=stride: max_pool(Pool(21, w, s, relu=True), x),
                lambda x, w=window, s=stride: F.max_pool2d(x, w, s).relu(),
                [images],
            )

    def test_a_diverged_participant_stays_diverged_through_a_relu(self):
        layer = Layer(Plan.of(16, 16, (3, 3), (1, 1)), (1, 1), relu=True)
        images = torch.full((1, 16, 4, 4), float("nan"))
        self.assertTrue(convolve(layer, images, torch.ones(16, 16, 3, 3), None, None).isnan().all())

    def test_a_pool_keeps_a_nan_wherever_it_lies(self):
        images = torch.zeros(4, 16, 4).where(torch.eye(4)[:, None] == 0, float("nan"))
        pooled = max_pool(Pool(16, (2, 2), (2, 2), relu=False), images.view(4, 16, 2, 2))
        self.assertTrue(pooled.isnan().all())

    def test_what_does_not_fit_a_kernel_never_reaches_it(self):
        layer, weights = (
            Layer(Plan.of(16, 16, (3, 3), (1, 1)), (0, 0), False),
            torch.ones(16, 16, 3, 3),
        )
        fitting = torch.ones(2, 16, 4, 4)
        for images in (fitting[:, :8], fitting.double(), fitting[:0], fitting[..., :2]):
            with self.assertRaisesRegex(RuntimeError, "expected float32|leaves nothing"):
                convolve(layer, images, weights, None, None)
        with self.assertRaisesRegex(RuntimeError, "expected float32"):
            convolve(layer, fitting, weights, None, shortcut=fitting)
        with self.assertRaisesRegex(TypeError, "reads float32, not torch.float16"):
            convolve(layer, fitting, weights.half(), None, None)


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


POOL = """
import torch
from fedcaffe.engines.pytorch.kernels import compiler
from fedcaffe.engines.pytorch.kernels.pooling import Pool, Pooling

compile_anew = compiler._compiled
compiler._compiled = lambda module: print("compiled") or compile_anew(module)
pooling = Pooling(Pool(16, (2, 2), (2, 2), False))
print(pooling.forward([torch.arange(64.0).view(1, 16, 2, 2)], ()).sum().item())
"""
POOL_SUM = f"{float(sum(range(3, 64, 4)))}\n"


class Cache(Case):
    def pooled(self, cache):
        result = python("-c", POOL, env={"FEDCAFFE_CACHE": cache})
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    @pytest.mark.slow
    def test_workers_that_start_together_leave_one_whole_file_and_a_damaged_one_is_replaced(self):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "FEDCAFFE_CACHE": "cache"}
        command, options = [sys.executable, "-c", POOL], {"stdout": subprocess.PIPE, "text": True}
        for worker in [subprocess.Popen(command, env=environment, **options) for _ in range(3)]:
            self.assertTrue(worker.communicate()[0].endswith(POOL_SUM))
        (file,) = Path("cache/kernels").iterdir()
        self.assertEqual(self.pooled("cache"), POOL_SUM)
        whole = file.read_bytes()
        file.write_bytes(whole[:-100])
        self.assertEqual(self.pooled("cache"), f"compiled\n{POOL_SUM}")
        self.assertEqual(file.read_bytes(), whole)

    @pytest.mark.slow
    def test_a_cache_that_cannot_be_written_only_costs_time(self):
        self.write("file", "")
        self.assertEqual(self.pooled("file/cache"), f"compiled\n{POOL_SUM}")


class Buffers(Case):
    def test_memory_is_lent_again_only_when_every_view_of_it_is_gone(self):
        buffers.release()
        images = buffers.empty_images(2, 16, 4, 4)
        address, view = images.data_ptr(), images.detach()[1].numpy()[3:]
        del images
        gc.collect()
        other = buffers.empty(512)
        self.assertNotEqual(other.data_ptr(), address)
        del view
        self.assertEqual(buffers.empty(300).data_ptr(), address)
        self.assertEqual(address % 64, 0)
