"""`on_round`, `evaluate`, `sweep`, frames and TensorBoard."""

import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fedcaffe
from fedcaffe.engines import availability
from fedcaffe.runs.writer import RunWriter
from tests.simulation.seam_plugins import SETTINGS as SEAMS
from tests.support import Case, final_weights, tiny_arrays

ALONE = {"workers": 1, "gpu": "none"}


def norm_from_round_2(round):
    return {"norm": np.linalg.norm(round.weights)} if round.number >= 2 else None


class OnRound(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def test_it_sees_the_row_and_the_model_and_changes_no_result(self):
        data, seen = np.load("data.npz"), []

        def own_accuracy(round):
            seen.append(round.metrics)
            logits = round.network.logits(round.weights, data["x_test"] / 255)
            self.assertRaises(ValueError, round.weights.fill, 0)
            return {"accuracy_percent": 100 * np.mean(logits.argmax(1) == data["y_test"])}

        run = self.train(on_round=own_accuracy)
        np.testing.assert_array_equal(final_weights(run), final_weights(self.train()))
        self.assertEqual([row["round"] for row in seen], [1, 2, 3, 4])
        for row in run.metrics:
            self.assertAlmostEqual(row["accuracy_percent"], 100 * row["accuracy"], 4)

    def test_a_late_column_survives_a_resume_with_and_without_the_function(self):
        whole = self.train(on_round=norm_from_round_2)
        self.assertEqual([row["norm"] is None for row in whole.metrics], [True] + [False] * 3)
        self.train(on_round=norm_from_round_2, rounds=3, out="run")
        self.assert_same_run(self.train(on_round=norm_from_round_2, out="run", resume=True), whole)
        longer = self.train(out="run", resume=True, rounds=5)
        self.assertEqual(
            [row["norm"] for row in longer.metrics[3:]], [whole.metrics[3]["norm"], None]
        )

    def test_a_crash_between_a_new_column_and_its_checkpoint(self):
        self.train(rounds=1, out="run")
        with mock.patch.object(RunWriter, "checkpoint", side_effect=KeyboardInterrupt):
            flags = {"on_round": norm_from_round_2, "out": "run", "resume": True}
            self.assertRaises(KeyboardInterrupt, self.train, **flags)
        self.assertIn("norm", Path("run/metrics.csv").read_text())
        self.assert_same_run(self.train(out="run", resume=True), self.train())

    def test_a_stopped_run_is_the_shorter_run_and_can_go_on(self):
        rarely = {"evaluation.every": 10}
        run = self.train(rarely, on_round=lambda r: r.stop() if r.number == 2 else None, out="run")
        self.assertTrue(run.finished)
        self.assertEqual(run.settings["rounds"], 2)
        self.assert_same_run(run, self.train(rarely, rounds=2))
        longer = self.train(rarely, out="run", resume=True)
        np.testing.assert_array_equal(final_weights(longer), final_weights(self.train()))

    @pytest.mark.slow
    def test_wrong_answers_are_named(self):
        for answer, fragment in [
            (True, r"round.stop\(\) ends a run"),
            ({"accuracy": 1}, "a column 'accuracy' of its own"),
            ({"attack_success_9": 1}, "of its own"),
            ({"=SUM(A1)": 1}, "no column name"),
            ({"note": "fine"}, "'note' is 'fine'"),
            ({"many": np.ones(2)}, "dict of numbers"),
        ]:
            with self.assertRaisesRegex(fedcaffe.InputError, fragment):
                self.train(on_round=lambda round, answer=answer: answer)
        self.assertRaisesRegex(fedcaffe.InputError, "a function", self.train, on_round="print")


class Evaluate(Case):
    def assert_scores(self, scores, row):
        self.assertEqual(list(scores), [key for key in row if key not in ("round", "seconds")])
        for key, value in scores.items():
            self.assertEqual(value and float(f"{value:.7g}"), row[key], key)

    def test_a_runs_own_scores_come_again_with_a_trigger_that_it_learned_too(self):
        self.project()
        for settings in ({}, SEAMS):
            run = self.train(settings)
            self.assert_scores(fedcaffe.evaluate(run, **ALONE), run.metrics[-1])
        self.assertIn(f"{run.metrics[-1]['loss']:.4f}", self.succeed("evaluate", run.path))

    def test_another_trigger_and_an_earlier_model(self):
        self.project()
        other = {"layers.poison": {"target": 1, "trigger": {"name": "patch", "size": [2, 2]}}}
        expected = self.train({**other, "attack.attackers": 0, "rounds": 2}).metrics[-1]
        run = self.train({"attack.attackers": 0, "save_rounds": [2]})
        flags = {"weights": run.path / "round_2.caffemodel", "settings": other, **ALONE}
        self.assert_scores(fedcaffe.evaluate(run.path, **flags), expected)
        self.assert_scores(fedcaffe.evaluate(solver="solver.prototxt", **flags), expected)

    def test_another_test_set_too_small_for_the_federation(self):
        self.project()
        run, arrays = self.train(), tiny_arrays()
        halves = []
        for rows in (slice(30), slice(30, 60)):
            np.savez(
                "half.npz",
                **{
                    key: values[rows][: 30 if "test" in key else 2]
                    for key, values in arrays.items()
                },
            )
            halves.append(fedcaffe.evaluate(run, data="half.npz", **ALONE)["loss"])
        self.assertNotEqual(*halves)
        self.assertAlmostEqual(np.mean(halves), run.metrics[-1]["loss"], 5)

    def test_refusals(self):
        self.project()
        run = self.train({"rounds": 2}).path
        self.assert_refused(["evaluate", run, "--set", "defence=krum"], "changes no score")
        self.assert_refused(["evaluate", run, "--set", "layers.data.alpha=1"], "changes no score")
        self.assert_refused(["evaluate", run, "--solver", "demo"], "give a run, or --solver")
        self.assert_refused(["evaluate", "--solver", "demo"], "or --weights")
        self.assert_refused(["evaluate", run, "--weights", "lost.pt"], "lost.pt is not there")
        (run / "final.caffemodel").unlink()
        self.assert_refused(["evaluate", run], "is unfinished")


class Tables(Case):
    @pytest.mark.once
    @pytest.mark.slow
    def test_a_sweep_without_a_file(self):
        self.project()
        grid = {"defence": ["mean", "median"]}
        flags = {"solver": "solver.prototxt", "settings": {"rounds": 2}, **ALONE}
        sweep = fedcaffe.sweep(grid=grid, seeds=range(1, 3), **flags)
        summary = fedcaffe.Sweep("runs/sweep").frame()
        self.assertEqual(summary[["defence", "seed"]].values.tolist()[-1], ["median", 2])
        self.assertEqual(len(sweep.frame("results")), 8)
        self.assert_same_run(
            sweep.runs[-1], self.train({"defence": "median", "seed": 2, "rounds": 2})
        )
        self.assertRaisesRegex(fedcaffe.InputError, "did you mean 'results'", sweep.frame, "result")

    def test_frames_have_numbers_with_gaps_and_an_empty_one_its_columns(self):
        self.project()
        run = self.train({"evaluation.every": 2, "attack.attackers": 0})
        frame = run.frame()
        self.assertEqual(frame["accuracy"].isna().tolist(), [True, False, True, False])
        self.assertEqual(frame["accuracy"].iloc[-1], run.metrics[-1]["accuracy"])
        self.assertEqual(run.frame("participants.csv")["score"].dtype, float)
        Path(run.path / "warnings.csv").write_text("round,warning\n")
        self.assertEqual(list(run.frame("warnings")), ["round", "warning"])

    @unittest.skipUnless(availability.has("tensorboard"), "TensorBoard is not installed")
    def test_tensorboard_has_each_round_once(self):
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
        from tensorboard.util.tensor_util import make_ndarray

        self.project()
        self.train(rounds=1, out="run")
        for rounds in (2, 4):
            flags = {"on_round": norm_from_round_2, "out": "run", "resume": True}
            run = self.train({"tensorboard": True}, rounds=rounds, **flags)
        events = EventAccumulator("run/tensorboard").Reload()
        for name in ("accuracy", "norm"):
            found = [(each.step, make_ndarray(each.tensor_proto)) for each in events.Tensors(name)]
            rows = [(row["round"], row[name]) for row in run.metrics if row[name] is not None]
            self.assert_close(found, rows, 1e-6)

    def test_tensorboard_is_refused_where_it_is_missing(self):
        with mock.patch.object(availability, "has", lambda name: name != "tensorboard"):
            flags = "--solver", "demo", "--set", "tensorboard=true"
            self.assert_refused(["train", *flags], "pip install tensorboard")
