"""Sweeps and single runs on a real Ray cluster, whose hosts share no folder."""

import json
import shutil
import unittest
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.hosts import can_isolate, isolated
from tests.simulation import seam_plugins
from tests.simulation.test_plugins import SETTINGS, write_plugins
from tests.support import ENGINE, ROOT, Case, write_project
from tests.texts import write_text_project

SLOW = """
class Slow(Damped):
    def aggregate(self, *given):
        __import__("time").sleep(0.1)
        return super().aggregate(*given)
"""
FAULTY = """
import fedcaffe

class Faulty(fedcaffe.Training):
    def adjust(self, gradient, update, arrays):
        raise KeyError("a slip on a node")
"""


@unittest.skipUnless(find_spec("ray") and can_isolate(), "needs Ray, and namespaces to keep it in")
class OnHosts(Case):
    def setUp(self):
        super().setUp()
        write_project(Path("work"))
        write_plugins("work")
        self.write("work/mine.py", Path("work/mine.py").read_text() + SLOW)
        self.settings = {**SETTINGS, "attack": {}, "defence.name": "mine:Slow", "rounds": 14}
        shutil.copy(seam_plugins.__file__, "work/seams.py")
        seams = json.dumps(seam_plugins.SETTINGS).replace(seam_plugins.__name__, "seams")
        self.cases = {"1": {"server_rate": 1}, "2": {"server_rate": 2}, "seams": json.loads(seams)}
        self.cases["own"] = {"client": {"name": "fedrep", "head_epochs": 1}}
        self.cases["stages"] = {
            "client": "scaffold",
            "defence": ["foolsgold", "bucketing", "mine:Slow"],
            "repair": {"name": "fine_tune", "steps": 4},
            "layers.conv.param": [{"lr_mult": 0}, {"lr_mult": 1}],
        }
        if ENGINE == "torch":
            shutil.copy(ROOT / "tests/engines/pytorch/user_models.py", "work")
            self.cases["2"].update(
                model="user_models:group_norm", normalize="auto", tensorboard=True
            )

    def run_on_hosts(self, what):
        result = isolated("tests.launch.on_hosts", what, timeout=400)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def assert_as_a_local_run(self, folder, settings):
        with mock.patch("time.sleep"):
            local = self.train(settings, "work")
        self.assert_same_run(folder, local)
        for pattern in ("state/*", "repair.csv"):
            folders = Path(folder), local.path
            self.assertEqual(*({p.name: p.read_bytes() for p in f.glob(pattern)} for f in folders))
        return local

    @pytest.mark.slow
    def test_a_sweep_loses_a_host_and_matches_local_runs(self):
        sweep = {"solver": ".", "set": self.settings, "grid": {"case": self.cases}}
        self.write("work/s.yaml", json.dumps(sweep))
        self.assertIn("lost a host in the middle of a run", self.run_on_hosts("sweep"))
        for name, own in self.cases.items():
            self.assert_as_a_local_run(f"work/out/runs/{name}/seed-1", {**self.settings, **own})
        if ENGINE == "torch":
            self.assertTrue(Path("work/out/runs/2/seed-1/final.pt").is_file())
            self.assertEqual(len(list(Path("work/out/runs/2/seed-1/tensorboard").iterdir())), 1)

    @pytest.mark.slow
    @unittest.skipUnless(ENGINE == "torch", "text needs the torch engine")
    def test_runs_on_text_are_spread_and_match_local_runs(self):
        from tests.engines.pytorch.text.tiny import tiny_model

        write_text_project("work", next_words=True)
        self.write("work/faulty.py", FAULTY)
        topics = {"model": tiny_model("bert"), "layers.poison.target": "travel"}
        topics.update({"layers.data.table.label": "topic", "attack.sending": "adaptive"})
        cases = {"words": {"rounds": 4}, "topics": {**topics, "rounds": 5}}
        self.write("work/cases.json", json.dumps(cases))
        self.run_on_hosts("train")
        for name, settings in cases.items():
            self.assert_as_a_local_run(f"work/{name}", settings)
        self.assertTrue(Path("work/topics/adapter/adapter_model.safetensors").is_file())

    @pytest.mark.slow
    @unittest.skipUnless(ENGINE == "torch", "text needs the torch engine")
    def test_a_sweep_on_text_brings_its_adapters_back(self):
        from tests.engines.pytorch.text.tiny import tiny_model

        write_text_project("work", tiny_model("bert"))
        sweep = {"solver": ".", "set": {"rounds": 14}, "grid": {"server_rate": [1, 2]}}
        self.write("work/s.yaml", json.dumps(sweep))
        self.run_on_hosts("sweep")
        (adapters, _) = sorted(Path("work/out").rglob("adapter_model.safetensors"))
        local = self.assert_as_a_local_run(adapters.parent.parent, {"rounds": 14, "server_rate": 1})
        self.assertEqual(
            adapters.read_bytes(), (local.path / "adapter" / adapters.name).read_bytes()
        )

    @pytest.mark.slow
    def test_one_run_is_spread_loses_a_host_and_matches_a_local_run(self):
        names = "2", "seams", "stages"
        cases = {name: {**self.settings, **self.cases[name], "rounds": 6} for name in names}
        self.write("work/cases.json", json.dumps(cases))
        self.write("work/faulty.py", FAULTY)
        said = self.run_on_hosts("train")
        self.assertEqual(said.count("A worker was lost"), 1)
        self.assertIn("a slip on a node", said)
        for name, settings in cases.items():
            local = self.assert_as_a_local_run(f"work/{name}", settings)
            spread = json.loads(Path(f"work/{name}/run.json").read_text())
            self.assertEqual(spread["reads"], local.info["reads"])
