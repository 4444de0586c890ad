"""A run knows which code and files it used, uses those again, and runs nobody else's unasked."""

import importlib
import json
import os
import shutil
import sys
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fedcaffe
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.ranking.table import RankingTable
from layers.user_code import trust
from tests.support import BODY, ENGINE, Case, each, final_weights, python

on_torch = unittest.skipUnless(ENGINE == "torch", "needs PyTorch")

MODEL = """
from torch import nn
def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 4))
"""
TABLE = """
solver: solver.prototxt
seeds: [1]
set: {attack.epochs: 1, rounds: 2}
grid:
  defence:
    own: {defence: "mine:Mine"}
  attack:
    none: {attack.attackers: 0}
    badnets: {attack.method: badnets}
"""
MINE = {"defence": "mine:Mine"}


def defence(factor, head="", before="pass"):
    """The source of a mean whose step is multiplied by an expression."""
    return f"""
import numpy as np, fedcaffe
{head}
class Mine(fedcaffe.Defence):
    def aggregate(self, updates, context, state):
        {before}
        weights = np.full(len(updates), 1 / len(updates))
        return float({factor}) * weights @ updates, weights, state
"""


class CodeCase(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def on_path(self, folder):
        self.enter(mock.patch("sys.path", [str(self.folder / folder), *sys.path]))


class TheStoredCopy(CodeCase):
    def test_it_runs_in_a_resume_and_a_repeat_and_not_the_edited_file(self):
        self.on_path(".")
        self.write("helper.py", "FACTOR = 0.5")
        self.write("mine.py", defence("helper.FACTOR", "import helper"))
        whole = self.train(MINE)
        self.train(MINE, rounds=2, out="run")
        self.write("helper.py", "FACTOR = 0.25")
        self.addCleanup(sys.modules.pop, "helper")
        self.assertEqual(importlib.import_module("helper").FACTOR, 0.25)
        self.assert_same_run(self.train(solver=None, out="run", resume=True, rounds=4), whole)
        self.assert_same_run(self.train(solver="run/solver.prototxt"), whole)
        self.assertFalse(np.array_equal(final_weights(self.train(MINE)), final_weights(whole)))
        self.assertEqual(sys.modules["helper"].FACTOR, 0.25)

    @on_torch
    def test_it_is_what_a_script_scores(self):
        self.on_path(".")
        self.write("my_models.py", MODEL)
        run = self.train({"model": "my_models:net"})
        self.edit("my_models.py", "ReLU", "Sigmoid")
        self.assert_close(fedcaffe.evaluate(run, workers=1)["loss"], run.metrics[-1]["loss"], 1e-6)

    @pytest.mark.slow
    def test_it_is_what_python_m_and_its_workers_resume(self):
        self.write("mine.py", defence(0.5))
        whole = self.train(MINE)
        self.train(MINE, rounds=2, out="run")
        self.write("mine.py", defence(0.25))
        result = python(*"-m fedcaffe train --resume --out run --rounds 4 --workers 2".split())
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assert_same_run("run", whole)

    def test_two_studies_in_one_process_each_have_their_own_helper(self):
        for name, factor in (("one", 1), ("other", 0)):
            shutil.copytree(".", self.folder / name, ignore=shutil.ignore_patterns("one", "runs"))
            self.write(f"{name}/helper.py", f"FACTOR = {factor}")
            self.write(f"{name}/mine.py", defence("FACTOR", "from helper import FACTOR"))
        one, other = (self.train(MINE, f"{name}/solver.prototxt") for name in ("one", "other"))
        self.assertEqual(len({row["loss"] for row in one.metrics}), 4)
        self.assertEqual(len({row["loss"] for row in other.metrics}), 1)
        self.assertNotIn("helper", sys.modules)

    def test_a_constant_that_the_caller_has_patched_is_refused(self):
        self.on_path(".")
        self.write("mine.py", defence("FACTOR", "FACTOR = 1"))
        self.addCleanup(sys.modules.pop, "mine")
        importlib.import_module("mine").FACTOR = 2
        with self.assertRaisesRegex(fedcaffe.InputError, "mine.FACTOR is 2 in this program"):
            self.train(MINE)

    def test_a_resume_is_refused_when_a_file_that_the_code_read_has_changed(self):
        self.write("factor.txt", "0.5")
        self.write("mine.py", defence("np.loadtxt('factor.txt')"))
        self.train(MINE, rounds=2, out="run")
        self.write("factor.txt", "0.7")
        self.assert_refused("train --resume --out run --workers 1".split(), "factor.txt")


class StoredRows(CodeCase):
    def table(self):
        return RankingTable(read_sweep("table.yaml"), None, "auto")

    def rows_in_use(self):
        return len(self.table().matched(self.table().stored()))

    @pytest.mark.once
    def test_an_edit_of_a_plugin_a_helper_or_a_file_that_it_reads_puts_them_out_of_use(self):
        self.on_path("elsewhere")
        self.write("table.yaml", TABLE)
        self.write("elsewhere/helper.py", "NAME = 'fac' + 'tor.txt'")
        self.write("elsewhere/mine.py", defence("1 * np.loadtxt(helper.NAME)", "import helper"))
        self.write("factor.txt", "0.5")
        self.succeed("rank", "table.yaml", "--workers", 1)
        for file, old, new in (
            ("elsewhere/mine.py", "1 * np", "2 * np"),
            ("elsewhere/helper.py", "'fac' + 'tor", "'factor"),
            ("factor.txt", "0.5", "0.7"),
        ):
            self.assertEqual(self.rows_in_use(), 2)
            self.edit(file, old, new)
            self.assertEqual(self.rows_in_use(), 0, file)
            self.edit(file, new, old)

    @on_torch
    @pytest.mark.slow
    def test_so_does_another_backbone(self):
        import torch

        loading = "net = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))"
        loading += "; net[1].weight.data = torch.load('backbone.pt'); return net"
        self.write(
            "mine.py", defence(1, f"import torch\nfrom torch import nn\ndef net(): {loading}")
        )
        self.write("table.yaml", TABLE.replace("rounds: 2", 'rounds: 2, model: "mine:net"'))
        torch.save(torch.zeros(4, 64), "backbone.pt")
        self.succeed("rank", "table.yaml", "--workers", 1)
        self.assertEqual(self.rows_in_use(), 2)
        torch.save(torch.ones(4, 64), "backbone.pt")
        self.assertEqual(self.rows_in_use(), 0)
        self.succeed("rank", "table.yaml", "--workers", 1)
        self.assertEqual(self.rows_in_use(), 2)

    def test_a_changed_default_or_rule_changes_the_digest(self):
        def digest():
            return self.table().definitions["own", "none"].protocol

        self.write("table.yaml", TABLE.replace("mine:Mine", "rfa"))
        before, kind = digest(), DEFENCES["rfa"]
        with mock.patch.dict("fedcaffe.config.rule_versions._VERSIONS", {kind: 2}):
            self.assertNotEqual(digest(), before)
        self.addCleanup(kind.model_rebuild, force=True)
        with mock.patch.object(kind.model_fields["steps"], "default", 3):
            kind.model_rebuild(force=True)
            self.assertNotEqual(digest(), before)

    def test_a_tables_attackers_are_drawn_and_not_those_of_mean_size(self):
        self.write("table.yaml", TABLE.replace("mine:Mine", "mean"))
        grid, drawn, typical = read_sweep("table.yaml", seeds=[1, 2, 3]), [], []
        for cell in (cell for cell in grid.cells() if cell.labels[1] == "badnets"):
            for found, settings in ((drawn, cell.settings), (typical, {"seed": cell.seed})):
                simulation, _ = self.simulation(settings)
                sizes = [len(simulation.source.shares[a.id]) for a in simulation.roster.attackers]
                found += [abs(size - 20) for size in sizes]
        self.assertGreater(np.mean(drawn), 2 * np.mean(typical))


class DrawsAndState(CodeCase):
    @each(["np.random.rand()", "random.random()"])
    def test_global_draws_follow_the_seed(self, draw):
        self.write("mine.py", defence(draw, "import random"))
        whole = self.train(MINE)
        self.train(MINE, rounds=2, out="run")
        self.assert_same_run(self.train(MINE, out="run", resume=True), whole)

    @each(
        [
            ("in its module", "SEEN", "SEEN = []"),
            ("in its class", "Count.seen", "class Count: seen = []"),
            ("on itself", "vars(self).setdefault('seen', [])", ""),
        ]
    )
    def test_what_a_plugin_keeps_for_itself_neither_leaks_nor_is_lost(self, where, seen, head):
        self.write("mine.py", defence(f"1 / len({seen})", head, f"{seen}.append(1)"))
        whole = self.train(MINE)
        self.train(MINE, rounds=3, out="run")
        self.assert_same_run(self.train(MINE, out="run", resume=True), whole)

    @pytest.mark.once
    @pytest.mark.slow
    def test_nor_does_it_leak_between_cells(self):
        self.write("mine.py", defence("1 / len(SEEN)", "SEEN = []", "SEEN.append(1)"))
        sweep = fedcaffe.sweep(solver=".", seeds=[1, 2], settings=MINE, workers=1, gpu="none")
        self.assert_same_run(sweep.runs[1], self.train(MINE, seed=2))

    @each([("by the driver", "prepare", True), ("as a cache", "adjust", False)])
    @pytest.mark.once
    @pytest.mark.slow
    def test_a_global_that_starts_as_none_and_is_set(self, how, setter, is_refused):
        self.write(
            "mine.py",
            f"""
            import fedcaffe
            FACTOR = None
            class Mine(fedcaffe.Training):
                def {setter}(self, *given):
                    global FACTOR
                    FACTOR = 0.5
                def project(self, update, arrays):
                    update *= FACTOR or 1
            """,
        )
        chosen = {"attack.training": "mine:Mine"}
        if is_refused:
            with self.assertRaisesRegex(fedcaffe.InputError, "changes mine.FACTOR"):
                self.train(chosen, workers=2)
        else:
            self.assert_same_run(self.train(chosen, workers=2), self.train(chosen))

    @on_torch
    def test_tensors_in_a_state_stay_tensors(self):
        counting = "state = {'count': state.get('count', torch.zeros(1)).add(1)}"
        self.write("mine.py", defence("state['count'].reciprocal()", "import torch", counting))
        self.train(MINE, rounds=3, out="run")
        self.assert_same_run(self.train(MINE, out="run", resume=True), self.train(MINE))

    def test_a_python_layer_begins_each_participant_as_it_was_set_up(self):
        self.write(
            "fading.py",
            """
            import caffe
            class Fading(caffe.Layer):
                def setup(self, bottom, top):
                    self.calls = 0
                def reshape(self, bottom, top):
                    top[0].reshape(*bottom[0].data.shape)
                def forward(self, bottom, top):
                    self.calls += 1
                    top[0].data[...] = bottom[0].data / self.calls
                def backward(self, top, propagate_down, bottom):
                    pass
            """,
        )
        layer = 'layer { name: "fade" type: "Python" bottom: "data" top: "faded" python_param { module: "fading" layer: "Fading" } }\n'
        self.project(body=layer + BODY.replace('bottom: "data"', 'bottom: "faded"'))
        simulation, engine = self.simulation()
        task = simulation.roster.honest_task(1, 0)
        first, second = engine.train(simulation.initial_weights(), [task, task]).updates
        np.testing.assert_array_equal(first, second)


class SomebodyElsesFolder(CodeCase):
    def as_another_user(self):
        self.enter(mock.patch.object(trust, "_folder", return_value=self.folder / "trusted"))
        for path in ("mine.py", "ran"):
            Path(path).unlink(missing_ok=True)

    def test_its_code_runs_only_when_asked(self):
        self.write("mine.py", defence(1, "open('ran', 'w').close()"))
        self.train({**MINE, "save_updates": True}, rounds=2, out="run")
        self.as_another_user()
        self.succeed("export", "run", "model.safetensors")
        self.succeed("report", "run")
        for words in (
            "evaluate run",
            "train --resume --out run --workers 1",
            "check --solver run",
            "replay run",
        ):
            self.assert_refused(words.split(), "--trust-code")
        with self.assertRaisesRegex(fedcaffe.InputError, "trust_code=True"):
            fedcaffe.evaluate("run")
        self.assertFalse(Path("ran").exists())
        self.succeed("evaluate", "run", "--workers", 1, "--trust-code")
        self.assertTrue(Path("ran").exists())

    def test_its_files_cannot_name_a_librarys_function_either(self):
        self.train(rounds=1, out="run")
        with open("run/experiment.yaml", "a") as stream:
            stream.write(f"model: {json.dumps({'name': 'os:mkdir', 'path': 'ran'})}\n")
        self.edit("run/experiment.yaml", "model: null\n", "")
        self.as_another_user()
        self.assert_refused(["evaluate", "run"], "--trust-code")
        self.assertFalse(Path("ran").exists())

    def test_nor_does_a_file_in_it_stand_in_for_a_library(self):
        self.train(rounds=1, out="run")
        self.write("run/scipy.py", "open('ran', 'w').close()")
        self.as_another_user()
        self.succeed("evaluate", "run", "--workers", 1)
        self.assertNotIn("ran", os.listdir())


class Flags(CodeCase):
    def test_a_repeated_flag_is_refused(self):
        for words in ("train --rounds 2 --rounds 3", "check --solver . --solver demo"):
            self.assert_refused(words.split(), "is given twice")

    @pytest.mark.once
    @pytest.mark.slow
    def test_two_defences_give_two_rows(self):
        self.write("table.yaml", TABLE.replace("mine:Mine", "mean"))
        self.succeed(
            *"rank table.yaml --defence median --defence rfa --workers 1 --out out".split()
        )
        rows = Path("out/results.csv").read_text().splitlines()[1:]
        self.assertEqual([row.split(",")[0] for row in rows], ["median"] * 2 + ["rfa"] * 2)

    def test_a_share_that_is_set_last_decides_how_many_strike(self):
        self.write(
            "base.yaml",
            "report: false\ncohort: 10\nattack: {share: 0.5, per_round: 4, shots: multi}",
        )
        for share, strikers in ((0.1, 1), (0.3, 3)):
            settings = {"attack.share": share, "layers.data.participants": 20}
            run = self.train(settings, params="base.yaml", rounds=1)
            self.assertEqual(sum(row["attacker"] for row in run.participants), strikers)
