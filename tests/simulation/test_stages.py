"""A list as `defence`, and the state that is kept for each participant."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe import InputError, Run
from fedcaffe.config.project import read_project
from fedcaffe.defences import NNM, Bucketing, FoolsGold, Krum, Median, MultiKrum, NormClip
from fedcaffe.simulation.rounds.aggregation import decide
from tests.methods.defences.support import as_matrix, context_for
from tests.support import Case, each, files_in, final_weights

CHECK = ["check", "--solver", "."]


def decided(rows, *defences, **fields):
    updates = as_matrix(rows)
    return decide(updates, context_for(updates, **fields), defences, [{} for _ in defences])


@pytest.mark.once
class ByHand(Case):
    def test_the_rule_sees_only_what_the_filter_keeps(self):
        decision = decided([100, 1, 2, 4, 90], MultiKrum(assumed_attackers=1, keep=3), Median())
        assert_array_equal(decision.step, [2])
        assert_array_equal(decision.participant_weights, [0, 0, 1, 0, 0])
        self.assertEqual(decision.scores.argmax(), 0)

    def test_weights_go_back_through_a_mixture_to_the_participants(self):
        rows = np.random.RandomState(0).normal(size=(11, 5))
        for stage in (NNM(assumed_attackers=2), Bucketing(), NormClip(bound=1)):
            decision = decided(rows, stage, Krum(assumed_attackers=1))
            assert_allclose(decision.participant_weights @ rows, decision.step, atol=1e-6)
            self.assertEqual(decision.scores.shape, (11,))

    def test_a_rule_keeps_its_memory_of_those_that_a_filter_drops(self):
        class Counting(Median):
            def aggregate(self, updates, context, state):
                counts = {f"n@{id}": state[f"n@{id}"] + 1 for id in context.ids}
                return super().aggregate(updates, context, counts)

        updates, counts = as_matrix([100, 1, 2, 3, 4]), {f"n@{id}": 7 for id in range(5)}
        defences = [MultiKrum(assumed_attackers=1), Counting()]
        decision = decide(updates, context_for(updates), defences, [{}, counts])
        self.assertEqual([decision.states[1][key] for key in counts], [7, 8, 8, 8, 8])

    def test_norm_clipping_clips_as_a_stage(self):
        assert_array_equal(decided([5, 7, 1], NormClip(bound=2), Median()).step, [2])

    def test_a_diverged_update_reaches_no_stage(self):
        decision = decided([np.nan, 1, 2, 3, 9], NNM(assumed_attackers=1), Median())
        assert_allclose(decision.step, [2])
        self.assertEqual(decision.participant_weights[0], 0)

    def test_a_rule_that_is_left_too_few_takes_no_step_and_says_so(self):
        twins = [[1, 0], [1, 0], [1, 0], [1, 0], [0, 1]]
        decision = decided(twins, FoolsGold(), Krum(name="krum", assumed_attackers=1))
        self.assertFalse(decision.step.any())
        self.assertIn("too few updates are left for krum", decision.warnings[0])

    def test_a_built_in_defence_runs_on_some_rows_with_the_runs_count_of_attackers(self):
        rows = as_matrix([50, 1, 2, 3, 4, 5, 60, 70])
        context = context_for(rows, samples=np.arange(8), most_strikers=lambda: 2)
        context = replace(context, updates=context.measured(rows))
        for kept in (np.arange(8) > 0, slice(1, None), list(range(1, 8))):
            narrowed = context.only(kept)
            assert_array_equal(narrowed.samples, range(1, 8))
            assert_array_equal(narrowed.updates.norms, rows[1:, 0])
            assert_allclose(MultiKrum().aggregate(rows[kept], narrowed, {})[0], [3])


class InRuns(Case):
    def setUp(self):
        super().setUp()
        self.project()

    @each(["multi_krum", "dnc"])
    def test_a_filter_before_the_mean_is_that_filter(self, name):
        alone, staged = (self.train({"cohort": 7, "defence": d}) for d in (name, [name, "mean"]))
        self.assert_close(final_weights(staged), final_weights(alone), 1e-6)
        self.assertEqual(staged.settings["defence.0.assumed_attackers"], 2)

    def test_filters_with_a_memory_resume_to_the_same_bits(self):
        stages = ["foolsgold", {"name": "fldetector", "window": 1}, "norm_clip", "centered_clip"]
        settings = {"cohort": 6, "cohort_mode": "fixed", "defence": stages}
        self.train(settings, rounds=3, out="run")
        resumed = self.train(solver=None, out="run", resume=True, rounds=6)
        self.assert_same_run(resumed, self.train(settings, rounds=6))

    def test_a_round_writes_its_cohorts_state_alone(self):
        self.train({"defence": "foolsgold"}, rounds=5, out="run")
        before = files_in("run/state")
        run = self.train(solver=None, out="run", resume=True, rounds=6)
        cohort = {row["participant"] for row in run.participants if row["round"] == 6}
        seen = {row["participant"] for row in run.participants if row["round"] > 1}
        after = files_in("run/state")
        self.assertEqual(len(after), len(seen))
        written = {path.name for path in after if after[path] != before.get(path)}
        self.assertEqual(written, {f"defence-{id}-6.npz" for id in cohort})

    def test_a_lost_file_of_state_is_named_before_anything_changes(self):
        self.train({"defence": "foolsgold"}, out="run")
        lost = next(Path("run/state").iterdir())
        lost.unlink()
        before = files_in("run")
        self.assert_refused(["train", "--resume", "--out", "run", "--rounds", 6], lost.name)
        self.assertEqual(files_in("run"), before)

    @pytest.mark.once
    def test_an_entrys_options_are_set_by_its_number(self):
        self.write("two.yaml", "{cohort: 9, defence: [nnm, {name: rfa, steps: 3}]}")
        defences = read_project(".", "two.yaml", {"defence.1.floor": 1}).experiment.defence
        self.assertEqual((defences[1].steps, defences[1].floor), (3, 1))
        for key, message in (("defence.statistics", "which entry"), ("defence.2.name", "0 to 1")):
            with self.assertRaisesRegex(InputError, message):
                read_project(".", "two.yaml", {key: True})

    @each(
        {
            "[]": "is empty",
            "[bucketing, foolsgold]": "merges their updates",
            "[weak_dp, median]": "put it last",
            "[bucketing, krum]": "pass on 4 of 8",
        }.items()
    )
    @pytest.mark.once
    def test_an_order_that_cannot_work_is_refused(self, stages, message):
        self.assert_refused([*CHECK, "--set=cohort=8", f"--set=defence={stages}"], message)

    @pytest.mark.once
    def test_a_stage_that_drops_nobody_draws_a_warning(self):
        simulation, _ = self.simulation({"defence": ["median", "mean"]})
        self.assertIn("median has no effect as a stage", simulation.warnings()[0])

    def test_a_replay_and_a_report_take_a_list(self):
        run = self.train({"save_updates": True, "cohort": 7, "defence": ["fltrust", "median"]})
        self.succeed("replay", run.path, "--out", "again")
        found = Path("again/participants.csv").read_text().splitlines()[1:]
        weights = [row["weight"] for row in Run(run.path).participants if row["round"] > 1]
        assert_allclose([float(line.split(",")[3]) for line in found], weights)
        self.assertIn(
            "fltrust then median", Path(self.succeed("report", run.path).strip()).read_text()
        )
