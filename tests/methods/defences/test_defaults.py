"""A default that depends on the attack, the cohort, the rate or the net follows the run."""

from unittest import mock

import numpy as np
import pytest

import fedcaffe
from fedcaffe.methods.defences.base import equal_weights
from fedcaffe.methods.defences.indicator import Indicator
from fedcaffe.simulation.rounds.cohort import Hooks, train_cohort
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState
from tests.methods.quick import DEFENDING
from tests.support import Case, each, final_weights


class Defaults(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def defence(self, name, settings=None):
        return self.simulation({"defence": name, **(settings or {})})[0].experiment.defence

    @each("krum multi_krum trimmed_mean bulyan dnc".split())
    def test_assumed_attackers_are_the_most_strikers_in_a_round(self, name):
        for attack, expected in (
            ({"attackers": 2}, 2),
            ({"attackers": 0}, 1),
            ({"attackers": 4, "per_round": 3}, 3),
            ({"attackers": 2, "shots": "single", "interval": 1}, 1),
        ):
            defence = self.defence(
                name, {"layers.data.participants": 20, "cohort": 15, "attack": attack}
            )
            self.assertEqual(defence.assumed_attackers, expected, attack)

    def test_the_value_is_printed_and_recorded_and_holds_four_strikers_off(self):
        flags = "--set=defence=multi_krum", "--set=cohort=11", "--set=attack.attackers=4"
        flags += "--set=attack.sending={name: scale, factor: 5}", "--workers=1", "--out=run"
        self.assertIn("defence.assumed_attackers=4", self.succeed("train", "--solver=.", *flags))
        run = fedcaffe.Run("run")
        self.assertEqual(run.settings["defence.assumed_attackers"], 4)
        self.assertEqual([row["weight"] for row in run.participants if row["attacker"]], [0] * 12)

    def test_more_strikers_than_a_rule_allows_are_refused(self):
        check = ["check", "--solver=.", "--set=defence=bulyan", "--set=cohort=7"]
        self.assert_refused(check, "at least 11", "defence.assumed_attackers=2")

    def test_the_cohort_the_rate_and_the_length(self):
        self.assertEqual(
            [self.defence("robust_lr", {"cohort": n}).threshold for n in (5, 11)], [2, 5]
        )
        self.assertEqual(self.defence("fl_wbc").scale, pytest.approx(0.004 / 0.05))
        self.assertEqual(self.defence("lockdown", {"cohort_mode": "fixed", "rounds": 9}).horizon, 8)

    @each(["fldetector", "lockdown"])
    @pytest.mark.once
    def test_drawn_cohorts_are_refused_and_not_applicable_in_a_table(self, name):
        self.assert_refused(["check", "--solver=.", f"--set=defence={name}"], "cohort_mode: fixed")
        grid = f"defence: {{mean: {{}}, own: {{defence: {name}}}}}"
        grid += ", attack: {none: {attack.attackers: 0}, plain: {}}"
        self.write("t.yaml", f"solver: .\nseeds: [1]\nset: {{rounds: 2}}\ngrid: {{{grid}}}")
        out = self.succeed("rank", "t.yaml", "--workers", 1, "--out", "out")
        self.assertIn("same participants in every round: own.", " ".join(out.split()))
        self.assertIn("Not applicable", (self.folder / "out/table.md").read_text(encoding="utf-8"))

    def test_mars_refuses_a_net_without_batch_norm(self):
        self.assert_refused(["check", "--solver=.", "--set=defence=mars"], "followed by BatchNorm")

    def first_defended_round(self, settings):
        simulation, engine = self.simulation(settings)
        before = run_round(simulation, engine, ServerState.first(simulation)).state
        return simulation, engine, before

    @each([0.05, 0.005])
    def test_a_clipping_bound_follows_the_honest_updates(self, rate):
        scaled = {"attack.sending": {"name": "scale", "factor": 1000}, "solver.base_lr": rate}
        simulation, engine, before = self.first_defended_round({"defence": "norm_clip", **scaled})
        outcome = run_round(simulation, engine, before)
        norms, striking = np.linalg.norm(outcome.sent.updates, axis=1), outcome.sent.striking
        clipped = 4 * outcome.decision.participant_weights[striking] * norms[striking]
        tasks = [simulation.roster.honest_task(2, id) for id in outcome.sent.ids.tolist()]
        honest = np.linalg.norm(engine.train(before.weights, tasks).updates, axis=1)
        np.testing.assert_allclose(clipped, np.median(honest), rtol=1e-4)

    def test_crfl_bounds_the_model_at_its_norm_and_bounded_sending_is_not_misled(self):
        settings = {"defence": {"name": "crfl", "votes": None}, "attack.sending": "bounded"}
        simulation, engine, before = self.first_defended_round(settings)
        after = run_round(simulation, engine, before).state
        self.assert_close(*(np.linalg.norm(state.weights) for state in (after, before)), 0.03)
        sent = train_cohort(
            *self.first_defended_round({**settings, "defence.bound": 50}), Hooks()
        ).sent
        norms = np.linalg.norm(sent.updates, axis=1)
        np.testing.assert_allclose(norms[sent.striking], np.median(norms[~sent.striking]), 1e-5)

    @each([("sgd", 0.1), ("adam", 0.01)])
    def test_flames_noise_is_whole_at_any_server_rate(self, optimizer, rate):
        settings = {"server_optimizer": optimizer, "server_rate": rate, "rounds": 2}
        quiet, noisy = (
            self.train({**settings, "defence": {"name": "flame", "noise": noise}})
            for noise in (0, 0.1)
        )
        median = np.median([row["update_norm"] for row in noisy.participants[-4:]])
        self.assert_close(np.std(final_weights(noisy) - final_weights(quiet)), 0.1 * median, 0.15)

    def test_neurotoxin_has_a_mask_where_the_last_step_is_zero(self):
        training = {"name": "neurotoxin", "share": 0.25, "ranks": "last_step"}
        simulation, engine = self.simulation({"attack.training": training, "warmup.rounds": 0})
        sent = train_cohort(simulation, engine, ServerState.first(simulation), Hooks()).sent
        np.testing.assert_allclose((sent.updates[sent.striking] == 0).mean(axis=1), 0.25, atol=0.01)

    def test_a_run_in_which_indicator_drops_most_of_every_cohort_stops_and_says_why(self):
        deep = {"name": "indicator", "images": 8, "epochs": 30, "rate": 0.05, "threshold": 0.01}
        with self.assertRaisesRegex(fedcaffe.RunError, "dropped most honest .* each of 3 rounds"):
            self.train({"defence": deep, "rounds": 6})

    def train_dropping(self, counts):
        """Train under an Indicator that drops so many of ten honest participants in each round."""

        def aggregate(defence, updates, context, state):
            scores = np.arange(10) < counts[context.round - 1]
            weights = equal_weights(~scores, 10)
            return weights @ updates, weights, {"score": scores.astype(float)}

        settings = {"layers.data.participants": 10, "cohort": 10, "attack.attackers": 0}
        settings.update({"warmup.rounds": 0, "rounds": len(counts), **DEFENDING["indicator"]})
        with mock.patch.object(Indicator, "aggregate", aggregate):
            return self.train(settings)

    def test_a_run_goes_on_if_indicator_drops_over_half_only_at_first(self):
        run = self.train_dropping([6, 7, 6, 6, 6, 3])
        assert len((run.path / "defence.csv").read_text().splitlines()) == 1 + 6

    def test_a_run_stops_early_if_indicator_drops_over_three_quarters_from_the_start(self):
        with self.assertRaisesRegex(fedcaffe.RunError, "round 3: .* each of 3 rounds"):
            self.train_dropping([8] * 5)

    def test_a_run_stops_once_indicator_has_dropped_over_half_for_ten_rounds(self):
        with self.assertRaisesRegex(fedcaffe.RunError, "round 11: .* each of 10 rounds"):
            self.train_dropping([2] + [6] * 11)
