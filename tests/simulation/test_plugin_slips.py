"""What goes wrong in a user's plug-in is named, with its class, at the call that made it."""

import textwrap
from pathlib import Path

import numpy as np
import pytest

from fedcaffe import InputError, RunError
from fedcaffe.runs.files import read_table
from tests.engines.agreement.cases import layer
from tests.engines.test_training import before_the_classifier
from tests.support import BODY, Case

KINDS = {
    "aggregate": ("fedcaffe.Defence", "updates, context, state", "defence"),
    "send": ("fedcaffe.Sending", "own, honest, context", "attack.sending"),
    "prepare": ("fedcaffe.Training", "context", "attack.training"),
    "adjust": ("fedcaffe.Training", "gradient, update, arrays", "attack.training"),
    "draw": ("layers.Trigger", "images, part", "layers.poison.trigger"),
    "stamp": ("layers.StampTrigger", "shape, part", "layers.poison.trigger"),
    "split": ("layers.Partition", "labels, count, alpha, seed", "layers.data.partition"),
}
MEAN = "return updates.mean(0), np.full(len(updates), 1 / len(updates)), state"
SLIPS = [
    (
        "aggregate",
        "return updates[0], np.ones(4) > 0, state",
        "weights as numbers, not values of type bool",
    ),
    (
        "aggregate",
        "return updates[0], np.full(4, np.nan), state",
        "NaN or infinity in its participant",
    ),
    ("aggregate", "return updates[0] * np.nan, np.ones(4), state", "NaN or infinity in its step"),
    ("aggregate", "return updates, np.ones(4), state", "a step of shape (300,), not (4, 300)"),
    ("aggregate", "return updates[0]", "must return (step, participant weights, state dict)"),
    ("aggregate", "return updates[0], np.ones(4), {7: 1}", "strings as its state's keys"),
    ("aggregate", "return updates[0], np.ones(4), {'a': {'b': 1}}", "plain arrays in its state"),
    ("send", "return 0.0", "rows of shape (2, 300), not ()"),
    ("send", "own *= 2", "rows as numbers, not None"),
    ("send", "return own[:, :1]", "not (2, 1)"),
    ("prepare", "return [1]", "a dict of arrays"),
    ("adjust", "return gradient * 0", "in place"),
    ("draw", "images[:] = 0", "images as numbers, not None"),
    ("draw", "return images * np.nan", "finite pixels"),
    ("stamp", "return Stamp(np.ones(1), np.random.rand(1))", "the same stamp every time"),
    (
        "stamp",
        "calls.append(1); return Stamp(np.ones(1), np.ones(1) / max(len(calls), 9))",
        "same stamp",
    ),
    ("stamp", "return Stamp(np.ones(5), np.ones(1))", "broadcasts to (1, 8, 8)"),
    ("split", "return [labels == 0] * count", "12 arrays of indices"),
    ("stamp", "return Stamp(np.array(255), np.ones(1))", "an opacity from 0 to 1"),
    ("stamp", "return Stamp(None, np.ones(1))", "its opacity as numbers, not None"),
    ("split", "return np.array_split(np.random.permutation(256), count)", "the same every time"),
    ("split", "pass", "12 arrays of indices"),
    *((method, "sys.exit(0)", "called sys.exit(0)") for method in KINDS),
]


