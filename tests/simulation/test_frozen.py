"""Only what moves is in the weight vector, and its tensors have the user's names."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedcaffe import InputError
from fedcaffe.nets.caffemodel import read_blobs
from tests.methods.quick import DEFENDING
from tests.support import BODY, NORMED_BODY, Case, each, final_weights

FROZEN = {"layers.conv.param": [{"lr_mult": 0}, {"lr_mult": 0}]}
UNUSED = """\
layer { name: "idle" type: "InnerProduct" bottom: "data" top: "idle" param { lr_mult: 0 }
  inner_product_param { num_output: 50 bias_term: false weight_filler { type: "gaussian" } } }
layer { name: "quiet" type: "Silence" bottom: "idle" }
"""


def conv_of(run):
    return read_blobs(Path(getattr(run, "path", run), "final.caffemodel"))["conv"][0]


class FrozenLayers(Case):
    def setUp(self):
        super().setUp()
        self.project()

    @each("flame signguard alignins dnc weak_dp crfl lockdown foolsgold fl_wbc".split())
    @pytest.mark.slow
    def test_an_unused_one_changes_no_result(self, name):
        settings = {**DEFENDING[name], "cohort": 5, "attack.training": "neurotoxin", "noise": 0.001}
        without = self.train(settings)
        self.project(body=BODY + UNUSED)
        self.assert_same_run(self.train(settings), without)

    def test_no_method_moves_one_and_the_checkpoint_leaves_it_out(self):
        simulation, _ = self.simulation(FROZEN)
        settings = {"defence": "crfl", "noise": 0.1, "attack.sending": "gaussian"}
        run = self.train({**FROZEN, **settings})
        assert_array_equal(conv_of(run), simulation.workload.frozen.values["conv/0"])
        self.assertEqual(len(final_weights(run)), 4 * 64 + 4)

    def test_it_keeps_the_values_of_the_weights_file_in_every_way_on(self):
        pretrained = self.train()
        model = pretrained.path / "final.caffemodel"
        self.train(FROZEN, weights=model, rounds=2, out="run")
        checkpoint = {"weights": "run/checkpoint.npz", "rounds": 3}
        thawed = self.train({"solver.base_lr": 0}, **checkpoint)
        later = [self.train(FROZEN, **checkpoint), thawed]
        shutil.copy("run/checkpoint.npz", "alone.npz")
        later.append(self.train(solver=None, out="run", resume=True, rounds=4))
        self.assert_same_run(later[-1], self.train(FROZEN, weights=model))
        later.append(self.train(solver=None, out=thawed.path, resume=True, rounds=4))
        for run in later:
            assert_array_equal(conv_of(run), conv_of(pretrained))
        with self.assertRaisesRegex(InputError, "lacks its frozen tensors"):
            self.train(FROZEN, weights="alone.npz")


@pytest.mark.once
class Names(Case):
    def setUp(self):
        super().setUp()
        self.project(body=NORMED_BODY)
        self.layout = self.simulation(FROZEN)[0].workload.layout
        self.rows = np.random.RandomState(0).normal(size=(3, self.layout.size)).astype("f4")

    def test_rows_go_to_named_tensors_and_back(self):
        shapes = {name: each.shape for name, each in self.layout.named(self.rows[0]).items()}
        vectors = "gain.weight gain.bias fc.bias bn.running_mean bn.running_var".split()
        self.assertEqual(shapes, {"fc.weight": (4, 64), **dict.fromkeys(vectors, (4,))})
        for values in (self.rows, self.rows[0], self.rows[0, : self.layout.parameters]):
            assert_array_equal(self.layout.vector(self.layout.named(values)), values)
        self.layout.named(self.rows)["fc.bias"][...] = 0
        self.assertEqual((self.rows == 0).sum(), 12)

    def test_a_wrong_name_or_shape_is_named(self):
        tensors = self.layout.named(self.rows[0])
        for message, given in {
            "did you mean 'fc.bias'": {**tensors, "fc.bais": 0},
            "needs the tensor 'fc.bias'": {k: v for k, v in tensors.items() if k != "fc.bias"},
            "'fc.weight' has shape": {**tensors, "fc.weight": tensors["fc.weight"].T},
        }.items():
            with self.assertRaisesRegex(InputError, message):
                self.layout.vector(given)
