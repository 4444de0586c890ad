"""`fixtures/format2` was written by the release of format 2, and is never regenerated.

Its runs are of the tiny project, on the defaults of that release. `continued` holds the weights
that the release reached when it resumed them, as do the `.caffemodel` files beside it.
"""

import re
import shlex
import shutil
import unittest
from pathlib import Path

import numpy as np

from fedcaffe import Run
from fedcaffe.config.project import read_project
from fedcaffe.engines.torch_files import load_arrays
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.nets.caffemodel import read_blobs
from fedcaffe.ranking.results import Result, add_result, read_results
from fedcaffe.ranking.table import RankingTable
from tests.support import BODY, ENGINE, ROOT, Case, each, files_in, final_weights

FIXTURES = ROOT / "tests/fixtures/format2"
RESUME = ["train", "--resume", "--out", "run", "--rounds", 4, "--workers", 1, "--data", "data.npz"]


class Format2(Case):
    def setUp(self):
        super().setUp()
        self.project(body=BODY.replace("ReLU", "TanH").replace("MAX", "AVE"))

    def assert_as_the_release_went_on(self, name):
        self.assert_close(final_weights("run"), np.load(FIXTURES / "continued.npz")[name])

    @each(["multi_krum", "flare"])
    def test_a_run_keeps_the_defaults_that_it_recorded(self, name):
        shutil.copytree(FIXTURES / name, "run")
        self.succeed(*RESUME)
        self.assert_as_the_release_went_on(name)

    def test_so_it_does_under_its_first_command(self):
        shutil.copytree(FIXTURES / "multi_krum", "run")
        chosen = "defence=multi_krum", "cohort=7", "attack.training=[neurotoxin, projection]"
        self.succeed(*RESUME, "--solver", ".", *(f"--set={each}" for each in chosen))
        self.assert_as_the_release_went_on("multi_krum")
        self.assertEqual(Run("run").settings["defence.assumed_attackers"], 1)

    @unittest.skipUnless(ENGINE == "torch", "a module needs the torch engine")
    def test_a_module_goes_on_once_its_code_is_trusted(self):
        shutil.copytree(FIXTURES / "module", "run")
        self.succeed("export", "run", "model.pt")
        self.assert_refused(RESUME, "--trust-code")
        self.succeed(*RESUME, "--trust-code")
        self.assert_as_the_release_went_on("module")

    @each({"alignins": "has been corrected", "fldetector": "needs a fixed cohort"}.items())
    def test_a_run_whose_rule_is_gone_opens_and_has_a_way_on(self, name, cause):
        shutil.copytree(FIXTURES / name, "run")
        self.assertEqual(len(Run("run").metrics), 2)
        self.assertTrue(Path(self.succeed("report", "run").strip()).is_file())
        self.succeed("export", "run", "model.safetensors")
        exported = sum(values.size for values in load_arrays(Path("model.safetensors")).values())
        self.assertEqual(exported, len(final_weights("run")))

        self.assert_refused(RESUME, "cannot resume", cause)
        self.assertEqual(len(Run("run").metrics), 2)
        words = shlex.split(re.search("rule: fedcaffe (.*)", self.command(*RESUME)[2])[1])
        still = "--set=server_rate=1e-9"
        self.succeed(*words, "--out", "next", "--data", "data.npz", "--workers", 1, still)
        self.assertEqual([row["round"] for row in Run("next").metrics], [3, 4])
        self.assert_close(final_weights("next"), final_weights("run"))

    @each(["fedprox", "foolsgold", "frozen"])
    def test_what_format_3_stores_otherwise_goes_on_as_it_did(self, name):
        shutil.copytree(FIXTURES / name, "run")
        self.succeed(*RESUME[:5], 3, *RESUME[6:])
        self.succeed(*RESUME)
        self.assertEqual(Run("run").info["format"], 3)
        found, released = (
            read_blobs(path)
            for path in (Path("run/final.caffemodel"), FIXTURES / f"{name}.caffemodel")
        )
        for layer, blobs in released.items():
            self.assert_close(found[layer][0], blobs[0])
        if name == "fedprox":
            self.assertEqual(Run("run").settings["client.mu"], 2)

    def test_a_run_whose_defence_saw_frozen_weights_is_refused_and_left(self):
        shutil.copytree(FIXTURES / "frozen_flame", "run")
        before = files_in("run")
        self.assert_refused(RESUME, "frozen tensors have left the updates")
        self.assertEqual(files_in("run"), before)
        words = shlex.split(re.search("rule: fedcaffe (.*)", self.command(*RESUME)[2])[1])
        self.succeed(*words, "--out", "next", "--data", "data.npz", "--workers", 1)
        self.assertEqual([row["round"] for row in Run("next").metrics], [3, 4])

    def test_experiment_and_sweep_files_open_and_commands_are_told_the_new_name(self):
        self.write("old.yaml", "{stack: true, format1: false, defence: {name: fedprox, mu: 3}}")
        self.write("s.yaml", "{solver: ., grid: {defence: [median, fedprox]}}")
        experiment = read_project(".", "old.yaml").experiment
        self.assertEqual((experiment.client.mu, experiment.defence.name), (3, "mean"))
        other = read_project(".", "old.yaml", {"defence.name": "median"}).experiment
        self.assertEqual(other.client.name, "sgd")
        self.assertEqual(read_project(".", "old.yaml", {"client.mu": 9}).experiment.client.mu, 9)
        other = read_project(".", "old.yaml", {"client": "scaffold"}).experiment
        self.assertEqual(other.client.name, "scaffold")
        grid = read_sweep("s.yaml")
        clients = [grid.project(cell, None).experiment.client.name for cell in grid.cells()]
        self.assertEqual(clients, ["sgd", "fedprox"])
        self.assert_refused(["check", "--solver", ".", "--set=defence=fedprox"], "client: fedprox")
        self.assert_refused(["check", "--solver", ".", "--set=stack=true"], "stack")

    def test_a_table_opens_whole_and_only_rows_of_unchanged_rules_count(self):
        for name in ("table.yaml", "table.csv"):
            shutil.copy(FIXTURES / name, name)
        table = RankingTable(read_sweep("table.yaml"), None, "auto")
        rows = table.stored()
        self.assertEqual(len(rows), 6)
        # Krum's default was one assumed attacker, and now follows the run.
        self.assertEqual({labels[0] for labels, _ in table.matched(rows)}, {"mean"})
        add_result(table.results_path, rows[0].model_copy(update={"seed": 2}))
        self.assertEqual(
            [row for row in read_results(Path("table.csv"), Result) if row.seed == 1], rows
        )
