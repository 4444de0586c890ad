"""From results to ranks, cautions, a verdict and figures."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from fedcaffe.ranking import figures
from fedcaffe.ranking.cautions import cautions
from fedcaffe.ranking.entries import Attack
from fedcaffe.ranking.places import Difference, holm, places
from fedcaffe.ranking.report import report_of, write_report
from fedcaffe.ranking.sheets import ranking, sheets
from fedcaffe.ranking.standings import Standings
from fedcaffe.ranking.verdict import verdict
from fedcaffe.runs.report.figures import style
from tests.launch.rankings import result

LEARNED = {"method": "a3fl", "learns_trigger": True, "start": 1}
ATTACKS = {
    "none": Attack("none"),
    "floor": Attack("floor", "blind", 4, **LEARNED),
    **{
        f"{threat}{count}": Attack("backdoor", threat, count, searches=threat != "blind", **LEARNED)
        for threat in ("blind", "rule", "updates")
        for count in (1, 4)
    },
    "flip": Attack("untargeted", "blind", 4),
}
NAMES = {label: "A3FL" for label, attack in ATTACKS.items() if attack.method}


def row(defence, accuracy=0.8, **given):
    """Three seeds of each attack. A value is a success, or a result's fields, or a list of those."""
    cells = {}
    for attack in ATTACKS:
        values = given.get(attack, 0.02)
        for seed, value in enumerate(values if isinstance(values, list) else [values] * 3, 1):
            fields = value if isinstance(value, dict) else {"success": value}
            found = result(defence, attack, seed=seed, **{"accuracy": accuracy, **fields})
            cells.setdefault((defence, attack), []).append(found)
    return cells


def standings_of(*rows, own=()):
    cells = {key: cell for each in (row("frozen", 0.6), *rows) for key, cell in each.items()}
    defences = list(dict.fromkeys(defence for defence, _ in cells))
    return Standings(defences, ATTACKS, cells, own, controls={"frozen"}, cohort=20, names=NAMES)


KRUM = row("krum", 0.75, rule4=0.9, updates1=0.6, updates4=1.0)
MEDIAN = row("median", blind4=0.4, rule4=0.4, updates4=0.4)


def test_each_threat_includes_the_weaker_and_the_rank_follows_the_strongest():
    found = ranking(standings_of(KRUM, MEDIAN)).rows
    assert found["median"] == ["1", "21.0 ± 0.0", "40", "40", "40", "1", "1", "1", "80.0", "0.0"]
    assert found["krum"] == ["2", "80.0 ± 0.0", "2", "90", "100", "4", "1", "0", "75.0", "5.0"]
    assert list(found) == ["median", "krum", "frozen"]


def test_a_defence_that_learns_under_half_has_no_rank_however_safe():
    standings = standings_of(MEDIAN, row("idle", 0.69), row("slow", 0.71), own=["idle"])
    assert list(standings.places) == ["slow", "median"]
    assert "an accuracy under 70.0%" in standings.gaps()[0]
    assert verdict(standings)[0].startswith("idle has no rank")


def test_with_nothing_to_learn_nobody_is_held_to_the_control():
    standings = standings_of(row("mean", 0.61), row("krum", 0.58))
    assert len(standings.places) == 2
    assert "next to nothing left to learn" in cautions(standings)[0]


def test_lost_accuracy_is_harm_whatever_the_attack_meant():
    ruined = {"accuracy": 0.08, "success": 0.0}
    standings = standings_of(row("mean", blind4=ruined, flip={"accuracy": 0.4}))
    (blind,) = (sheet for sheet in sheets(standings) if sheet.title.startswith("Harm % of a blind"))
    assert blind.header[1] == "A3FL, floor"
    assert blind.rows["mean"] == ["2 ± 0", "2 ± 0", "90 ± 0†", "50 ± 0"]


def test_defences_that_the_seeds_cannot_tell_apart_share_a_rank():
    harms = {"a": [10, 20, 30], "b": [14, 19, 33], "c": [17, 26, 37], "d": [90, 90, 90]}
    harms["e"] = [90.5, 90.5, 90.5]
    found = places({label: np.array(each) / 100 for label, each in harms.items()})
    assert list(found.values()) == [(1, 1, 2), (1, 1, 3), (3, 2, 3), (4, 4, 5), (4, 4, 5)]


