"""Tables with stored results, and a new method's place in one."""

import unittest
from pathlib import Path

import numpy as np
import pytest

import fedcaffe
from fedcaffe.config.project import read_project
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.ranking.results import Result, read_results, write_results
from fedcaffe.ranking.standings import Standings
from fedcaffe.ranking.table import RankingTable
from fedcaffe.runs.resolved import digest
from tests.support import Case, tiny_arrays

TABLE = """\
solver: solver.prototxt
seeds: [1]
set: {attack: {stop: 2, epochs: 1}, rounds: 3}
grid:
  defence:
    mean: {}
    "=a<b>&|": {defence: median}
  attack:
    none: {attack.attackers: 0}
    badnets: {attack.method: badnets}
"""
MINE = """
import numpy as np
import fedcaffe

class Mine(fedcaffe.Defence):
    share: float = 1

    def aggregate(self, updates, context, state):
        weights = np.full(len(updates), self.share / len(updates))
        return weights @ updates, weights, state
"""
RANK = ["rank", "table.yaml", "--workers", 1]


def result(defence="mean", attack="none", accuracy=0.9, success=None, **others):
    fields = dict.fromkeys(["lifespan", "attackers_stopped", "honest_wronged", "auc"])
    fields.update(seed=1, protocol="sha256:1", data="sha256:2", version="1", engine="torch on cpu")
    fields.update(outlasts_run=False, accuracy_curve={1: 0.5, 2: accuracy}, success_curve={})
    named = {"defence": defence, "attack": attack, "accuracy": accuracy, "attack_success": success}
    return Result(**{**fields, **named, **others})


class Ranks(unittest.TestCase):
    def test_by_the_worst_attack_and_by_cost(self):
        rows = [
            *(result("a", "none", 0.9), result("a", "flip", 0.45), result("a", "mark", 0.9, 0.1)),
            *(result("b", "none", 0.8), result("b", "flip", 0.8), result("c", "none", 1)),
            result("b", "mark", 0.7, 0.2, lifespan=0),
            result("b", "mark", 0.8, 0.6, lifespan=5, outlasts_run=True, seed=2),
        ]
        cells = {}
        for row in rows:
            cells.setdefault((row.defence, row.attack), []).append(row)
        kinds = {"none": "none", "flip": "untargeted", "mark": "backdoor"}
        standings = Standings(["a", "b", "c"], kinds, cells, ())
        expected = ["b mark 40.0 1 80.0 10.0 2", "a flip 50.0 2 90.0 0.0 1"]
        self.assertEqual(standings.ranking()[1:], [row.split() for row in expected])
        self.assertEqual(standings.table()[2], ["b", "(80)", "(80)", "40 ± 28 (75), ≥ 2.5"])
        self.assertEqual(standings.table()[3], ["c", "(100)", "–", "–"])


class StoredResults(Case):
    def test_they_come_back_as_written_also_from_a_spreadsheet(self):
        rows, path = [result("=x", "007x"), result("a;b", "12", lifespan=3)], Path("rows.csv")
        write_results(path, rows)
        self.assertEqual(read_results(path), rows)
        saved = path.read_text().replace("False", "FALSE").replace("\n", "\r\n")
        path.write_bytes(saved.encode("utf-8-sig"))
        self.assertEqual(read_results(path), rows)
        path.write_text(saved.replace("0.9,", "90,", 1))
        with self.assertRaisesRegex(fedcaffe.InputError, "rows.csv: row 2: accuracy"):
            read_results(path)

    def test_the_digest_follows_results_and_not_spelling(self):
        self.project()

        def of(**settings):
            return digest(read_project(".", settings=settings))

        first = of()
        self.assertEqual(
            {of(seed=5), of(report=True), of(defence={"name": "mean", "weighted": False})}, {first}
        )
        changed = [of(noise=0.1), of(solver={"base_lr": 0.06}), of(layers={"data": {"alpha": 3}})]
        self.edit("net.prototxt", "MAX", "AVE")
        self.assertEqual(len({first, of(), *changed}), 5)


