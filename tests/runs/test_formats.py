"""The fixtures were written by the release of format 1, and are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from fedcaffe import Run
from fedcaffe.config import migration
from tests.runs import old_rules
from tests.support import ROOT, Case, each, files_in, final_weights

FIXTURES = ROOT / "tests/fixtures"


class Format1(Case):
    def test_it_opens_resumes_and_reports(self):
        shutil.copytree(FIXTURES / "format1", "run")
        old = Run("run")
        self.assertEqual((old.info["format"], len(old.metrics), len(old.participants)), (1, 3, 12))
        self.succeed("replay", "run")
        self.succeed("train", "--resume", "--out", "run", "--rounds", 5, "--workers", 1)
        self.assertEqual(Run("run").metrics[:3], old.metrics)
        self.assertEqual(len(Run("run").metrics), 5)
        self.assert_close(
            final_weights("run"), final_weights(self.train(solver="run/solver.prototxt"))
        )
        self.assertTrue(Path(self.succeed("report", "run").strip()).is_file())

    def test_it_goes_on_as_format_3_with_the_rules_that_it_had(self):
        shutil.copytree(FIXTURES / "format1", "run")
        before = Run("run").settings
        for rounds in (4, 5):
            self.succeed("train", "--resume", "--out", "run", "--rounds", rounds, "--workers", 1)
        self.assertEqual(Run("run").info["format"], 3)
        self.assertEqual(Run("run").settings, {**before, "rounds": 5})
        self.assertEqual((before["attack.momentum_drops"], before["kernels"]), (False, False))

    def test_a_run_of_rules_that_are_gone_opens_and_is_left_untouched(self):
        old_rules.write()
        shutil.copytree(FIXTURES / "format1_rules/run", "run")
        self.assertEqual(len(Run("run").metrics), 2)
        self.assertTrue(Path(self.succeed("report", "run").strip()).is_file())
        self.succeed("export", "run", "model.safetensors")
        self.edit("run/train_val.prototxt", "transform_param {\n    scale: 2.0\n  }", "")
        before, flags = files_in("run"), ["--data", "images", "--workers", 1, "--trust-code"]
        resume = ["train", "--resume", "--out", "run", "--rounds", 5, *flags]
        self.assert_refused(resume, "cannot resume", "iter_size", "--weights")
        self.assert_refused(["evaluate", "run", *flags], "class folders")
        self.assertEqual(files_in("run"), before)

    @each(
        {
            "noise": {"noise": 0.1},
            "iter_size": {"solver.iter_size": 2},
            "holdout": {"layers.data.partition": "mine:Striped"},
            "transparency": {"layers.poison.trigger": {"name": "patch", "image": "logo.png"}},
        }.items()
    )
    def test_each_rule_that_is_gone_is_named(self, cause, settings):
        old_rules.write()
        self.project()
        info = Run(FIXTURES / "format1").info
        for changed, expected in (({}, False), (settings, True)):
            simulation, _ = self.simulation(changed)
            found = migration.lost_rule(info, simulation.experiment, simulation.workload)
            self.assertEqual(cause in (found or ""), expected)

    def test_a_new_rule_is_a_changed_setting(self):
        shutil.copytree(FIXTURES / "format1", "run")
        resume = "train --resume --out run --workers 1 --set attack.momentum_drops=true".split()
        self.assert_refused(resume, "attack.momentum_drops was False and is now True")

    @pytest.mark.slow
    def test_a_sweeps_new_seeds_keep_the_settings_of_its_old_runs(self):
        shutil.copytree(FIXTURES / "format1", "out/runs/seed-1")
        shutil.copytree(FIXTURES / "format1", "own", ignore=shutil.ignore_patterns("run.json"))
        self.write("s.yaml", "solver: own")
        self.write("out/sweep.json", "{}")
        self.succeed(*"sweep s.yaml --out out --resume --seeds 1 2 --workers 1".split())
        self.assertEqual(
            {**Run("out/runs/seed-2").settings, "seed": 1}, Run("out/runs/seed-1").settings
        )

    def test_a_later_format_is_refused(self):
        self.write("run/run.json", json.dumps({"format": 4}))
        self.assert_refused(["report", "run"], "needs a newer FedCaffe")
