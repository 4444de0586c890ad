"""What a table stores: its results and its warm-ups."""

from pathlib import Path

import numpy as np
import pytest

import fedcaffe
from fedcaffe.config.project import read_project
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.ranking.results import Result, read_results, write_results
from fedcaffe.ranking.warmups import Warmups
from fedcaffe.runs.resolved import digest
from tests.launch.rankings import MINE, PARTITION, RANK, TableCase, result
from tests.support import Case, final_weights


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


class StoredWarmups(TableCase):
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