def test_the_test_is_students_on_pairs_and_the_correction_is_holms():
    one, other = np.array([0.1, 0.5, 0.3]), np.array([0.2, 0.7, 0.35])
    assert Difference.of(one, other).p == pytest.approx(stats.ttest_rel(one, other).pvalue)
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_the_verdict_says_what_broke_it_under_which_threat_and_at_what_cost():
    (said,) = verdict(standings_of(KRUM, MEDIAN, own=["krum"]))
    for part in (
        "Krum falls to an attacker that knows the rule.",
        "Against a blind attacker, it withstands 4 strikers of 20",
        "1 striker of 20, but A3FL (4 strikers) reaches 90% attack success, over a floor of 2%",
        "a cost of 5.0 points",
        "better than 0 of the others, worse than 1",
    ):
        assert part in said


def test_the_verdict_leads_with_a_cell_that_was_asked_for_and_hides_no_uncounted_one():
    standings = standings_of(MEDIAN, row("mine"), own=["mine"])
    cell = [result("mine", "new", success=0.8, seed=seed) for seed in (1, 2, 3)]
    attacks = {**ATTACKS, "new": Attack("backdoor", "blind", 4)}
    standings = replace(
        standings, attacks=attacks, cells={**standings.cells, ("mine", "new"): cell}
    )
    (said,) = verdict(standings)
    assert said.startswith("mine falls to a blind attacker. Outside the ranking, new (blind")
    (said,) = verdict(replace(standings, own=["mine", "new"]))
    assert said.startswith("Against mine, new (blind, 4 strikers) reaches 80% attack success")
    assert list(standings.places) == ["mine", "median"]


def test_an_informed_attack_with_few_strikers_lowers_no_mean_harm():
    standings = standings_of(row("mean", blind4=0.9))
    blind = standings.only(["mean"], ["none", "blind1", "blind4"])
    more = standings.only(["mean"], ["none", "blind1", "blind4", "updates1"])
    assert more.scores("mean").mean() == blind.scores("mean").mean() == pytest.approx(0.46)


@pytest.mark.parametrize(
    "given, expected",
    [
        ({"blind4": 0.95, "updates4": 0.95}, "less harm than the same one with less knowledge"),
        ({"updates4": {"success": 0.2, "success_curve": {1: 0, 6: 0.1, 9: 0.2}}}, "10% to 20%"),
        ({"updates4": [0.1, 0.2, 0.35]}, "seeds disagree"),
        ({"updates4": {"success": 0.2, "success_curve": {1: 0, 6: 0.19, 9: 0.2}}}, None),
    ],
)
def test_a_figure_that_may_be_too_kind_is_named(given, expected):
    found = cautions(standings_of(MEDIAN, row("mine", **given), own=["mine"]))
    assert [expected in line for line in found] == ([True] if expected else [])


def test_figures_fit_a_paper_move_no_point_and_keep_each_defences_colour():
    others = [row(f"defence {number}", updates4=1.0) for number in range(12)]
    standings = standings_of(KRUM, MEDIAN, *others, own=["krum"])
    with style():
        shown = {exhibit.name: exhibit.figure for exhibit in figures.exhibits(standings)}
    assert {figure.get_figwidth() for figure in shown.values()} <= {3.4, 7}
    points = {
        tuple(each.get_offsets()[0].round(6)) for each in shown["trade-off"].axes[0].collections
    }
    assert points == {(80, 75), (21, 80), (51, 80), (2, 60)}
    colours = set()
    for name in ("strikers", "curves-1", "curves-5"):
        (legend,) = shown[name].legends
        texts = (text.get_text() for text in legend.get_texts())
        colours.update(zip(texts, (line.get_color() for line in legend.get_lines())))
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 6


@pytest.mark.slow
def test_the_report_opens_with_the_verdict_and_keeps_a_name_as_text(tmp_path):
    name = r"<b>50% \of $x_1$ & more"
    report = report_of(standings_of(MEDIAN, row(name), own=[name]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        page = write_report("table", report, "", tmp_path, {}).read_text(encoding="utf-8")
    assert "<b>" not in page and page.index("holds every attack") < page.index("<table>")
    tables = Path(tmp_path, "table.tex").read_text(encoding="utf-8")
    assert tables.isascii() and tables.count(r"\caption{") == len(report.sheets)
    assert r"\textless{}b\textgreater{}50\% \textbackslash{}of \$x\_1\$ \& more & 1" in tables
