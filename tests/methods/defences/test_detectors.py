"""Examples, small enough to check by hand, for the defences that look for attackers."""

import unittest
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe.methods.defences.clustering import DeepSight
from fedcaffe.methods.defences.flare import squared_mmd
from fedcaffe.methods.defences.fldetector import hessian_products
from fedcaffe.methods.defences.kmeans import cluster_count
from fedcaffe.runs.report.summary import auc
from tests.methods.defences.support import aggregate, serve


class ByHand(unittest.TestCase):
    def test_alignins_drops_an_odd_direction_and_odd_signs_and_clips_the_rest(self):
        model = np.array([0, 0, 0, 1], np.float32)
        rows = [[1, 0, 0, 0], [2, 0, 0, 0], [6, 0, 0, 0], [4, 0, 0, 3], [-1, 0, 0, 0]]
        step, weights, state = aggregate("alignins", rows, weights=model)
        # One of five values off the others' lies 2.5 deviations from the median.
        assert_allclose(state["score"], [0, 0, 0, 2.5, 2.5])
        assert_allclose(weights, [1 / 3, 1 / 3, 1 / 9, 0, 0])
        assert_allclose(step, [5 / 3, 0, 0, 0], rtol=1e-6)

    def test_signguard_drops_odd_signs_and_norms_and_clips_the_rest(self):
        usual = np.array([1, 1, 1, -1]) / 2
        rows = [usual, usual, usual, 2 * usual, 4 * usual, 0.05 * usual, -usual, -usual]
        step, weights, _ = aggregate("signguard", rows, {"share": 1})
        assert_allclose(weights, [1 / 4, 1 / 4, 1 / 4, 1 / 8, 0, 0, 0, 0])
        assert_allclose(step, usual)

    def test_multi_metrics_scores_are_the_formula_written_out(self):
        random = np.random.RandomState(0)
        rows, model = random.normal(size=(2, 7, 5)).astype(np.float32)
        rows[0] *= 3
        models, norm = model[0].astype(float) + rows, np.linalg.norm

        def triple(a, b):
            return (1 - a @ b / norm(a) / norm(b)) ** 2, norm(a - b, 1), abs(norm(a) - norm(b))

        x = np.array([np.sum([triple(a, b) for b in models], axis=0) for a in models])
        expected = [row @ np.linalg.inv(np.cov(x.T)) @ row for row in x]
        samples = np.arange(1, 8)
        _, weights, state = aggregate("multi_metrics", rows, weights=model[0], samples=samples)
        assert_allclose(state["score"], expected, rtol=1e-5)
        kept = np.argsort(expected)[:2]
        assert_allclose(weights[kept], samples[kept] / samples[kept].sum())

    def test_the_gap_statistic_counts_clusters(self):
        random = np.random.RandomState(0)
        for centres, expected in (([0], 1), ([0, 10], 2)):
            points = np.resize(centres, 20)[:, None] + random.normal(0, 0.3, (20, 1))
            self.assertEqual(cluster_count(points, 7, 10, random), expected)
        self.assertEqual(cluster_count(np.ones((5, 1)), 7, 10, random), 1)
        self.assertEqual(cluster_count(np.array([[0.0], [0], [0], [1]]), 7, 10, random), 2)

    def test_rflbat_keeps_the_cluster_that_is_least_alike(self):
        honest, sybils = [[1, 0], [0, 1], [-1, 0]], [[20, 20], [21, 20], [20, 21], [21, 21]]
        step, weights, _ = aggregate("rflbat", honest + sybils, {"clusters": 2})
        assert_allclose(weights, [1 / 3] * 3 + [0] * 4)
        assert_allclose(step, [0, 1 / 3], atol=1e-7)

    def test_backfeds_flare_weighs_by_votes(self):
        assert_allclose(squared_mmd(np.zeros((2, 1)), np.ones((2, 1)), 2), 2 - 2 * np.exp(-0.5))
        # The features are the models themselves, at these angles, so each votes for two neighbours.
        angles = np.radians([0, 10, 25, 45, 180])
        rows, probes = np.column_stack([np.cos(angles), np.sin(angles)]), np.ones((2, 1))
        given = {"classes": 2, "root_set": lambda: (probes, np.zeros(2, int))}
        _, weights, state = aggregate("flare", rows, {"variant": "backfed"}, **given)
        assert_array_equal(state["score"], [1, 3, 4, 2, 0])
        assert_allclose(weights, np.exp(state["score"]) / np.exp(state["score"]).sum())

    def test_fldetectors_hessian_is_the_bfgs_recursion(self):
        random = np.random.RandomState(0)
        moves, vectors = random.normal(size=(2, 3, 6))
        changes = moves * np.arange(1, 7)
        matrix = np.eye(6) * (changes[-1] @ moves[-1]) / (moves[-1] @ moves[-1])
        for s, y in zip(moves, changes):
            pushed = matrix @ s
            matrix += np.outer(y, y) / (y @ s) - np.outer(pushed, pushed) / (s @ pushed)
        assert_allclose(hessian_products(moves, changes, vectors), vectors @ matrix)

    def test_fldetector_flags_those_who_do_not_descend_a_loss(self):
        random, state, model = np.random.RandomState(0), {}, np.zeros(6, np.float32)
        optima = random.normal(5, 1, (10, 6))
        for round in range(8):
            rows = 0.1 * (optima - model)
            rows[:3] = random.normal(0, 1, (3, 6))
            step, weights, state = aggregate(
                "fldetector", rows, {"window": 3}, state, weights=model
            )
            self.assertEqual(np.isnan(state["score"]).all(), round < 6)
            model = model + step
        assert_array_equal(weights[:3], 0)
        assert_allclose(step, np.median(rows[3:], axis=0), rtol=1e-6)

    def test_indicator_drops_a_model_that_knows_one_label(self):
        # The second model calls every image class 1. The first goes by which pixel is brighter.
        _, weights, state = aggregate("indicator", [[1, 0, 0, 1], [0, 0, 1, 1]], classes=2)
        assert_allclose(state["score"], [0.5, 1], atol=0.06)
        assert_array_equal(weights, [1, 0])

    def test_flames_noise_on_the_model_ignores_the_server_rate(self):
        rows = np.full((3, 10_000), 0.02)  # A norm of 2.
        for where, deviation in (("step", 0.02), ("model", 0.2)):
            model = serve("flame", rows, {"noise": 0.1, "noise_on": where}, server_rate=0.1).weights
            assert_allclose(model.std(), deviation, rtol=0.03)

    def test_deepsights_cluster_size_decides_whether_a_pair_is_a_cluster(self):
        points = np.array([0, 1, 2, 3, 4, 5, 100, 101.0])
        distances = np.abs(points[:, None] - points)
        self.assertEqual(DeepSight()._together(distances)[6, 7], 1)
        self.assertEqual(DeepSight(cluster_size=5)._together(distances)[6, 7], 0)


class AreaUnderTheCurve(unittest.TestCase):
    def of(self, name, rows, **info):
        participants = [dict(zip(("round", "attacker", "score"), row)) for row in rows]
        return auc(
            SimpleNamespace(settings={"defence.name": name}, info=info, participants=participants)
        )

    def test_it_compares_within_rounds_in_the_defences_own_direction(self):
        rows = [(1, 1, 5), (1, 0, 1), (1, 0, 5), (2, 1, 50), (2, 0, 20), (2, 0, 30)]
        rows += [(2, 0, np.nan), (2, 0, None), (3, 0, 99)]
        self.assertEqual(self.of("krum", rows), 3.5 / 4)
        self.assertEqual(self.of("fltrust", rows), 0.5 / 4)
        self.assertEqual(self.of("mine:Mine", rows, low_is_suspect=True), 0.5 / 4)
        self.assertIsNone(self.of("mean", [(1, 1, None), (1, 0, None)]))
