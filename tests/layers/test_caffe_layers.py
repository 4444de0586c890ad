import os

import numpy as np
import pytest

import layers
from layers import InputError
from tests.support import ROOT, NetCase, caffe, inputs, python


def ours(kind, wiring, param_str):
    param = f'module: "layers" layer: "{kind}" param_str: "{param_str}"'
    return f'layer {{ name: "it" type: "Python" {wiring} python_param {{ {param} }} }}'


class PartitionData(NetCase):
    def data_net(self, options, phase=caffe.TRAIN):
        images = np.zeros((50, 1, 2, 2), np.uint8)
        images[:, 0, 0, 0] = np.arange(50) + 1
        labels = np.arange(50)
        np.savez("data.npz", x_train=images, y_train=labels, x_test=images[:7], y_test=labels[:7])
        text = ours("PartitionDataLayer", 'top: "x" top: "y"', f"{{root: data.npz, {options}}}")
        return self.net(text, phase)

    def batches(self, net, count):
        return [net.forward()["y"].astype(int).tolist() for _ in range(count)]

    def test_epochs_are_shuffled_passes_with_a_true_short_batch(self):
        net = self.data_net("batch_size: 4, participants: 5, partition: equal, participant: 3")
        batches = self.batches(net, 6)
        self.assertEqual([len(batch) for batch in batches], [4, 4, 2] * 2)
        first, second = sum(batches[:3], []), sum(batches[3:], [])
        self.assertEqual(sorted(first), sorted(layers.equal_partition(50, 5, 0)[3]))
        self.assertEqual(sorted(first), sorted(second))
        self.assertNotEqual(first, second)
        np.testing.assert_allclose(
            net.blobs["x"].data[:, 0, 0, 0] * 255 - 1, batches[-1], atol=1e-4
        )

    def test_switching_the_participant_leaves_nothing_behind(self):
        net = self.data_net("batch_size: 4, participants: 5, partition: equal")
        orders = []
        for round in (7, 8, 7):
            net.forward()
            net.layer_dict["it"].set_participant(2, round)
            orders.append(sum(self.batches(net, 3), []))
        self.assertEqual(sorted(orders[0]), sorted(layers.equal_partition(50, 5, 0)[2]))
        self.assertEqual(orders[0], orders[2])
        self.assertNotEqual(orders[0], orders[1])
        with self.assertRaisesRegex(InputError, "no participant 5"):
            net.layer_dict["it"].set_participant(5)

    def test_flip_mirrors_about_half_in_training_only(self):
        images = self.data_net("batch_size: 50, flip: true").forward()["x"].copy()
        self.assertTrue(10 < (images[:, 0, 0, 1] > 0).sum() < 40)
        self.assertTrue(((images[:, 0, 0] > 0).sum(axis=1) == 1).all())
        net = self.data_net("batch_size: 50, flip: true", caffe.TEST)
        self.assertEqual(self.batches(net, 1), [list(range(7))])
        self.assertFalse(net.blobs["x"].data[:, 0, 0, 1].any())

    def test_the_demo_preset_trains_in_a_plain_solver(self):
        os.chdir(ROOT / "prototxt" / "demo")
        caffe.set_random_seed(0)
        solver = caffe.SGDSolver("solver.prototxt")
        losses = []
        for _ in range(11):
            solver.step(1)
            losses.append(float(solver.net.blobs["loss"].data))
        self.assertAlmostEqual(losses[0], np.log(10), delta=0.05)
        self.assertLess(np.mean(losses[-3:]), 2.1)


