import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcaffe import InputError
from fedcaffe.config import presets
from fedcaffe.nets.caffemodel import read_blobs
from fedcaffe.nets.fillers import Filler
from fedcaffe.nets.graph import build_graph
from fedcaffe.nets.prototxt import read_net
from fedcaffe.nets.resnet import STAGES, STYLES, resnet
from fedcaffe.nets.schema import TEST, pb
from fedcaffe.nets.weights import Layout
from tests.support import BODY, NORMED_BODY, Case, inputs


class NetCase(Case):
    def graph(self, text):
        return build_graph(read_net(self.write("net.prototxt", text)).in_state(TEST), probe=None)


class ResNets(NetCase):
    def test_the_committed_nets_are_the_tools_output(self):
        for style in STYLES:
            for name, flags in (("train_val", []), ("deploy", ["--deploy"])):
                committed = (presets.FOLDER / style / f"{name}.prototxt").read_text()
                self.assertEqual(committed, self.succeed("resnet", "--style", style, *flags))

    @pytest.mark.slow
    def test_each_depth_has_the_published_number_of_parameters(self):
        with_1000_classes = [11_689_512, 21_797_672, 25_557_032, 44_549_160, 60_192_808]
        for depth, published in zip(STAGES, with_1000_classes):
            graph = self.graph(resnet(depth, "tiny_imagenet", deploy=True))
            features = 512 if depth < 50 else 2048
            self.assertEqual(Layout.of(graph).parameters, published - 800 * (features + 1))
            self.assertEqual(graph.shapes["pool1_crop@0"], (1, 64, 16, 16))


class Syntax(NetCase):
    OLD = """input: "x" input_dim: 1 input_dim: 2 input_dim: 3 input_dim: 3
        layers { name: "fc" type: INNER_PRODUCT bottom: "x" top: "fc" blobs_lr: 1 blobs_lr: 2
                 weight_decay: 1 weight_decay: 0 inner_product_param { num_output: 2 } }"""
    NEW = """layer { name: "input" type: "Input" top: "x" input_param { shape { dim: [1, 2, 3, 3] } } }
        layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" inner_product_param { num_output: 2 }
                param { lr_mult: 1 decay_mult: 1 } param { lr_mult: 2 decay_mult: 0 } }"""

    def test_old_and_new_agree_and_a_mix_is_refused(self):
        old, new = (
            read_net(self.write("net.prototxt", text)).message for text in (self.OLD, self.NEW)
        )
        self.assertEqual(old, new)
        with self.assertRaisesRegex(InputError, "mixes 'layer' with the old 'layers'"):
            self.graph(self.OLD + self.NEW)


class Fillers(Case):
    def test_their_spreads(self):
        shape = (60, 20, 5, 5)
        expected = [
            (Filler("xavier"), 0, math.sqrt(1 / 500)),
            (Filler("msra", variance_norm="FAN_OUT"), 0, math.sqrt(2 / 1500)),
            (Filler("msra", variance_norm="AVERAGE"), 0, math.sqrt(2 / 1000)),
            (Filler("uniform", min=1, max=4), 2.5, math.sqrt(9 / 12)),
            (Filler("gaussian", mean=3, std=2), 3, 2),
            (Filler("gaussian", sparse=15), 0, 0.5),
            (Filler("positive_unitball"), 1 / 500, math.sqrt(1 / 3) / 500),
        ]
        for filler, mean, deviation in expected:
            values = filler.draw(shape, np.random.RandomState(0))
            np.testing.assert_allclose(
                [values.mean(), values.std()], [mean, deviation], atol=0.03 * deviation
            )


class Weights(NetCase):
    def layout(self, body=NORMED_BODY):
        return Layout.of(self.graph(inputs(data=(1, 1, 8, 8)) + body))

    @given(st.integers(0, 2**32 - 1), st.floats(1e-20, 1e20))
    def test_round_trip(self, seed, scale):
        layout, path = self.layout(), Path("model")
        vector = (np.random.RandomState(seed).normal(size=layout.size) * scale).astype(np.float32)
        path.write_bytes(layout.to_caffemodel(layout.tensors(vector)))
        back = layout.from_blobs(read_blobs(path), path)
        np.testing.assert_array_equal(back[: layout.parameters], vector[: layout.parameters])
        np.testing.assert_allclose(back, vector, rtol=2e-7)

    def test_batch_norm_sums_are_averaged_as_means(self):
        layout = self.layout()
        blobs, means = layout.to_blobs(layout.tensors(np.zeros(layout.size, np.float32))), []
        np.testing.assert_allclose(blobs["bn"][2], 10, rtol=1e-6)
        for total, count in ((20, 10), (400, 100)):
            blobs["bn"] = [np.full(4, total), np.ones(4), np.full(1, count)]
            means.append(layout.entries["bn/0"].of(layout.from_blobs(blobs, "")))
        np.testing.assert_array_equal(np.mean(means, axis=0), [3] * 4)

    def test_old_files_with_four_axes_and_doubles_load(self):
        layout, net = self.layout(BODY), pb.NetParameter()
        vector = np.arange(layout.size, dtype=np.float32)
        for name, arrays in layout.to_blobs(layout.tensors(vector)).items():
            layer = net.layers.add(name=name)
            for values in arrays:
                axes = dict(
                    zip(["num", "channels", "height", "width"], (1, 1, 1, *values.shape)[-4:])
                )
                layer.blobs.add(double_data=values.ravel().tolist(), **axes)
        Path("old").write_bytes(net.SerializeToString())
        np.testing.assert_array_equal(layout.from_blobs(read_blobs(Path("old")), ""), vector)
