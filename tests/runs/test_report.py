import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from fedcaffe import Run
from fedcaffe.runs.report import comparison, exhibits, figures
from fedcaffe.runs.report.latex import latex
from fedcaffe.runs.report.summary import Interval, cell, summarize
from fedcaffe.runs.similar_messages import grouped
from tests.support import Case


def run_with(success, strikes, accuracy=0.9):
    return SimpleNamespace(
        metrics=[
            {"round": n, "accuracy": accuracy, "attack_success": s}
            for n, s in enumerate(success, 1)
        ],
        participants=[{"round": round, "attacker": 1} for round in strikes],
        info={"attackers": strikes},
        settings={"warmup.rounds": 0, "attack.stop": None, "evaluation.average": 1},
        table=lambda name: [],
    )


class Summaries(Case):
    def test_peak_lifespan_and_accuracy_lost(self):
        run = run_with([0.99, 0.2, 0.9, 0.6, 0.5, 0.4, 0.7], strikes=[2, 3])
        found = summarize(run, clean=run_with([0] * 9, [], accuracy=0.95))
        self.assertEqual(
            (found["peak_attack_success"], found["lifespan"], found["outlasts_run"]),
            (0.9, 3, False),
        )
        self.assertAlmostEqual(found["accuracy_lost"], 0.05)
        self.assertEqual(summarize(run_with([None, None, None, 0.2], [2]))["lifespan"], 0)
        lasting = summarize(run_with([0, 1, 1, 1], [2]))
        self.assertEqual(
            (lasting["lifespan"], lasting["outlasts_run"], lasting["accuracy_lost"]),
            (2, True, None),
        )

    def test_the_interval_is_students(self):
        np.testing.assert_allclose(Interval.of([1, 2, 3]), [2, 4.3027 / 3**0.5], rtol=1e-4)

    def test_a_bound_or_a_single_value_has_no_interval(self):
        lasting, fading = (
            summarize(run_with([0] + [1] * n + [last], [2])) for n, last in ((6, 1), (3, 0))
        )
        self.assertEqual(cell([lasting] * 3, "lifespan"), "≥ 6")
        self.assertEqual(cell([lasting, fading], "lifespan"), "≥ 4.5")
        self.assertEqual(cell([fading, summarize(run_with([0], []))], "lifespan"), "3.0 (1 of 2)")

    def test_like_warnings_are_grouped(self):
        found = grouped([("a", "3 diverged"), ("b", "floored"), ("c", "14 diverged")])
        self.assertEqual(found, ["a: 3 diverged (and 1 more like it)", "b: floored"])


class Groups(Case):
    @pytest.mark.slow
    def test_a_copy_counts_once_and_an_unfinished_run_stands_apart(self):
        self.project()
        self.train(seed=1, out="one")
        shutil.copytree("one", "copy")
        self.train(seed=2, out="two")
        self.train(seed=3, out="half", rounds=2)
        with mock.patch("fedcaffe.launch.driver.run_round", side_effect=KeyboardInterrupt):
            for folder, seed in (("half", 3), ("none", 4)):
                self.assertRaises(KeyboardInterrupt, self.train, seed=seed, out=folder, resume=True)
        folders = ["one", "copy", "two", "half", "none"]
        rows = comparison.of_any([Run(folder) for folder in folders]).table()[1:]
        self.assertEqual(
            [row[:2] for row in rows],
            [
                ["one", "2"],
                ["half (unfinished: round 2 of 4)", "1"],
                ["none (unfinished: round 0 of 4)", "1"],
            ],
        )
        status, out, errors = self.command("report", *folders)
        self.assertEqual(status, 0)
        self.assertIn("copy has the settings and seed of one", errors)
        self.assertIn("unfinished: round 2 of 4", Path(out.strip()).read_text())