class PoisonData(NetCase):
    def poison_net(self, options="", phase=caffe.TRAIN):
        wiring = 'bottom: "x" bottom: "y" top: "px" top: "py"'
        trigger = "" if "trigger" in options else "trigger: {parts: [[[0, 0], [0, 1]], [[2, 2]]]}, "
        text = ours("PoisonDataLayer", wiring, f"{{{trigger}target: 7, per_batch: 2, {options}}}")
        return self.net(inputs(x=(3, 2, 3, 3), y=(3,)) + text, phase)

    def test_the_first_k_are_poisoned_in_training_and_all_in_testing(self):
        for phase, count in ((caffe.TRAIN, 2), (caffe.TEST, 3)):
            net = self.poison_net(phase=phase)
            tops = net.forward(x=np.full((3, 2, 3, 3), 0.5), y=np.arange(3))
            expected = np.full((3, 2, 3, 3), 0.5)
            expected[:count, :, [0, 0, 2], [0, 1, 2]] = 1
            np.testing.assert_array_equal(tops["px"], expected)
            np.testing.assert_array_equal(tops["py"], [7, 7, 7 if count == 3 else 2])
            self.assertTrue((net.blobs["x"].data == 0.5).all())

    def test_parts_can_be_switched(self):
        net = self.poison_net("part: 1")
        self.assertEqual(np.argwhere(net.forward()["px"][0, 0]).tolist(), [[2, 2]])
        net.layer_dict["it"].set_part(None)
        self.assertFalse(any(top.any() for top in net.forward().values()))
        with self.assertRaisesRegex(InputError, "no trigger part 2"):
            net.layer_dict["it"].set_part(2)

    def test_backward(self):
        for options in ("", "trigger: blend"):
            net = self.poison_net(options)
            self.assert_backward_is_the_derivative(net, net.blobs["x"], "px")


class Upsampling(NetCase):
    def upsampler(self, shape, factor):
        layer = ours("BilinearUpsampleLayer", 'bottom: "x" top: "y"', f"factor: {factor}")
        return self.net(inputs(x=shape) + layer)

    def deconvolution(self, shape, options):
        param = f"convolution_param {{ num_output: {shape[1]} {options} }}"
        layer = f'layer {{ name: "up" type: "Deconvolution" bottom: "x" top: "y" {param} }}'
        net = self.net(inputs(x=shape) + layer)
        self.assertEqual(layers.fill_deconvolutions(net), ["up"])
        return net

    def test_constant_channels_stay_apart(self):
        x = np.ones((1, 2, 4, 4)) * [[[1]], [[2]]]
        geometry = "kernel_size: 4 stride: 2 pad: 1"
        nets = [self.deconvolution(x.shape, f"{geometry} group: {group}") for group in (1, 2)]
        for net in [self.upsampler(x.shape, 2), *nets]:
            interior = net.forward(x=x)["y"][0, :, 1:-1, 1:-1]
            np.testing.assert_allclose(interior, np.ones((2, 6, 6)) * [[[1]], [[2]]])

    def test_unequal_factors_equal_a_filled_deconvolution(self):
        x = np.random.RandomState(0).normal(size=(2, 3, 4, 5))
        geometry = "kernel_h: 4 kernel_w: 5 stride_h: 2 stride_w: 3 pad: 1"
        expected = self.deconvolution(x.shape, geometry).forward(x=x)["y"].copy()
        self.assertEqual(expected.shape, (2, 3, 8, 15))
        self.assert_close(self.upsampler(x.shape, [2, 3]).forward(x=x)["y"], expected, 1e-6)

    def test_backward(self):
        net = self.upsampler((1, 2, 3, 4), [3, 2])
        self.assert_backward_is_the_derivative(net, net.blobs["x"], "y")

    def test_filters(self):
        tents = [0.25, 0.75, 0.75, 0.25], [0.5, 1, 0.5]
        np.testing.assert_array_equal(layers.bilinear_filter(), np.outer(tents[0], tents[0]))
        np.testing.assert_array_equal(layers.bilinear_filter((4, 3)), np.outer(*tents))

    def test_kernel_initializer(self):
        kernels = np.arange(24).reshape(2, 3, 4)
        weights = layers.kernel_initializer(kernels)((1, 4, 2, 3))
        self.assertEqual(weights.dtype, np.float32)
        np.testing.assert_array_equal(weights[0, 3], kernels[:, :, 3])
        with self.assertRaisesRegex(InputError, r"not \(2, 4, 2, 3\)"):
            layers.kernel_initializer(kernels)((2, 4, 2, 3))

    @pytest.mark.slow
    def test_the_fcn_example_learns(self):
        result = python("examples/fcn/train.py", cwd=ROOT)
        self.assertGreater(float(result.stdout.split()[-1]), 0.9, result.stderr)


class Importing(NetCase):
    def test_layers_needs_neither_caffe_nor_the_driver(self):
        check = "import sys, layers; assert not {'caffe', 'torch', 'fedcaffe'} & set(sys.modules)"
        self.assertEqual(python("-c", check).stderr, "")

    def test_a_users_own_layers_module_is_named(self):
        self.write("layers.py", "")
        self.assertIn("layers.py hides FedCaffe's", python("-c", "import fedcaffe").stderr)
