"""Our CPU kernels give what PyTorch gives in double precision."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fedcaffe.engines.pytorch.kernels.convolution import Convolution, Layer
from fedcaffe.engines.pytorch.kernels.dense import Dense, Sizes
from fedcaffe.engines.pytorch.kernels.operation import applied
from fedcaffe.engines.pytorch.kernels.plans import Plan
from fedcaffe.engines.pytorch.kernels.pooled_convolution import PooledConvolution
from fedcaffe.engines.pytorch.kernels.pooling import Pool, Pooling
from tests.support import Case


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
