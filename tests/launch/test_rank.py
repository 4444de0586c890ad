"""A new method's place in a table."""

from pathlib import Path

import numpy as np
import pytest

import fedcaffe
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.ranking.results import Result, read_results
from fedcaffe.ranking.table import RankingTable
from fedcaffe.ranking.wording import percent
from fedcaffe.runs.report import comparison
from tests.launch.rankings import MINE, RANK, TABLE, TableCase, result
from tests.support import ENGINE, tiny_arrays


class Commands(TableCase):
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
        self.assertIn("mine:Mine & 1", Path("row/table.tex").read_text(encoding="utf-8"))
        self.assertEqual(Path("table.csv").read_bytes(), content)

        # Other settings for one row leave the others' results in use.
        self.edit("table.yaml", "defence: median", "defence: rfa")
        status, out, errors = self.command(*RANK, "--attack", "ipm", "--out", "column")
        self.assertEqual((status, len(self.ran("column"))), (0, 2), errors)
        self.assertIn("lacks 2 results", errors)
        self.assertEqual(len(read_results(Path("column/results.csv"), Result)), 4)
        ranking, _, gaps = out.partition("Defence  ")[2].partition("No rank")
        self.assertEqual(("=a<b>" in ranking, "=a<b>" in gaps), (False, True))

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
        self.assertIn("IPM", Path("runs/other/table.md").read_text(encoding="utf-8"))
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

    @pytest.mark.once
    @pytest.mark.slow
    def test_a_defence_and_an_attack_run_their_one_cell_under_the_users_name(self):
        self.write("mine.py", MINE)
        flags = "--defence mine:Mine --attack blended --set defence.share=0.5 --set attack.epochs=2"
        out = self.succeed(*RANK, *flags.split(), "--name", "Ours & <co>", "--out", "cell")
        (run,) = map(fedcaffe.Run, Path("cell").glob("sweep/runs/*/*/*"))
        self.assertEqual((run.settings["defence.share"], run.settings["attack.epochs"]), (0.5, 2))
        self.assertIn("Against Ours & <co>, Blended reaches", out)
        self.assertIn("Ours &amp; &lt;co&gt;", Path("cell/report.html").read_text("utf-8"))

    @pytest.mark.once
    @pytest.mark.slow
    def test_an_attack_that_learns_its_trigger_gets_a_floor(self):
        flags = "--attack a3fl --set attack.method.passes=1 --out out"
        self.succeed(*RANK, *flags.split())
        results = {(r.defence, r.attack): r for r in read_results(Path("out/results.csv"), Result)}
        floor = fedcaffe.Run(next(Path("out").glob("sweep/runs/mean/a3fl_floor*/*")))
        clean = self.train({"attack.sending": "honest", "attack.pick": "random"}, rounds=2)
        self.assertEqual(floor.metrics[1]["loss"], clean.metrics[1]["loss"])
        self.assertEqual(len(results), 4)
        self.assertIn("| A3FL, floor ", Path("out/table.md").read_text("utf-8"))

    @pytest.mark.once
    @pytest.mark.slow
    def test_a_cell_serves_a_later_column_and_a_variant_keeps_its_last_name(self):
        self.succeed(*RANK, "--out", "filled")
        self.succeed(*RANK, "--defence", "mean", "--attack", "blended", "--out", "cell")
        self.succeed(*RANK, "--attack", "blended", "--out", "column")
        self.succeed(*RANK, "--attack", "blended", "--name", "Faint", "--out", "named")
        out = self.succeed(*RANK, "--attack", "badnets", "--out", "later")
        self.assertEqual([len(self.ran(each)) for each in ("cell", "column", "named")], [1, 1, 0])
        self.assertNotIn("lack of results", out)
        self.assertIn("Faint does 30% harm or more to", out)

    @pytest.mark.once
    @pytest.mark.slow
    def test_rank_and_report_give_one_figure(self):
        self.edit("table.yaml", "[1]", "[1, 2]")
        self.edit("table.yaml", "stop: 2, epochs: 1}, rounds: 3", "stop: 4}, rounds: 6")
        self.edit("table.yaml", "rounds: 6", "rounds: 6, evaluation.average: 2")
        self.succeed(*RANK, "--out", "out")
        runs = list(map(fedcaffe.Run, sorted(Path("out/sweep/runs/mean/badnets").iterdir())))
        header, row = comparison.of_any(runs).table()
        reported = dict(zip(header, row))
        table = RankingTable(read_sweep("table.yaml"), None, "auto")
        standings = table.standings(table.stored())
        for column, measure in (("Accuracy %", "accuracy"), ("Attack success %", "attack_success")):
            ranked = percent(standings.values("mean", "badnets", measure), 1)
            self.assertEqual(reported[column], ranked)
        by_hand = np.mean([run.metrics[index]["accuracy"] for run in runs for index in (2, 3)])
        self.assertEqual(reported["Accuracy %"].split()[0], f"{100 * by_hand:.1f}")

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
            ("--defence krum --name a --name b", "one for each --defence"),
            ("--defence krum --name FedAvg", "another defence of that name"),
            ("--vary rounds=[3,4]", "--vary needs a --defence"),
            ("--defence krum --vary rounds=3", "give a list of values"),
            ("--defence krum --vary rounds=[3,3]", "lists a value twice"),
            ("--defence median --vary layers.data.alpha=[1,-1]", "alpha"),
            ("--defence krum --vary round=[3]", "did you mean 'rounds'"),
            ("--defence krum --baseline median", "--baseline needs --vary"),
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
