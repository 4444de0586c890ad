"""Repairs, at a run's end and on a stored run."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fedcaffe
from fedcaffe.engines.torch_files import load_arrays
from fedcaffe.nets.caffemodel import read_blobs
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.rounds.repairing import repaired
from tests.simulation.test_clients import DECAY, TWO_LAYERS, gradient_at
from tests.support import Case, each, files_in, final_weights

QUICK = {"name": "fine_tune", "steps": 20}


class Rules(Case):
    def test_fine_tuning_clips_each_gradient_under_a_rate_that_rises_and_falls(self):
        self.project(body=TWO_LAYERS)
        options = {"name": "fine_tune", "steps": 4, "cycles": 1, "rate": 0.2, "clip": 0.1}
        simulation, engine = self.simulation({"repair": options, "layers.data.holdout": 8})
        first, velocity = simulation.initial_weights(), 0
        weights = first.astype(float)
        for factor in (0.25, 0.75, 0.75, 0.25):
            gradient = gradient_at(weights, *simulation.root_set())
            self.assertGreater(np.linalg.norm(gradient), 0.1)
            velocity = 0.9 * velocity + 0.1 * gradient / np.linalg.norm(gradient) + DECAY * weights
            weights = weights - 0.2 * factor * velocity
        self.assert_close(repaired(simulation, engine, first, 1) - first, weights - first)

    def test_pruning_cuts_the_least_used_features_until_the_root_set_would_lose(self):
        self.project()
        weights = final_weights(self.train({"attack.attackers": 0}, rounds=8))
        simulation, engine = self.simulation({"repair": "prune"})
        network, named = EngineNetwork(simulation, engine, 1), simulation.workload.layout.named
        (images, labels), kept = simulation.root_set(), repaired(simulation, engine, weights, 1)
        uses = network.forward(weights, images)["features"].reshape(16, -1).mean(axis=0)
        is_cut = ~named(kept)["fc.weight"].any(axis=0)
        self.assertLessEqual(uses[is_cut].max(), uses[~is_cut].min())
        assert_array_equal(named(kept)["conv.weight"], named(weights)["conv.weight"])

        def right(model):
            return (network.logits(model, images).argmax(axis=1) == labels).sum()

        self.assertGreaterEqual(right(kept), right(weights))
        named(kept)["fc.weight"][:, np.where(is_cut, np.inf, uses).argmin()] = 0
        self.assertLess(right(kept), right(weights))


class InRuns(Case):
    def setUp(self):
        super().setUp()
        self.project()

    @each([(QUICK, "crfl"), ({"name": "prune"}, ["norm_clip", "median"])])
    def test_a_stored_run_gets_the_repair_that_it_would_have_had(self, repair, defence):
        plain, mended = (self.train({"defence": defence}, repair=each) for each in (None, repair))
        self.assert_same_run(plain, mended)
        before = files_in(plain.path)
        rows = fedcaffe.repair(plain, repair, out="later", workers=1)
        self.assertEqual(files_in(plain.path), before)
        self.assertEqual([row["model"] for row in rows], ["unrepaired", "repaired"])
        for row, expected in zip(rows, mended.table("repair")):
            self.assertAlmostEqual(row["loss"], expected["loss"], 5)
        self.assertAlmostEqual(rows[0]["loss"], plain.metrics[-1]["loss"], 5)
        self.assertAlmostEqual(fedcaffe.evaluate(mended, workers=1)["loss"], rows[1]["loss"], 5)
        kept = read_blobs(mended.path / "final.caffemodel")
        np.testing.assert_equal(read_blobs(self.folder / "later/final.caffemodel"), kept)
        self.assertFalse(
            np.array_equal(read_blobs(plain.path / "final.caffemodel")["fc"][0], kept["fc"][0])
        )

    def test_it_is_also_scored_when_the_attack_ends_and_training_goes_on_without_it(self):
        settings = {"repair": QUICK, "attack.stop": 3}
        self.train(settings, rounds=3, out="run")
        resumed, whole = self.train(settings, out="run", resume=True), self.train(settings)
        self.assert_same_run(resumed, whole)
        self.assertEqual(resumed.table("repair"), whole.table("repair"))
        self.assertEqual([row["round"] for row in whole.table("repair")], [3, 3, 4, 4])

    @pytest.mark.once
    def test_the_command_and_its_refusals(self):
        check = ["check", "--solver", ".", "--set=repair=prune"]
        self.assert_refused([*check, "--set=layers.data.holdout=0"], "needs a root set")
        self.train(out="run")
        self.assert_refused(["repair", "run", "--set=noise=1"], "only the settings of repair")
        self.assert_refused(["repair", "run", "--out", "run"], "is not empty")
        self.assertIn(
            "repaired", self.succeed("repair", "run", "--set=repair.steps=2", "--workers=1")
        )
        (folder,) = Path("runs").glob("*-repaired")
        self.assert_refused(["evaluate", folder], "--weights")
        self.succeed("export", folder, "repaired.safetensors")
        exported = load_arrays(Path("repaired.safetensors"))["fc.weight"]
        assert_array_equal(exported, read_blobs(folder / "final.caffemodel")["fc"][0])
