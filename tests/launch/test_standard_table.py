"""The shipped tables' stored rows are still what today's code and settings give."""

import json
import unittest
from pathlib import Path

import pytest

import fedcaffe
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.ranking.table import RankingTable
from tests.launch import table_pages, table_steps
from tests.support import ENGINE, ROOT, Case, relative_error

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's and Ubuntu's dataset-fashion-mnist.
on_torch = pytest.mark.skipif(ENGINE != "torch", reason="the torch engine made the rows")


class StoredRows(Case):
    @pytest.mark.once
    def test_every_row_is_of_todays_protocol_and_the_manual_shows_them(self):
        for name in table_pages.NAMES:
            table = table_pages.without_its_data(name)
            rows = table.stored()
            # A seed joins the file's own once every cell has it.
            every_seed = RankingTable(
                read_sweep(name, seeds=sorted({r.seed for r in rows})), None, "auto"
            )
            every_seed.checksum, every_seed.has_frozen_parameters = table.checksum, False
            self.assertEqual(len(every_seed.matched(rows)), len(rows))
            page = (ROOT / f"docs/results/{name}-table.md").read_text(encoding="utf-8")
            self.assertEqual(page, table_pages.page_of(table))

    @on_torch
    @unittest.skipUnless(FASHION.is_dir(), "needs the package dataset-fashion-mnist")
    @pytest.mark.slow
    def test_the_first_rounds_repeat_on_the_real_data(self):
        table = RankingTable(read_sweep("blind"), FASHION, "torch")
        cell = table.cells[0]
        row = table.matched(table.stored())[cell.labels, cell.seed]
        given = {"settings": cell.settings, "data": FASHION, "rounds": 5, "workers": 1}
        scores = fedcaffe.train(cell.solver, cell.params, **given).metrics[-1]
        # Processors round differently, which may change the class of a few of 2,000 images.
        self.assertAlmostEqual(scores["accuracy"], row.accuracy_curve[5], delta=0.003)
        self.assertAlmostEqual(scores["attack_success"], row.success_curve[5], delta=0.003)


@on_torch
@pytest.mark.parametrize("name", table_steps.cells())
@pytest.mark.slow
def test_an_entry_still_takes_the_same_steps(name, tmp_path):
    """If a change is meant, its rows must run again: docs/architecture.md says how."""
    found = table_steps.sketch(table_steps.cells()[name], tmp_path)
    assert relative_error(found, json.loads(table_steps.STORED.read_text())[name]) < 0.01