class Pages(Case):
    def test_curves_give_a_long_warmup_little_room(self):
        lines = {"all": [dict.fromkeys(range(1, 141), 0.5)]}
        for first_strike, first_shown in ((101, 96), (11, -5.95)):
            (axes,) = figures.curves({"Accuracy": lines}, [first_strike]).axes
            self.assertAlmostEqual(axes.get_xlim()[0], first_shown)

    def test_a_ruined_model_is_as_dark_as_a_backdoored_one(self):
        cells = {"clean": (0.8, 0.0), "ruined": (0.08, 0.0), "untriggered": (0.08, None)}
        summaries = {
            ("mean", attack): [{"end_accuracy": accuracy, "end_attack_success": success}]
            for attack, (accuracy, success) in cells.items()
        }
        (image,) = figures.heat_map(summaries).axes[0].images
        np.testing.assert_allclose(image.get_array(), [[0, 90, 90]])

    def test_a_full_legend_of_long_labels_leaves_the_curves_room(self):
        lines = {f"server_rate=0.1, attack.rate={n / 1000}": [{1: 0, 2: 1}] for n in range(24)}
        with figures.style(), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            figure = figures.curves({"Accuracy": lines}, [2])
            figures.render(figure, "svg")
        self.assertGreater(figure.axes[0].get_position().height * figure.get_figheight(), 1.5)

    @pytest.mark.slow
    def test_a_runs_page_stands_alone_and_grad_cam_finds_the_trigger(self):
        self.project()
        attack = {"attackers": 4, "whole_trigger": True, "rate_drops": False}
        run = self.train({"report": True, "attack": attack})
        page = (run.path / "report.html").read_text()
        self.assertEqual(
            {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)}, {"data:"}
        )
        self.assertIn("fedcaffe train --solver solver.prototxt", page)
        names = "accuracy attack-success grad-cam partition triggers update-norm weight".split()
        self.assertEqual(sorted(path.stem for path in run.path.glob("figures/*.pdf")), names)
        self.assertTrue((run.path / "curves.png").read_bytes().startswith(b"\x89PNG"))
        stored = exhibits.load(run.path)
        self.assertEqual(
            (stored["predicted"][0].tolist(), stored["predicted"][-1].tolist()),
            ([0, 1, 3], [2] * 3),
        )
        for heat in stored["maps"][-1]:
            row, column = np.unravel_index(heat.argmax(), heat.shape)
            self.assertTrue(row <= 3 and column <= 5, heat)

    @pytest.mark.once
    @pytest.mark.slow
    def test_any_runs_compare_and_the_clean_one_gives_the_accuracy_lost(self):
        self.project()
        for seed in (1, 2):
            self.train(seed=seed, out=f"all/attacked {seed}")
            self.train({"attack.attackers": 0}, seed=seed, out=f"all/clean {seed}")
        page = Path(self.succeed("report", "all", "--out", "both").strip()).read_text()
        for fragment in ("attack.attackers=2", "attack.attackers=0", "Accuracy lost %", " ± "):
            self.assertIn(fragment, page)

    def test_the_partition_table_and_plot(self):
        self.project()
        lines = self.succeed("partition", "--solver", ".", "--plot", "plot.PDF").splitlines()
        rows = np.array([line.split() for line in lines[2:14]], int)
        np.testing.assert_array_equal(rows[:, 1:5].sum(axis=1), rows[:, 5])
        np.testing.assert_array_equal(rows[:, 1:5].argmax(axis=1), rows[:, 6])
        self.assertEqual((rows[:, 5].sum(), lines[-1]), (240, "Mean total: 20.0"))
        self.assertTrue(Path("plot.PDF").read_bytes().startswith(b"%PDF"))


def test_latex_has_the_symbols_of_a_name_as_commands():
    row = latex([["Defence"], ["ℓ₂ clip, λ ≤ Δ"]], 1).splitlines()[4]
    assert row == r"$\ell$$_2$ clip, $\lambda$ $\leq$ $\Delta$ \\"