class PluginCase(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def plugin(self, method, body, attributes=""):
        """Writes `mine:Mine`, and gives the settings that choose it."""
        base, arguments, key = KINDS[method]
        self.write(
            "mine.py",
            "import sys, numpy as np, fedcaffe, layers\nfrom layers.poisoning.triggers import Stamp\n"
            f"calls = []\nclass Mine({base}):\n    {attributes}\n"
            f"    def {method}(self, {arguments}):\n{textwrap.indent(body, ' ' * 8)}\n",
        )
        return {key: "mine:Mine"}

    def train_command(self, settings, workers=1):
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        return self.command("train", "--solver", ".", "--workers", workers, *flags)


class Slips(PluginCase):
    @pytest.mark.slow
    def test_each_is_named_with_its_class_and_its_rule(self):
        for method, body, rule in SLIPS:
            with self.subTest(method=method, body=body):
                status, _, errors = self.train_command(self.plugin(method, body))
                self.assertNotEqual(status, 0)
                self.assertIn(f"mine:Mine.{method}", errors)
                self.assertIn(rule, errors)
                self.assertNotIn("Traceback", errors)

    @pytest.mark.slow
    def test_a_slip_on_a_worker_is_named_too(self):
        for body in ("sys.exit(0)", "1 / 0"):
            status, _, errors = self.train_command(self.plugin("adjust", body), workers=2)
            self.assertNotEqual(status, 0)
            self.assertIn("mine:Mine.adjust", errors)

    def test_its_own_exception_keeps_its_type(self):
        settings = self.plugin("aggregate", "raise KeyError('stop')")
        self.assertRaises(KeyError, self.train, settings)
        status, _, errors = self.train_command(settings)
        self.assertEqual(status, 1)
        self.assertRegex(errors, r"error: mine:Mine.aggregate raised KeyError.*mine.py, line 7")

    @pytest.mark.slow
    def test_an_exit_on_import_or_in_a_layer_is_no_success(self):
        self.write("leaving.py", "import sys\nsys.exit(0)")
        self.assertRaisesRegex(InputError, "SystemExit", self.train, {"defence": "leaving:Any"})
        made = self.plugin("aggregate", MEAN, "def model_post_init(self, _): sys.exit(0)")
        self.assertRaisesRegex(InputError, "making mine:Mine raised SystemExit", self.train, made)
        self.write(
            "leaver.py",
            "from tests.layers.user_layers import TimesTen\n"
            "class Leaver(TimesTen):\n    def forward(self, bottom, top): raise SystemExit(0)",
        )
        python = 'python_param { module: "leaver" layer: "Leaver" }'
        self.project(body=before_the_classifier(layer("Python", python, "pool", "mine", "mine")))
        self.assertRaisesRegex(RunError, "layer 'mine' raised SystemExit", self.train)

    def test_deepsight_refuses_a_net_or_a_size_that_it_cannot_work_on(self):
        wide = BODY.replace('top: "fc"', 'top: "wide"').replace("4 weight", "8 weight")
        folded = layer("Reshape", "reshape_param { shape { dim: [0, 4, 2, 1] } }", "wide", "r", "r")
        pool = layer("Pooling", "pooling_param { global_pooling: true }", "r", "fc", "last")
        check = ["check", "--solver", ".", "--set", "defence=deepsight"]
        self.assert_refused([*check, "--set", "defence.images=10000000000"], "defence.images")
        self.project(body=wide + folded + pool)
        self.assert_refused(check, "DeepSight", "'fc' has shape (8, 64)")


class WhatIsAllowed(PluginCase):
    def test_edits_in_place_do_not_reach_the_tables_or_the_model(self):
        expected = self.train(self.plugin("aggregate", MEAN))
        edits = "step = updates.mean(0); updates[:] = 0; context.ids[:] = context.ids[::-1]\n"
        edits += "context.samples[:] = 1; context.weights[:] = 0\n"
        found = self.train(self.plugin("aggregate", edits + "return step, np.full(4, 0.25), state"))
        self.assert_same_run(found, expected)
        sending = self.plugin("send", "context.weights[:] = 0; return own")
        self.assert_same_run(self.train(sending), self.train())

    def test_class_attributes_can_be_set_as_the_docs_say(self):
        body = "assert context.gradients.shape == updates.shape\n" + MEAN
        for attribute in ("needs_gradients = True", "needs_gradients: bool = True"):
            self.assertTrue(self.train(self.plugin("aggregate", body, attribute)).finished)
        parted = self.train(self.plugin("draw", "return images * part", "part_count = 2"))
        self.assertIn("attack_success_1", parted.metrics[0])

    def test_a_stamp_trigger_with_its_own_draw_is_drawn_by_it(self):
        expected = self.train(self.plugin("draw", "return 1 - images"))
        own_draw = "def draw(self, images, part): return 1 - images"
        stamp = self.plugin("stamp", "return Stamp(np.zeros(1), np.zeros(1))", own_draw)
        self.assert_same_run(self.train(stamp), expected)

    def test_saving_updates_calls_send_no_more_often(self):
        counting = "calls.append(1); print(file=open('calls', 'a')); return own * context.round"
        settings = {**self.plugin("send", counting), "save_updates": True}
        run = self.train(settings)
        self.assertEqual(len(Path("calls").read_text()), 3)
        self.succeed("replay", run.path, "--set", "defence=foolsgold", "--out", "replayed")
        trained = self.train({**settings, "defence": "foolsgold"}, rounds=2)
        replayed = read_table(Path("replayed/participants.csv"))[:4]
        for column in ("weight", "distance"):
            found, expected = (
                [row[column] for row in rows] for rows in (replayed, trained.participants[4:])
            )
            self.assertEqual(found, expected)

    def test_a_partition_gets_the_images_that_it_chose_beside_a_holdout(self):
        chosen = self.plugin("split", "return np.arange(16, 256).reshape(count, -1)")
        source = self.simulation(chosen)[0].source
        np.testing.assert_array_equal(source.shares, np.arange(16, 256).reshape(12, -1))
        np.testing.assert_array_equal(source.root_set, np.arange(16))
        everything = self.plugin("split", "return np.array_split(np.arange(len(labels)), count)")
        source = self.simulation(everything)[0].source
        for share, wanted in zip(source.shares, np.array_split(np.arange(256), 12)):
            np.testing.assert_array_equal(share, np.setdiff1d(wanted, source.root_set))
