import json
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fedcaffe
from fedcaffe import Run
from fedcaffe.config import presets
from fedcaffe.engines.engine import Engine
from fedcaffe.launch.sweeps import jobs, progress
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.launch.sweeps.jobs import Job
from fedcaffe.launch.sweeps.sweep import applicable_cells
from fedcaffe.runs.files import read_table
from fedcaffe.simulation.prepared.setup import prepare
from tests.runs.test_run_folder import contents
from tests.support import Case, tiny_arrays

FRAGILE = """
import os, numpy as np, fedcaffe

class Fragile(fedcaffe.Defence):
    def aggregate(self, updates, context, state):
        if os.path.exists("broken"):
            os._exit(3)
        return updates.mean(0), np.ones(len(updates)), state
"""
OWN_SCORING = """
import numpy as np, fedcaffe, layers

class Painter(fedcaffe.Adversary):
    row: int

    def trigger(self, state):
        return layers.Stamp(np.ones((8, 8)), (np.arange(8) == self.row)[:, None])

class Examiner(fedcaffe.Adversary):
    label: int

    def test_set(self, state):
        return np.zeros((3, 1, 8, 8)), self.label
"""

PATIENT = """
import gc, time
from pathlib import Path
import numpy as np
import fedcaffe.defences
from fedcaffe.engines.local_crew import LocalCrew

def wait_for(is_so):
    for _ in range(600):
        if is_so():
            return
        time.sleep(0.1)

MASK = None

class Masking(fedcaffe.Training):
    '''Each worker would keep the mask that its own first striker draws.'''

    def adjust(self, gradient, update, arrays):
        global MASK
        if MASK is None:
            MASK = np.random.rand(len(gradient)) < 0.5
        gradient *= MASK

class Patient(fedcaffe.defences.Mean):
    def aggregate(self, updates, context, state):
        (crew,) = (each for each in gc.get_objects() if type(each) is LocalCrew)
        wait_for(lambda: list(Path().glob("out/runs/median/*/final.caffemodel")))
        time.sleep(0.3)
        wait_for(lambda: all(start.done() for start in crew._starting.values()))
        Path("workers").write_text(str(crew.size))
        return super().aggregate(updates, context, state)
"""


