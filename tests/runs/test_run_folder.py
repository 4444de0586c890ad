import csv
import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fedcaffe import InputError, Run
from fedcaffe.runs.files import locked, read_table
from tests.support import NORMED_BODY, Case, python, tiny_arrays

TRAIN = ["train", "--solver", "solver.prototxt", "--workers", 1, "--out", "run"]


class RunFolders(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def test_nothing_is_overwritten(self):
        self.succeed(*TRAIN)
        self.assert_refused(TRAIN, "holds a run already", "--resume")
        self.assert_refused([*TRAIN[:-1], ".", "--resume"], "is not empty")
        self.assert_refused([*TRAIN[:-1], "data.npz"], "data.npz")
        first, second = self.train(), self.train(rounds=2)
        self.assertEqual(second.path.name, f"{first.path.name}-2")
        self.assertEqual(self.train(resume=True).path, second.path)

    def test_two_runs_cannot_write_one_folder(self):
        with locked(Path("run")):
            self.assert_refused([*TRAIN, "--resume"], "another process is writing there")

    def test_a_resume_names_what_changed_and_allows_more_rounds(self):
        self.succeed(*TRAIN, "--rounds", 2)
        resume = [*TRAIN, "--resume"]
        self.assert_refused([*resume, "--seed", 2], "seed was 1 and is now 2")
        self.assert_refused(
            [*resume, "--set", "layers.data.alpha=3"], "layers.data.alpha was 2.0 and is now 3.0"
        )
        self.assert_refused(
            [*resume, "--set", "layers.pool.pooling_param.pool=AVE"], "layers.pool was"
        )
        self.assert_refused([*resume, "--rounds", 1], "has run 2 rounds")
        np.savez("other.npz", **tiny_arrays(test=61))
        self.assert_refused([*resume, "--data", "other.npz"], "data checksums")
        self.succeed("train", "--resume", "--out", "run", "--rounds", 4, "--workers", 1)
        self.assert_same_run("run", self.train())
        self.assertEqual(Run("run").settings["rounds"], 4)

    def test_a_full_disk_keeps_the_last_checkpoint(self):
        self.succeed(*TRAIN, "--rounds", 2)
        before = Path("run/checkpoint.npz").read_bytes()

        def full(stream, **arrays):
            stream.write(b"PK")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with mock.patch.object(np, "savez", full):
            status, _, errors = self.command(*TRAIN, "--resume")
        self.assertEqual(status, 1)
        self.assertRegex(errors, "round 3: .*No space left")
        self.assertEqual(Path("run/checkpoint.npz").read_bytes(), before)
        self.succeed(*TRAIN, "--resume")
        self.assert_same_run("run", self.train())

    @pytest.mark.slow
    def test_fifty_kills_change_nothing_and_leave_no_process(self):
        self.project(
            body=NORMED_BODY,
            experiment=Path("experiment.yaml").read_text() + "defence: foolsgold\nnoise: 0.001",
        )
        result = python("-m", "tests.runs.kill_and_resume", env={"TMPDIR": str(self.folder)})
        self.assertEqual(result.returncode, 0, result.stderr)
        kills = json.loads(result.stdout)
        self.assertEqual(len(kills), 50)
        for kind, status in kills:
            self.assertEqual(status, 1 if kind in ("worker", "Ctrl-C with workers") else -9, kind)
        self.assertIn("a worker process died (SIGKILL)", Path("log").read_text())
        rounds = len(Run("killed").metrics) + 2
        self.assertGreater(rounds, 25)
        self.assert_same_run(
            self.train(rounds=rounds, out="killed", resume=True), self.train(rounds=rounds)
        )


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}


def resave(path, delimiter=";", decimal=",", line_end="\r\n", start="\ufeff", tail=""):
    """As a spreadsheet would."""
    rows = list(csv.reader(Path(path).read_text().splitlines()))
    with open(path, "w", encoding="utf-8", newline="") as stream:
        stream.write(start)
        writer = csv.writer(stream, delimiter=delimiter, lineterminator=line_end)
        writer.writerows([[cell.replace(".", decimal) for cell in row] for row in rows])
        stream.write(tail)


def cut(path, count):
    os.truncate(path, Path(path).stat().st_size - count)


def drop_last_row(path):
    cut(path, len(Path(path).read_text().splitlines()[-1]) + 1)


