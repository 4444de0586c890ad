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
from fedcaffe.ranking.warmups import Warmups
from fedcaffe.runs.resolved import digest
from tests.support import ENGINE, Case, final_weights, tiny_arrays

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
PARTITION = """
import layers

class Dealt(layers.Partition):
    def split(self, labels, participants, alpha, seed):
        return np.array_split(np.arange(len(labels)), participants)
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
        self.assertEqual(read_results(path, Result), rows)
        saved = path.read_text().replace("False", "FALSE").replace("\n", "\r\n")
        path.write_bytes(saved.encode("utf-8-sig"))
        self.assertEqual(read_results(path, Result), rows)
        path.write_text(saved.replace("0.9,", "90,", 1))
        with self.assertRaisesRegex(fedcaffe.InputError, "rows.csv: row 2: accuracy"):
            read_results(path, Result)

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
        stored, content = read_results(Path("table.csv"), Result), Path("table.csv").read_bytes()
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
        rows = {
            (each.defence, each.attack): each
            for each in read_results(Path("row/results.csv"), Result)
        }
        self.assertEqual(len(rows), 6)
        after_the_warmup = {round: row.success_curve[round] for round in (2, 3)}
        self.assertEqual(rows["mine:Mine", "badnets"].success_curve, after_the_warmup)
        self.assertIn("mine:Mine & badnets", Path("row/table.tex").read_text(encoding="utf-8"))
        self.assertEqual(Path("table.csv").read_bytes(), content)

        # Other settings for one row leave the others' results in use.
        self.edit("table.yaml", "defence: median", "defence: rfa")
        status, out, errors = self.command(*RANK, "--attack", "ipm", "--out", "column")
        self.assertEqual((status, len(self.ran("column"))), (0, 2), errors)
        self.assertIn("lacks 2 results", errors)
        self.assertEqual(len(read_results(Path("column/results.csv"), Result)), 4)
        ranking, _, gaps = out.partition("Rank by cost")[2].partition("No rank")
        self.assertEqual(("=a<b>" in ranking, "=a<b>" in gaps), (False, True))

    @pytest.mark.slow
    def test_a_stored_warmup_gives_the_bits_of_a_whole_run(self):
        self.edit("table.yaml", "method: badnets", "method: neurotoxin")  # It reads the last step.
        self.succeed(*RANK, "--out", "filled")
        (warmup,) = Path().glob("table.warmup-1-*.npz")
        self.succeed(*RANK, "--defence", "rfa", "--out", "row")
        started = fedcaffe.Run("row/sweep/runs/rfa/badnets/seed-1")
        cell = read_sweep("table.yaml").cells()[1]
        whole = self.train({**cell.settings, "defence": "rfa"})
        self.assertEqual([row["round"] for row in started.metrics], [2, 3])
        np.testing.assert_array_equal(final_weights(started), final_weights(whole))

        # A ranking goes on as it began, whatever has been stored since.
        Path("table.csv").unlink()
        self.assertNotIn("Starting", self.succeed(*RANK, "--out", "filled", "--resume"))
        warmup.write_bytes(warmup.read_bytes()[:200])
        self.assert_refused([*RANK, "--defence", "flame"], warmup.name, "cut off")

    def test_a_warmup_is_stored_under_all_that_shapes_it(self):
        def file_of(data="1", seed=1, **settings):
            grid = read_sweep("table.yaml", seeds=[seed], settings=settings)
            return Warmups(grid, None, data).file_of(grid.cells()[1])

        self.write("mine.py", MINE + PARTITION)
        same = [file_of(defence="mine:Mine"), file_of(server_rate=3), file_of(rounds=9)]
        self.assertEqual(set(same), {file_of()})
        others = [
            file_of(data="2"),
            file_of(seed=2),
            file_of(cohort=3),
            file_of(warmup={"rounds": 2}),
        ]
        others += [file_of(solver={"base_lr": 0.3}), file_of(layers={"data": {"alpha": 3}})]
        self.assertEqual(len({file_of(), *others, None}), 8)
        self.assertIsNone(file_of(warmup={"rounds": 0}))
        self.assertIsNone(file_of(layers={"data": {"partition": "mine:Dealt"}}))
        self.assertIsNone(file_of(attack={"method": "edge_case"}))

    @pytest.mark.once
    @pytest.mark.slow
    def test_finished_cells_are_kept_and_variants_rank_side_by_side(self):
        def ranked(out, **given):
            rows = fedcaffe.rank("table.yaml", workers=1, out=f"runs/{out}", **given).rows
            return {row["Defence"] for row in rows} - {"mean", "=a<b>&|"}, len(
                self.ran(f"runs/{out}")
            )

        self.write("mine.py", MINE)
        self.assertEqual(ranked("filled"), (set(), 4))
        half = {"defence": "mine:Mine", "settings": {"defence.share": 0.5}}
        self.assertEqual(ranked("half", **half), ({"mine:Mine"}, 2))
        self.assertEqual(ranked("again", **half), ({"mine:Mine"}, 0))
        kept = Path("runs/table-kept.csv")
        kept.write_text(kept.read_text().replace(f"{ENGINE} on", "another on", 1))
        self.assertEqual(ranked("engine", **half), ({"mine:Mine"}, 1))
        earlier = {"mine:Mine", "mine:Mine defence.share=0.5"}
        self.assertEqual(ranked("whole", defence="mine:Mine"), (earlier, 2))
        self.edit("mine.py", "weights @ updates", "2 * weights @ updates")
        earlier.add("mine:Mine, earlier 1")
        self.assertEqual(ranked("edited", defence="mine:Mine"), (earlier, 2))
        rows = {}
        for out in ("whole", "edited"):
            for each in read_results(Path(f"runs/{out}/results.csv"), Result):
                rows[out, each.defence, each.attack] = each.accuracy_curve
        self.assertEqual(
            rows["whole", "mine:Mine", "none"], rows["edited", "mine:Mine, earlier 1", "none"]
        )

        ranked("column", attack="ipm")
        ranked("other", attack="sign_flip")
        self.assertIn("ipm", Path("runs/other/table.md").read_text(encoding="utf-8"))
        self.assertEqual(ranked("plain"), (set(), 0))
        # Results against another attack, or under another protocol, do not compare.
        self.edit("table.yaml", "method: badnets", "method: neurotoxin")
        self.assertEqual(ranked("changed", defence="mine:Mine"), ({"mine:Mine"}, 1))

    @pytest.mark.once
    @pytest.mark.slow
    def test_a_variant_that_read_another_file_is_one_of_its_own(self):
        self.succeed(*RANK, "--out", "filled")
        self.write("mine.py", MINE.replace("self.share /", 'float(open("share").read()) /'))
        for out, share in (("half", "0.5"), ("whole", "1")):
            self.write("share", share)
            said = self.succeed(*RANK, "--defence", "mine:Mine", "--out", out)
        self.assertIn("mine:Mine, earlier 1", said)
        before = Path("whole/report.html").read_text(encoding="utf-8")
        self.assertIn("the model predicts class", before)
        self.succeed(*RANK, "--defence", "mine:Mine", "--out", "whole", "--resume")
        self.assertIn("the model predicts class", Path("whole/report.html").read_text("utf-8"))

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
