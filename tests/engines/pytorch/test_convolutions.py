"""Narrow, strided 1x1 convolutions, on which oneDNN's AVX2 weight gradient corrupts the heap.

`.ci/run` also runs this with ONEDNN_MAX_CPU_ISA=AVX2, which shows the fault on newer processors.
"""

import itertools

import pytest
import torch

from fedcaffe.engines.pytorch.graph import ops
from tests.support import Case


def gradients(kind, attrs, image, kernels):
    leaves = [image.clone().requires_grad_(), kernels.clone().requires_grad_()]
    (output,) = ops.apply(kind, attrs, leaves[:1], leaves[1:])
    return output, torch.autograd.grad(output.square().sum(), leaves)


class Strided1x1(Case):
    @pytest.mark.slow
    def test_they_give_what_double_precision_gives(self):
        torch.manual_seed(0)
        plain = {
            "Convolution": lambda x, w, a: torch.conv2d(
                x, w, None, a["stride"], a["pad"], 1, a["group"]
            ),
            "Deconvolution": lambda x, w, a: torch.conv_transpose2d(
                x, w, None, a["stride"], a["pad"], 0, a["group"]
            ),
        }
        shapes = itertools.product(
            plain, (1, 3, 4, 8, 15, 16, 20), (4, 24), (1, 2), ((2, 2), (1, 3)), (0, 1)
        )
        for kind, inputs, outputs, group, stride, pad in shapes:
            attrs = {"stride": stride, "pad": (pad, pad), "dilation": (1, 1), "group": group}
            image = ops.channels_last(torch.randn(8, inputs * group, 12, 12))
            sides = (
                (outputs * group, inputs) if kind == "Convolution" else (inputs * group, outputs)
            )
            kernels = torch.randn(*sides, 1, 1)
            output, found = gradients(kind, attrs, image, kernels)
            exact = [values.double().requires_grad_() for values in (image, kernels)]
            expected = plain[kind](*exact, attrs)
            self.assert_close(output.detach(), expected.detach())
            for ours, wanted in zip(found, torch.autograd.grad(expected.square().sum(), exact)):
                self.assert_close(ours, wanted)
