"""The fixtures were written by the release of format 1, and are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedcaffe import Run
from fedcaffe.config.project import read_project
from fedcaffe.runs.files import read_table
from tests.runs import old_rules
from tests.simulation.test_reference import write_flat
from tests.support import ROOT, Case, final_weights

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

    def assert_as_the_release_went_on(self, folder):
        released = FIXTURES / "format1_rules/continued"
        self.assert_close(final_weights(folder), np.load(released / "weights.npy"))
        for name in ("metrics", "participants"):
            expected = read_table(released / f"{name}.csv")
            for row, wanted in zip(Run(folder).table(name), expected):
                columns = [c for c in wanted if c != "seconds" and wanted[c] is not None]
                np.testing.assert_allclose(*([r[c] for c in columns] for r in (row, wanted)), 1e-4)
            self.assertEqual(len(Run(folder).table(name)), len(expected))

    def test_it_goes_on_under_its_own_rules(self):
        old_rules.write()
        commands = {
            "by its folder": ["--data", "images"],
            "by its first command": ["--solver", "solver.prototxt"],
        }
        for folder, flags in commands.items():
            shutil.copytree(FIXTURES / "format1_rules/run", folder)
            for rounds in (3, 5):
                resume = ["--resume", "--out", folder, "--rounds", rounds, "--workers", 1]
                self.succeed("train", *flags, *resume, "--trust-code")
            self.assert_as_the_release_went_on(folder)
            self.assertIs(Run(folder).settings["attack.momentum_drops"], False)
        again = self.train(solver="by its folder/solver.prototxt", data="images")
        self.assertEqual(again.info["format"], 2)
        self.assert_as_the_release_went_on(again.path)

    def test_a_new_rule_is_a_changed_setting(self):
        shutil.copytree(FIXTURES / "format1", "run")
        resume = "train --resume --out run --workers 1 --set attack.momentum_drops=true".split()
        self.assert_refused(resume, "attack.momentum_drops was False and is now True")

    @pytest.mark.slow
    def test_a_sweep_goes_on_with_its_old_runs(self):
        old_rules.write()
        self.write("s.yaml", "solver: .\nset: {rounds: 5}")
        shutil.copytree(FIXTURES / "format1_rules/run", "out/runs/seed-1")
        self.write("out/sweep.json", "{}")
        self.succeed(
            *"sweep s.yaml --out out --resume --seeds 1 2 --workers 1 --trust-code".split()
        )
        self.assert_as_the_release_went_on("out/runs/seed-1")
        self.assertEqual(
            {**Run("out/runs/seed-2").settings, "seed": 1}, Run("out/runs/seed-1").settings
        )

    def test_a_dba_file_keeps_the_partition_that_it_began_with(self):
        project = read_project(None, write_flat(), train_warmup=True, format1=True)
        self.assertNotIn("dba", project.net.message.layer[0].python_param.param_str)

    def test_a_later_format_is_refused(self):
        self.write("run/run.json", json.dumps({"format": 3}))
        self.assert_refused(["report", "run"], "needs a newer FedCaffe")
