"""Rankings under each value of a setting."""

from pathlib import Path

import numpy as np
import pytest

import fedcaffe
from tests.launch.rankings import MINE, RANK, TableCase
from tests.support import each as for_each


class Ablations(TableCase):
    @pytest.mark.once
    @pytest.mark.slow
    def test_an_ablation_runs_each_value_that_is_not_stored(self):
        self.succeed(*RANK, "--out", "filled")
        self.write("mine.py", MINE)
        alphas = {"layers.data.alpha": (np.float64(0.5), np.int64(2))}
        found = fedcaffe.rank("table.yaml", defence="mine:Mine", vary=alphas, workers=1, out="a")
        self.assertEqual([list(row) for row in found.rows], [["Defence", "0.5", "2"]] * 2)
        runs = [fedcaffe.Run(file.parent).settings for file in Path("a").rglob("run.json")]
        ran = sorted((each["layers.data.alpha"], each["defence.name"]) for each in runs)
        self.assertEqual(
            ran, [*[(0.5, "mean")] * 2, *[(0.5, "mine:Mine")] * 2, *[(2, "mine:Mine")] * 2]
        )
        self.assertTrue(Path("a/figures/harm-blind.pdf").is_file())
        self.assertIn("layers.data.alpha=[0.5, 2]", Path("a/report.html").read_text("utf-8"))

        flags = "--defence mine:Mine --vary defence.share=[0,1] --baseline rfa --out b"
        self.succeed(*RANK, *flags.split())
        runs = [fedcaffe.Run(file.parent).settings for file in Path("b").rglob("run.json")]
        self.assertEqual([each.get("defence.share") for each in runs].count(None), 2)
        self.assertEqual({each.get("defence.share") for each in runs}, {None, 0})
        self.assertIn(
            "mine:Mine defence.share=0 ", self.succeed(*RANK, "--defence", "mean", "--out", "c")
        )

    @for_each(["attack.sending=[plain,adaptive]", "attack.attackers=[1,2]"])
    @pytest.mark.once
    @pytest.mark.slow
    def test_an_ablation_shows_a_defence_that_idles_under(self, varied):
        self.edit("table.yaml", '"=a<b>&|": {defence: median}', "frozen: {defence: frozen}")
        self.edit("table.yaml", "stop: 2, epochs: 1}, rounds: 3", "epochs: 1}, rounds: 4")
        self.write("mine.py", MINE)
        out = self.succeed(*RANK, "--defence", "{name: 'mine:Mine', share: 0}", "--vary", varied)
        self.assertIn("Caution: mine:Mine(share=0) learns too little", out)
        self.assertIn("Caution: There is one seed", out)