class ChangedFolders(Case):
    RESUME = ["train", "--resume", "--out", "run", "--rounds", 4, "--workers", 1]

    def setUp(self):
        super().setUp()
        self.project()
        self.train({"save_updates": True}, rounds=3, out="original")
        self.restore()

    def restore(self):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("original", "run")

    def shorten_the_weights(self):
        stored = dict(np.load("run/checkpoint.npz"))
        np.savez("run/checkpoint.npz", **{**stored, "weights": stored["weights"][:-1]})

    def test_a_refused_resume_names_the_cause_and_touches_nothing(self):
        damages = {
            "defence.name was 'mean' and is now 'median'": lambda: self.edit(
                "run/experiment.yaml",
                "name: mean\n  statistics: false\n  weighted: false",
                "name: median",
            ),
            "solver.base_lr was": lambda: self.edit("run/solver.prototxt", "0.05", "0.06"),
            "layers.pool was": lambda: self.edit("run/train_val.prototxt", "MAX", "AVE"),
            "metrics.csv: has lost rows": lambda: drop_last_row("run/metrics.csv"),
            "defence.csv: is missing": lambda: os.remove("run/defence.csv"),
            "participants.csv: was cut short or changed": lambda: self.edit(
                "run/participants.csv", ",0.25,", ",0.26,"
            ),
            "299 float32 weights": self.shorten_the_weights,
            "checkpoint.npz: cut off": lambda: cut("run/checkpoint.npz", 100),
            "has lost its checkpoint.npz": lambda: os.remove("run/checkpoint.npz"),
        }
        for cause, damage in damages.items():
            with self.subTest(cause):
                self.restore()
                damage()
                before = contents("run")
                self.assert_refused(self.RESUME, cause)
                self.assertEqual(contents("run"), before)

    def test_more_rounds_that_fail_lose_no_model(self):
        model = Path("run/final.caffemodel").read_bytes()
        with mock.patch("fedcaffe.launch.driver.run_round", side_effect=OSError("no space")):
            self.assertEqual(self.command(*self.RESUME)[0], 1)
        self.assertEqual(Path("run/final.caffemodel").read_bytes(), model)
        self.assertFalse(Run("run").finished)
        self.assert_refused(["export", "run", "model.pt"], "unfinished")
        with mock.patch("fedcaffe.launch.driver.finish", side_effect=OSError("no space")):
            self.assertEqual(self.command(*self.RESUME)[0], 1)
        self.assertEqual(Path("run/earlier_final.caffemodel").read_bytes(), model)
        self.assertFalse(Run("run").finished)
        self.succeed(*self.RESUME)
        self.assertEqual([path.name for path in Path("run").glob("*final*")], ["final.caffemodel"])

    def test_tables_that_a_spreadsheet_saved_read_and_resume_the_same(self):
        whole = self.train({"save_updates": True})
        for style in (
            {},
            {"start": "sep=;\r\n"},
            {"decimal": ".", "line_end": "\n", "start": ""},
            {"delimiter": ",", "decimal": ".", "tail": ",,,\r\n"},
            {"delimiter": "\t", "line_end": "\r"},
        ):
            self.restore()
            for name in ("metrics", "participants", "defence"):
                resave(f"run/{name}.csv", **style)
                self.assertEqual(Run("run").table(name), Run("original").table(name))
            self.succeed(*self.RESUME)
            self.assert_same_run("run", whole)

    def test_a_damaged_table_is_not_reported_on(self):
        damages = {
            "row 4 has": lambda: cut("run/metrics.csv", 12),
            "has lost rows": lambda: drop_last_row("run/participants.csv"),
            "is empty": lambda: os.truncate("run/metrics.csv", 0),
            "no table 'defence'": lambda: os.remove("run/defence.csv"),
            "'25%' as its weight": lambda: self.edit("run/participants.csv", ",0.25,", ",25%,"),
            "as its accuracy": lambda: self.edit("run/metrics.csv", "\n3,", "\n3,10"),
            "not UTF-8": lambda: Path("run/metrics.csv").write_text("round", encoding="utf-16"),
        }
        for cause, damage in damages.items():
            self.restore()
            damage()
            self.assert_refused(["report", "run"], cause)

    def test_half_a_row_after_the_checkpoint_is_passed_over(self):
        with open("run/metrics.csv", "a") as table:
            table.write("4,0.5")
        self.assertEqual(Run("run").metrics, Run("original").metrics)

    def test_a_table_is_found_by_its_file_name_and_a_wrong_name_is_an_error(self):
        self.assertEqual(len(Run("run").table("defence.csv")), 3)
        with self.assertRaisesRegex(InputError, "did you mean 'defence'"):
            Run("run").table("defense")

    def test_cut_off_or_lost_updates_are_refused(self):
        cut("run/updates/round_3.npz", 50)
        self.assert_refused(["replay", "run"], "round_3.npz: cut off")
        self.restore()
        os.remove("run/updates/round_2.npz")
        self.assert_refused(["replay", "run", "--set", "defence=foolsgold"], "lost round_2.npz")

    def test_a_defence_without_a_memory_replays_the_rounds_that_are_left(self):
        os.remove("run/updates/round_2.npz")
        forgetful = "defence={name: foolsgold, memory: false}"
        self.succeed("replay", "run", "--set", forgetful, "--out", "replayed")
        rounds = [row["round"] for row in read_table(Path("replayed/defence.csv"))]
        self.assertEqual(rounds, [3])  # Round 1 is the warm-up.