class Sweeps(Case):
    def setUp(self):
        super().setUp()
        self.project()

    @pytest.mark.slow
    def test_shared_warmups_train_once_and_equal_runs_alone(self):
        triggers = {
            "=1+1 <b>$x_": {},
            "patch": {"layers.poison.trigger": "patch", "evaluation.every": 2},
        }
        grid = {"trigger": triggers, "defence.name": ["mean", "rfa"]}
        self.write(
            "s.yaml", json.dumps({"solver": "solver.prototxt", "seeds": [1, 2], "grid": grid})
        )
        out = self.succeed("sweep", "s.yaml", "--set", "warmup.rounds=2", "--out", "out")
        self.assertIn("Starting 2 shared warm-ups", out)
        cells = read_sweep("s.yaml").cells()
        for cell in cells:
            self.assert_same_run(
                "out" / cell.folder, self.train({**cell.settings, "warmup.rounds": 2})
            )
        # Runs that shared a round carry the very same measurement of its defence's time.
        timings = {str(Run("out" / cell.folder).table("defence")[:2]) for cell in cells[:4]}
        self.assertEqual(len(timings), 1)

        rows = read_table(Path("out/results.csv"))
        self.assertEqual(
            (len(rows), list(rows[0])[:4]), (32, ["trigger", "defence.name", "seed", "round"])
        )
        self.assertEqual(rows[0]["trigger"], "'=1+1 <b>$x_")
        self.assertIn(
            r"=1+1 \textless{}b\textgreater{}\$x\_ & mean & 2 & ", Path("out/table.tex").read_text()
        )
        page = Path("out/report.html").read_text()
        self.assertIn("=1+1 &lt;b&gt;$x_", page)
        self.assertNotIn("<b>", page)
        self.assertTrue(Path("out/figures/heat-map.pdf").is_file())

    @pytest.mark.slow
    def test_a_warmup_is_scored_once_for_attacks_that_bring_no_test_of_their_own(self):
        self.write("own.py", OWN_SCORING)
        methods = ["dba", "neurotoxin"]
        methods += [{"name": "own:Painter", "row": row} for row in (4, 5, 6, 7)]
        methods += [{"name": "own:Examiner", "label": label} for label in range(4)]
        grid = {"attack": {str(i): {"attack.method": each} for i, each in enumerate(methods)}}
        settings = {"warmup.rounds": 2, "rounds": 3}
        runs = fedcaffe.sweep(solver=".", grid=grid, settings=settings, workers=1).runs
        for run, method in zip(runs, methods):
            self.assert_same_run(run, self.train({**settings, "attack.method": method}))
        for own in (runs[2:6], runs[6:]):
            self.assertGreater(len({run.metrics[1]["attack_success"] for run in own}), 1)
        # One scoring gives the very same time.
        self.assertEqual(runs[0].metrics[:2], runs[1].metrics[:2])

    @pytest.mark.slow
    def test_the_last_run_gets_the_idle_core_and_gives_the_same_bits(self):
        self.write("patient.py", PATIENT)
        grid = {"defence.name": ["patient:Patient", "median"]}
        attack = {"start": 6, "interval": 0, "training": "patient:Masking"}
        settings = {"warmup.rounds": 0, "rounds": 6, "attack": attack}
        fedcaffe.sweep(solver=".", grid=grid, settings=settings, workers=2, gpu="none", out="out")
        self.assertEqual(Path("workers").read_text(), "2")
        (run,) = Path("out/runs").glob("patient*/seed-1")
        self.assert_same_run(run, self.train({**settings, "defence": "mean"}))

    def test_cores_are_shared_out_only_when_no_job_waits(self):
        cores = jobs._Cores(Path(), count=5, jobs=3)
        with cores.share() as first:
            with cores.share() as second:
                self.assertEqual([first.stat().st_size, second.stat().st_size], [1, 1])
                with cores.share() as third:
                    self.assertEqual([f.stat().st_size for f in (first, second, third)], [2, 2, 1])
                self.assertEqual([first.stat().st_size, second.stat().st_size], [3, 2])
            self.assertEqual(first.stat().st_size, 5)

    @pytest.mark.once
    @pytest.mark.slow
    def test_it_survives_a_runs_death_and_resumes(self):
        self.write("fragile.py", FRAGILE)
        self.write("s.yaml", "solver: .\ngrid: {defence.name: ['fragile:Fragile', median]}")
        self.write("broken", "")
        sweep = ["sweep", "s.yaml", "--out", "out", "--workers", 1]
        status, _, errors = self.command(*sweep)
        self.assertEqual(status, 1)
        self.assertIn("1 of 2 runs failed", errors)
        self.assertIn("exit status 3", Path("out/report.html").read_text())
        self.assert_refused(sweep, "add --resume")
        Path("broken").unlink()
        self.assertIn("Starting 1 run\n", self.succeed(*sweep, "--resume"))
        self.assertEqual(len(read_table(Path("out/summary.csv"))), 2)

    @pytest.mark.slow
    def test_progress_comes_first_and_like_messages_once(self):
        self.write("failing.py", FRAGILE.replace('os.path.exists("broken")', "1 / 0"))
        settings = {"solver.gamma": 0.5, "defence.name": "failing:Fragile", "warmup.rounds": 0}
        self.write("s.yaml", json.dumps({"solver": ".", "seeds": [1, 2, 3], "set": settings}))
        status, out, errors = self.command("sweep", "s.yaml", "--workers", 1)
        self.assertEqual((status, out.splitlines()[0]), (1, "Checking 3 runs"))
        self.assertEqual((errors.count("gamma"), errors.count(" failed: ")), (1, 1))
        self.assertEqual(out.count("failed as above"), 2)

    def test_the_estimate_counts_rounds_of_runs_under_way(self):
        rounds = {Job((Path(name),), None): range(101, 111) for name in "abcd"}
        with mock.patch.object(progress, "time") as clock:
            clock.monotonic.return_value = 0
            bar = progress.Bar(rounds)
            self.write("a/metrics.csv", "round,accuracy\n99,0.5\n100,0.5\n")
            self.assertEqual(bar.line(), "[....................]  0/40 rounds")

            self.write("a/metrics.csv", "round,accuracy\n100,0.5\n101,\n102,\n10")
            bar.end(Job((Path("b"),), None))
            for seconds in (60, 90):  # Nothing new arrives in between.
                clock.monotonic.return_value = seconds
                self.assertEqual(bar.line(), "[######..............]  12/40 rounds  0:02:20 left")

    @pytest.mark.slow
    def test_the_bar_counts_a_shared_warmup_once_and_only_what_a_resume_adds(self):
        sweep = {"solver": ".", "set": {"warmup.rounds": 2}, "grid": {"defence": ["mean", "rfa"]}}
        self.write("s.yaml", json.dumps(sweep))
        command = ["sweep", "s.yaml", "--out", "out", "--workers", 1, "--resume", "--set"]
        with mock.patch.object(progress, "BAR_SECONDS", 0.01):
            for rounds, total in [(5, 2 + 3 + 3), (7, 2 + 2)]:
                out = self.succeed(*command, f"rounds={rounds}")
                self.assertEqual(set(re.findall(r"]  \d+/(\d+) rounds", out)), {str(total)})

    @pytest.mark.slow
    def test_a_refused_resume_changes_no_run(self):
        self.write("s.yaml", "solver: .\nseeds: [1, 2]\nset: {rounds: 1}")
        self.succeed("sweep", "s.yaml", "--out", "out", "--workers", 1)
        os.truncate("out/runs/seed-2/metrics.csv", 0)
        before = contents("out")
        resume = ["sweep", "s.yaml", "--out", "out", "--resume", "--set", "rounds=2"]
        self.assert_refused(resume, "seed-2/metrics.csv: has lost rows")
        self.assertEqual(contents("out"), before)

    def test_options_wait_for_the_name_that_the_grid_gives(self):
        self.write(
            "s.yaml",
            "solver: .\nset: {cohort: 9, defence.assumed_attackers: 3}\ngrid: {defence.name: [krum, dnc]}",
        )
        grid = read_sweep("s.yaml")
        defences = [grid.project(cell, None).experiment.defence for cell in grid.cells()]
        self.assertEqual(
            [(each.name, each.assumed_attackers) for each in defences], [("krum", 3), ("dnc", 3)]
        )

    def test_a_bad_cell_stops_it_before_anything_runs(self):
        self.write("s.yaml", "solver: .\ngrid: {cohort: [4, 99]}")
        self.assert_refused(["sweep", "s.yaml"], "s.yaml (99, seed 1)", "cohort is 99")
        self.assert_refused(["sweep", "s.yaml", "--set", "cohort=3"], "varies it")
        self.assertFalse(Path("runs").exists())

    @pytest.mark.once
    @pytest.mark.slow
    def test_every_cell_of_every_shipped_sweep_passes_the_checks(self):
        np.savez("colour.npz", **tiny_arrays(train=2000, side=32, classes=10, channels=3))
        for name in presets.sweep_names():
            solver = read_sweep(name).file.solver
            if solver in ("banking77", "shakespeare"):  # Stand-ins would lack their targets.
                grid = read_sweep(name)
                self.assertTrue([grid.project(cell, None) for cell in grid.cells()])
                continue
            is_colour = solver == "cifar10"
            dataset, data = ("auto", "colour.npz") if is_colour else ("mnist_sample", None)
            grid = read_sweep(name, seeds=[1], settings={"layers.data.dataset": dataset})
            for cell in applicable_cells(grid, data):
                self.assertTrue(prepare(grid.project(cell, data), Engine()).roster.sizes.any())
