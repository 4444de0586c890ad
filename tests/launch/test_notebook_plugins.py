"""Plug-ins that are handed over as classes or instances, from a notebook's cells."""

import linecache
import sys
import textwrap
import types
from unittest import mock

import pytest

import fedcaffe
from fedcaffe import InputError
from fedcaffe.config.from_python import plain
from tests.support import Case

IMPORTS = """
import numpy as np
import fedcaffe
from fedcaffe.defences import Median

SCALES = np.ones(3)
def lengths(rows):
    return np.linalg.norm(rows, axis=1) * SCALES[0]
"""
MINE = """
class Mine(fedcaffe.Defence):
    k: int = 1

    def aggregate(self, updates, context, state):
        kept = np.argsort(lengths(updates))[: -self.k]
        step, shares, _ = Median().aggregate(updates[kept], context.only(kept), {})
        weights = np.zeros(len(updates))
        weights[kept] = shares
        return step, weights, state
"""
TABLE = """
solver: .
grid:
  defence: {mean: {}}
  attack: {none: {attack.attackers: 0}, plain: {}}
"""


class Notebook(Case):
    def setUp(self):
        super().setUp()
        self.project()
        self.main = types.ModuleType("__main__")
        self.enter(mock.patch.dict(linecache.cache))
        self.addCleanup(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = self.main
        self.cell(IMPORTS)
        self.cell(MINE)

    def cell(self, text):
        """Run it as IPython does, which keeps its text in linecache."""
        text, name = textwrap.dedent(text), f"<cell-{len(linecache.cache)}>"
        linecache.cache[name] = len(text), None, text.splitlines(True), name
        exec(compile(text, name, "exec"), vars(self.main))

    def test_an_instance_runs_as_its_file_would_and_resumes_from_its_stored_source(self):
        self.write("mine.py", IMPORTS + MINE)
        expected = self.train({"defence": {"name": "mine:Mine", "k": 2}})
        run = self.train(defence=self.main.Mine(k=2), rounds=2)
        (stored,) = run.path.glob("notebook_*.py")
        self.assertIn(MINE.strip(), stored.read_text())
        self.cell(MINE.replace("-self.k", "1"))
        with self.assertRaisesRegex(InputError, "other settings"):
            self.train(defence=self.main.Mine(k=2), out=run.path, resume=True)
        self.assert_same_run(self.train(solver=None, out=run.path, resume=True, rounds=4), expected)

    @pytest.mark.slow
    def test_every_kind_of_plug_in_runs_on_workers(self):
        self.cell("""
            class Halved(fedcaffe.Training):
                def adjust(self, gradient, update, arrays):
                    gradient /= 2

            class Slow(fedcaffe.Client):
                def plan(self, context, state):
                    return [fedcaffe.Phase([(Halved(), {})])]

            class Unbiased(fedcaffe.Repair):
                def repair(self, context):
                    context.layout.named(context.weights)["fc.bias"][...] = 0
                    return context.weights
        """)
        main = self.main
        methods = {"defence": [main.Mine, "mean"], "client": main.Slow(), "repair": main.Unbiased}
        one, two = (
            self.train({"attack.training": [main.Halved()]}, workers=count, **methods)
            for count in (1, 2)
        )
        self.assert_same_run(one, two)
        self.assertEqual(one.table("repair"), two.table("repair"))

    @pytest.mark.slow
    def test_sweep_and_rank_take_it(self):
        mine = self.main.Mine
        expected = self.train(defence=mine(k=2))
        fedcaffe.sweep(solver=".", grid={"defence": [mine, mine(k=2)]}, out="out", workers=1)
        runs = [fedcaffe.Run(path.parent) for path in self.folder.glob("out/**/run.json")]
        self.assert_same_run(next(r for r in runs if r.settings["defence.k"] == 2), expected)
        self.write("table.yaml", TABLE)
        fedcaffe.rank("table.yaml", workers=1)
        ranking = fedcaffe.rank("table.yaml", defence=[mine(k=2), "median"], workers=1)
        names = {row["Defence"] for row in ranking.rows}
        self.assertEqual(names, {"mean", "Mine(k=2) then median"})
        self.assertTrue((ranking.path / "report.html").is_file())

    @pytest.mark.once
    def test_a_changed_helper_or_constant_is_other_code(self):
        names = [plain({"d": self.main.Mine})["d"] for _ in range(2)]
        for change in ("SCALES[0] = -1", "def lengths(rows): return rows[:, 0]"):
            self.cell(change)
            names.append(plain({"d": self.main.Mine})["d"])
        self.assertEqual((names[0] == names[1], len(set(names))), (True, 3))

    @pytest.mark.once
    def test_a_built_in_instance_is_its_name_and_options(self):
        given = plain({"defence": fedcaffe.defences.MultiKrum(keep=3)})
        self.assertEqual(given, {"defence": {"name": "multi_krum", "keep": 3}})

    @pytest.mark.once
    def test_what_its_source_would_not_give_again_is_refused(self):
        self.cell("K = 1\nclass Late(Mine):\n    k: int = K\nK = 2")
        exec("class Typed(Mine):\n  def check(self, cohort): pass", vars(self.main))
        self.cell("Mine.low_is_suspect = True")
        for name, message in {"Typed": "cannot be found", "Mine": "has changed"}.items():
            with self.assertRaisesRegex(InputError, message):
                plain({"defence": getattr(self.main, name)})
        self.cell("del Mine.low_is_suspect")
        with self.assertRaisesRegex(InputError, "Late has changed"):
            plain({"defence": self.main.Late})
