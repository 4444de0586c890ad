import unittest
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.matrix import gram, sort_columns
from tests.methods.defences.support import aggregate, serve
from tests.methods.quick import DEFENDING
from tests.support import NORMED_BODY, Case, each, final_weights

seeds = st.integers(0, 2**32 - 1)
# An untrained model gives most of Indicator's noise one label, and Lockdown's masks cut any update.
QUIET = {
    "weak_dp": {"sigma": 0},
    "flame": {"noise": 0},
    "indicator": {"threshold": 1},
    "lockdown": {"density": 1, "drop": 0},
    "dp_fedavg": {"noise_multiplier": 1e-30, "bound": 1},
    "lasa": {"sparsity": 0},
}
# The mean has no bound, RFA's needs more steps than its default, and three only reweigh.
UNBOUNDED = {"mean", "rfa", "foolsgold", "robust_lr", "flare"}
# These average all that they admit, whatever its size, and act elsewhere or later.
AVERAGING = {"crfl", "lockdown", "fl_wbc", "indicator", "fldetector", "nnm", "bucketing"}
BOUNDED = sorted(set(DEFENCES) - UNBOUNDED - AVERAGING)
# MARS needs convolutions, and these updates are a linear model's.
LINEAR = sorted(DEFENCES.keys() - {"mars"})


def honest(seed, count=9, size=12):
    return (np.random.RandomState(seed).normal(0.1, 0.1, (count, size))).astype(np.float32)


def served(name, rows, **context):
    return serve(name, rows, QUIET.get(name), classes=4, **context)


class EveryDefence(unittest.TestCase):
    # Fixed seeds, as DeepSight's last clustering meets a tie that goes by place on 1 in 100.
    @each(range(15))
    @pytest.mark.slow
    def test_the_order_of_participants_does_not_matter(self, seed):
        rows, order = honest(seed), np.random.RandomState(seed).permutation(9)
        # Bucketing and CAF draw by place, and CrowdGuard's tied votes go to the first.
        # The authors' FLARE cuts distances at 0, and breaks ties by place.
        options = {**QUIET, "flare": {"variant": "backfed"}}
        for name in sorted(set(LINEAR) - {"bucketing", "caf", "crowdguard"}):
            run = partial(serve, name, options=options.get(name), classes=4)
            one = run(rows, samples=np.arange(1, 10))
            other = run(rows[order], samples=order + 1, ids=order)
            assert_allclose(other.weights, one.weights, atol=1e-6, err_msg=name)
            assert_allclose(
                other.participant_weights, one.participant_weights[order], atol=1e-6, err_msg=name
            )

    @settings(max_examples=10)
    @given(seeds)
    def test_identical_updates_give_that_update(self, seed):
        row = honest(seed)[0]
        for name in set(LINEAR) - {"indicator"}:  # It drops a model that gives all noise one label.
            # To FoolsGold, they are all sybils.
            expected = 0 * row if name in ("foolsgold", "frozen") else row
            assert_allclose(
                served(name, [row] * 9, root=row).weights, expected, atol=1e-6, err_msg=name
            )

    def test_zero_updates_give_no_step(self):
        for name in LINEAR:
            decision = served(name, np.zeros((9, 12)))
            self.assertLess(np.abs(decision.weights).max(), 1e-25, name)
            self.assertTrue(np.isfinite(decision.participant_weights).all(), name)

    @settings(max_examples=10)
    @given(seeds, st.sampled_from([np.nan, np.inf]))
    @pytest.mark.slow
    def test_a_diverged_update_is_as_if_never_sent(self, seed, value):
        rows = honest(seed)
        rows[-1, 3] = value
        for name in LINEAR:
            decision = served(name, rows)
            assert_allclose(
                decision.weights, served(name, rows[:-1]).weights, atol=1e-6, err_msg=name
            )
            self.assertEqual(decision.participant_weights[-1], 0)

    @settings(max_examples=10)
    @given(seeds, st.sampled_from([1e4, 1e30]))
    def test_one_huge_update(self, seed, size):
        rows = honest(seed)
        rows[0] *= size
        for name in LINEAR:
            step = served(name, rows, root=rows[1]).weights
            self.assertTrue(np.isfinite(step).all(), name)
            if name in BOUNDED:
                self.assertLess(np.linalg.norm(step), 1.5, name)


