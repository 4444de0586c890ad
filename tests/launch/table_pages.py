"""The manual's page for each shipped table, from its stored rows.

`python -m tests.launch.table_pages` writes them anew.
"""

from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.ranking.report import as_markdown, report_of
from fedcaffe.ranking.table import RankingTable
from tests.support import ROOT

NAMES = ("standard", "blind", "compositions", "cifar", "untargeted", "text")


def without_its_data(name):
    table = RankingTable(read_sweep(name), None, "auto")
    table.has_frozen_parameters = False
    (table.checksum,) = {row.data for row in table.stored()}
    return table


def page_of(table):
    return as_markdown(report_of(table.standings(table.stored())), with_details=False)


if __name__ == "__main__":
    for name in NAMES:
        page = ROOT / f"docs/results/{name}-table.md"
        page.write_text(page_of(without_its_data(name)), encoding="utf-8")
