import json
import os
import re
import shutil
import subprocess
import sys
import unittest
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fedcaffe
from fedcaffe import Run
from fedcaffe.config import presets
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.processes import Child
from fedcaffe.launch.sweeps import progress
from fedcaffe.launch.sweeps.grid import read_sweep
from fedcaffe.launch.sweeps.jobs import Job
from fedcaffe.launch.sweeps.sweep import applicable_cells
from fedcaffe.runs.files import read_table
from fedcaffe.simulation.prepared.setup import prepare
from tests.runs.test_run_folder import contents
from tests.simulation import seam_plugins
from tests.simulation.test_plugins import SETTINGS, write_plugins
from tests.support import ENGINE, ROOT, Case, tiny_arrays, write_project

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
    def test_the_last_warmup_gets_the_idle_cores_and_gives_the_same_bits(self):
        flags = {"solver": ".", "seeds": [1, 2, 3], "workers": 2, "gpu": "none"}
        settings = {"warmup.rounds": 2}
        grid = {"defence.name": ["mean", "median"]}
        with mock.patch.object(Child, "call", autospec=True, side_effect=Child.call) as call:
            runs = fedcaffe.sweep(grid=grid, settings=settings, **flags).runs
        jobs = [each.args[2] for each in call.call_args_list if each.args[1] == "work"]
        shares = [(job.until, job.workers) for job in jobs]
        self.assertEqual(shares, [(2, 1), (2, 1), (2, 2)] + [(None, 1)] * 6)
        self.assert_same_run(runs[-1], self.train({**settings, "defence": "median"}, seed=3))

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
        jobs = {Job((Path(name),)): range(101, 111) for name in "abcd"}
        with mock.patch.object(progress, "time") as clock:
            clock.monotonic.return_value = 0
            bar = progress.Bar(jobs)
            self.write("a/metrics.csv", "round,accuracy\n99,0.5\n100,0.5\n")
            self.assertEqual(bar.line(), "[....................]  0/40 rounds")

            self.write("a/metrics.csv", "round,accuracy\n100,0.5\n101,\n102,\n10")
            bar.end(Job((Path("b"),), workers=2))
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
            is_colour = read_sweep(name).file.solver == "cifar10"
            dataset, data = ("auto", "colour.npz") if is_colour else ("mnist_sample", None)
            grid = read_sweep(name, seeds=[1], settings={"layers.data.dataset": dataset})
            for cell in applicable_cells(grid, data):
                self.assertTrue(prepare(grid.project(cell, data), Engine()).roster.sizes.any())


# A network, process and mount namespace of the test's own. All in it ends with the script.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += [] if getattr(os, "geteuid", int)() == 0 else ["--map-root-user"]


def can_isolate():
    tools = shutil.which("unshare") and shutil.which("ip")
    return tools and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


@unittest.skipUnless(find_spec("ray") and can_isolate(), "needs Ray, and namespaces to keep it in")
class OnRay(Case):
    @pytest.mark.slow
    def test_two_nodes_without_a_shared_disk_lose_one_and_match_a_local_run(self):
        write_project(Path("work"))
        write_plugins("work")
        slow = "\nclass Slow(Damped):\n    def aggregate(self, *given):\n"
        slow += "        __import__('time').sleep(0.1)\n        return super().aggregate(*given)\n"
        self.write("work/mine.py", Path("work/mine.py").read_text() + slow)
        settings = {**SETTINGS, "attack": {}, "defence.name": "mine:Slow", "rounds": 14}
        shutil.copy(seam_plugins.__file__, "work/seams.py")
        seams = json.loads(
            json.dumps(seam_plugins.SETTINGS).replace(seam_plugins.__name__, "seams")
        )
        cases = {"1": {"server_rate": 1}, "2": {"server_rate": 2}, "seams": seams}
        cases["stages"] = {
            "client": "scaffold",
            "defence": ["foolsgold", "bucketing", "mine:Slow"],
            "repair": {"name": "fine_tune", "steps": 4},
            "layers.conv.param": [{"lr_mult": 0}, {"lr_mult": 1}],
        }
        cases["own"] = {"client": {"name": "fedrep", "head_epochs": 1}}
        if ENGINE == "torch":
            shutil.copy(ROOT / "tests/engines/pytorch/user_models.py", "work")
            cases["2"].update(model="user_models:group_norm", normalize="auto", tensorboard=True)
        self.write(
            "work/s.yaml", json.dumps({"solver": ".", "set": settings, "grid": {"case": cases}})
        )
        environment = {
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": str(self.folder),
            # Notice a dead node in seconds, and not in the usual half minute.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [*ISOLATED, sys.executable, "-m", "tests.launch.two_nodes"]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=600
        )
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn("killed a node in the middle of a run", result.stdout)
        with mock.patch("time.sleep"):
            for name, own in cases.items():
                local = self.train({**settings, **own}, "work")
                self.assert_same_run(f"work/out/runs/{name}/seed-1", local)
                for pattern in ("state/*", "repair.csv"):
                    folders = Path(f"work/out/runs/{name}/seed-1"), local.path
                    files = [{p.name: p.read_bytes() for p in f.glob(pattern)} for f in folders]
                    self.assertEqual(*files)
        if ENGINE == "torch":
            self.assertTrue(Path("work/out/runs/2/seed-1/final.pt").is_file())
            self.assertEqual(len(os.listdir("work/out/runs/2/seed-1/tensorboard")), 1)