class PapersBounds(unittest.TestCase):
    def attacked(self, seed, size, count=11, attackers=2):
        rows = honest(seed, count)
        rows[:attackers] = np.random.RandomState(seed ^ 1).normal(0, size, (attackers, 12))
        return rows, rows[attackers:]

    @given(seeds, st.floats(0.01, 1e6))
    def test_coordinates_stay_within_the_honest_range(self, seed, size):
        rows, good = self.attacked(seed, size)
        for name in ("median", "trimmed_mean"):
            step = aggregate(name, rows, {} if name == "median" else {"assumed_attackers": 2})[0]
            self.assertTrue(((good.min(0) <= step) & (step <= good.max(0))).all())
        # Bulyan's values are no further from an honest-bracketed median than honest ones are.
        step = aggregate("bulyan", rows, {"assumed_attackers": 2})[0]
        self.assertTrue((np.abs(step - np.median(good, axis=0)) <= 2 * np.ptp(good, axis=0)).all())

    @given(seeds, st.floats(0.01, 1e6))
    def test_krums_choice_is_within_the_honest_diameter_of_an_honest_update(self, seed, size):
        rows, good = self.attacked(seed, size)
        step = aggregate("krum", rows, {"assumed_attackers": 2})[0]
        diameter = np.linalg.norm(good[:, None] - good, axis=2).max()
        self.assertLessEqual(np.linalg.norm(good - step, axis=1).min(), diameter * (7 / 6) ** 0.5)

    @given(seeds, st.floats(0.01, 1e3))
    def test_the_geometric_median_moves_by_at_most_2r_1_minus_rho_over_1_minus_2rho(
        self, seed, size
    ):
        rows, good = self.attacked(seed, size, attackers=4)
        step = aggregate("rfa", rows, {"steps": 500, "tolerance": 0})[0]
        radius = np.linalg.norm(good - good.mean(0), axis=1).max()
        self.assertLessEqual(np.linalg.norm(step - good.mean(0)), 2 * radius * 7 / 3)

    @given(seeds, st.floats(0.01, 1e6))
    def test_clipping_defences_bound_the_step(self, seed, size):
        rows, good = self.attacked(seed, size)
        median = np.median(np.linalg.norm(rows, axis=1))
        bounds = {
            "norm_clip": 3,
            "centered_clip": 1,
            "fltrust": 12**0.5,
            "flame": median,
            "deepsight": median,
        }
        for name, bound in bounds.items():
            self.assertLessEqual(
                np.linalg.norm(served(name, rows).weights), bound * (1 + 1e-6), name
            )

    @given(seeds, st.floats(0.01, 1e6))
    def test_too_few_votes_cannot_move_a_parameter_their_way(self, seed, size):
        rows = np.zeros((9, 12))
        rows[:3] = np.abs(honest(seed, 3)) * size
        self.assertTrue((aggregate("robust_lr", rows)[0] <= 0).all())


class Matrix(unittest.TestCase):
    def test_columns_sort_at_every_cohort_size(self):
        for count in range(1, 40):
            block = np.random.RandomState(count).randint(0, 9, (count, 300)).astype(np.float32)
            np.testing.assert_array_equal(sort_columns(block), np.sort(block, axis=0))

    def test_the_gram_matrix_spans_blocks(self):
        rows = honest(0, 3, 100_000).astype(np.float64)
        assert_allclose(gram(rows), rows @ rows.T)


class InARun(Case):
    @each(DEFENDING)
    def test_it_runs_on_a_net_with_batch_norm(self, name):
        self.project(body=NORMED_BODY)
        run = self.train({**DEFENDING[name], "cohort": 7, "attack.epochs": 1}, rounds=2)
        self.assertTrue(np.isfinite(final_weights(run)).all())
        self.assertTrue((final_weights(run)[-4:] >= 0).all())
        self.assertEqual(any(row["weight"] for row in run.participants[7:]), name != "frozen")

    @each("foolsgold centered_clip indicator fldetector lockdown fl_wbc crfl".split())
    def test_memory_survives_a_resume(self, name):
        self.project(body=NORMED_BODY)
        chosen = {**DEFENDING[name], "noise": 0.001, "cohort": 6, "attack.epochs": 1}
        self.train(chosen, rounds=3, out=name)
        resumed = self.train(chosen, rounds=5, out=name, resume=True)
        self.assert_same_run(resumed, self.train(chosen, rounds=5))

    def test_nobody_holds_the_root_set_and_no_defence_changes_a_draw(self):
        self.project()
        source = self.simulation()[0].source
        everything = np.concatenate([source.root_set, *source.shares])
        self.assertEqual((len(source.root_set), sorted(everything)), (16, list(range(256))))
        drawn = [
            [(row["round"], row["participant"], row["samples"]) for row in run.participants]
            for run in (self.train({"defence.name": name}) for name in ("mean", "fltrust"))
        ]
        self.assertEqual(*drawn)