class Commands(Case):
    def setUp(self):
        super().setUp()
        self.project()
        self.write("table.yaml", TABLE)

    def ran(self, folder):
        return sorted(
            str(run.parent.relative_to(f"{folder}/sweep/runs"))
            for run in Path(folder).rglob("run.json")
        )

    @pytest.mark.once
    @pytest.mark.slow
    def test_a_table_is_filled_once_and_a_new_method_runs_only_its_own_cells(self):
        self.succeed(*RANK, "--out", "filled")
        stored, content = read_results(Path("table.csv")), Path("table.csv").read_bytes()
        self.assertEqual((len(stored), len(self.ran("filled"))), (4, 4))
        run = fedcaffe.Run("filled/sweep/runs/mean/badnets/seed-1")
        (row,) = (each for each in stored if (each.defence, each.attack) == ("mean", "badnets"))
        self.assertEqual(row.attack_success, run.metrics[1]["attack_success"])
        page = Path("filled/report.html").read_text(encoding="utf-8")
        self.assertIn("=a&lt;b&gt;&amp;|", page)
        self.assertIn(r"=a\<b>&\|", Path("filled/table.md").read_text(encoding="utf-8"))

        self.write("mine.py", MINE)
        self.succeed(*RANK, "--defence", "mine:Mine", "--set", "defence.share=1", "--out", "row")
        self.assertEqual(len(self.ran("row")), 2)
        rows = {(each.defence, each.attack): each for each in read_results(Path("row/results.csv"))}
        self.assertEqual(len(rows), 6)
        self.assertEqual(rows["mine:Mine", "badnets"].success_curve, row.success_curve)
        self.assertIn("mine:Mine & badnets", Path("row/table.tex").read_text(encoding="utf-8"))
        self.assertEqual(Path("table.csv").read_bytes(), content)

        # Other settings for one row leave the others' results in use.
        self.edit("table.yaml", "defence: median", "defence: rfa")
        status, out, errors = self.command(*RANK, "--attack", "ipm", "--out", "column")
        self.assertEqual((status, len(self.ran("column"))), (0, 2), errors)
        self.assertIn("lacks 2 results", errors)
        self.assertEqual(len(read_results(Path("column/results.csv"))), 4)
        ranking, _, gaps = out.partition("Rank by cost")[2].partition("No rank")
        self.assertEqual(("=a<b>" in ranking, "=a<b>" in gaps), (False, True))

    def test_results_on_other_data_or_seeds_are_not_used(self):
        table = RankingTable(read_sweep("table.yaml"), None, "auto")
        known = {"protocol": table.definitions["mean", "none"].protocol, "data": table.checksum}
        self.assertEqual(len(table.matched([result(**known)])), 1)
        self.assertFalse(table.matched([result(**known, seed=2)]))
        np.savez("other.npz", **tiny_arrays(200))
        self.assertFalse(RankingTable(table.grid, "other.npz", "auto").matched([result(**known)]))

    def test_what_would_not_compare_is_refused(self):
        for words, cause in (
            ("--defence krum --set rounds=9", "--set rounds: only the settings"),
            ("--set defence.name=krum", "only the settings"),
            ("--defence krum --set defence.name=median", "only the settings"),
            ("--attack a3fl --set attack.attackers=1", "only the settings"),
            ("--defence flare --set defence.label=9", "images of class 9"),
            ("--defence krum --attack ipm", "either"),
            ("--defence krom", "did you mean 'krum'"),
        ):
            self.assert_refused([*RANK, *words.split(), "--out", "out"], cause)
        for old, new, cause in (
            ("rounds: 3", "rounds: 3, evaluation.every: 3", "must divide"),
            ("{attack.attackers: 0}", "{}", "without attackers"),
            ("  attack:\n", "  threat:\n", "`defence` and then `attack`"),
        ):
            self.write("table.yaml", TABLE.replace(old, new))
            self.assert_refused(RANK, cause)
        self.assertFalse(Path("runs").exists())
        own = TABLE.replace("stop: 2", "attackers: 0").replace(
            "badnets}", "badnets, attack.attackers: 1}"
        )
        self.write("table.yaml", own)
        self.assert_refused([*RANK, "--attack", "ipm"], "gives ipm no attackers")
