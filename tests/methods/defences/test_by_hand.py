"""An example for each defence that is small enough to check by hand."""

import unittest

import numpy as np
from numpy.testing import assert_allclose

from fedcaffe import InputError
from tests.methods.defences.support import aggregate, serve

FIVE = [0, 1, 3, 7, 100]


class ByHand(unittest.TestCase):
    def check(self, result, step, weights):
        assert_allclose(result[0], np.atleast_1d(step), rtol=1e-5, atol=1e-6)
        assert_allclose(result[1], weights, rtol=1e-5, atol=1e-6)

    def test_mean(self):
        self.check(aggregate("mean", [0, 4], samples=np.array([3, 1])), 2, [0.5, 0.5])
        self.check(
            aggregate("mean", [0, 4], {"weighted": True}, samples=np.array([3, 1])), 1, [0.75, 0.25]
        )

    def test_median(self):
        self.check(aggregate("median", FIVE), 3, [0, 0, 1, 0, 0])
        self.check(aggregate("median", [[0, 9], [1, 5], [3, 1], [7, 0]]), [2, 3], [0, 0.5, 0.5, 0])

    def test_trimmed_mean(self):
        self.check(aggregate("trimmed_mean", FIVE), 11 / 3, [0, 1 / 3, 1 / 3, 1 / 3, 0])

    def test_krum(self):
        result = aggregate("krum", FIVE)
        self.check(result, 1, [0, 1, 0, 0, 0])
        assert_allclose(result[2]["score"], [1 + 9, 1 + 4, 4 + 9, 16 + 36, 93**2 + 97**2])

    def test_multi_krum(self):
        self.check(aggregate("multi_krum", FIVE), 11 / 4, [0.25, 0.25, 0.25, 0.25, 0])
        self.check(aggregate("multi_krum", FIVE, {"keep": 2}), 0.5, [0.5, 0.5, 0, 0, 0])

    def test_bulyan(self):
        # Krum picks 3, 7, 1, 12 and 0 in turn. The three nearest their median 3 are 0, 1 and 3.
        result = aggregate("bulyan", [0, 1, 3, 7, 12, 50, 1000])
        self.check(result, 4 / 3, [1 / 3, 1 / 3, 1 / 3, 0, 0, 0, 0])

    def test_impossible_settings_name_their_bound(self):
        refusals = [
            ("bulyan", {}, r"at least 7 \(n >= 4f \+ 3\), not 5"),
            ("krum", {"assumed_attackers": 2}, r"at least 7 \(n >= 2f \+ 3\)"),
            ("multi_krum", {"keep": 6}, "n >= keep"),
            ("trimmed_mean", {"assumed_attackers": 3}, "n > 2f"),
            ("robust_lr", {"threshold": 6}, "n >= threshold"),
            ("dnc", {"assumed_attackers": 5}, "n > c f"),
        ]
        for name, options, message in refusals:
            self.assertRaisesRegex(InputError, message, aggregate, name, FIVE, options)

    def test_rfa(self):
        # From the mean 4, the distances are 4, 2 and 6.
        self.check(aggregate("rfa", [0, 2, 10], {"steps": 1}), 32 / 11, np.array([3, 6, 2]) / 11)
        heavy = aggregate("rfa", [0, 2, 10], {"steps": 200}, samples=np.array([1, 1, 5]))
        assert_allclose(heavy[0], 10, rtol=1e-4)

    def test_norm_clip(self):
        self.check(aggregate("norm_clip", [[6, 8], [0, 1]], {"bound": 5}), [1.5, 2.5], [0.25, 0.5])

    def test_weak_dp(self):
        step = aggregate(
            "weak_dp", np.ones((2, 40_001)), {"bound": 100, "sigma": 0.1}, statistics=1
        )[0]
        assert_allclose([step[:-1].mean(), step[:-1].std()], [0.5, 0.1], rtol=0.02)
        self.assertEqual(step[-1], 0.5)

    def test_centered_clip_remembers_its_centre(self):
        first = aggregate("centered_clip", [1, 10], {"radius": 2})
        self.check(first, 1.5, [0.5, 0.1])
        assert_allclose(aggregate("centered_clip", [1, 10], {"radius": 2}, first[2])[0], 2.25)

    def test_robust_lr(self):
        rows = [[1, 3], [2, 3], [3, -3]]
        self.check(aggregate("robust_lr", rows, {"threshold": 2}), [2, -1], [1 / 3] * 3)

    def test_fltrust(self):
        # Cosines 1, 0.6 and -1; the root update's norm is 2.
        result = aggregate("fltrust", [[10, 0], [3, 4], [-1, 0]], root=[2, 0])
        self.check(result, [(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6], [0.2 / 1.6, 0.24 / 1.6, 0])

    def test_foolsgold_gives_sybils_no_weight(self):
        rows = [[1, 0, 0], [2, 0, 0], [0, 3, 0], [0, 0, 6]]
        self.check(aggregate("foolsgold", rows), [0, 0.75, 1.5], [0, 0, 0.25, 0.25])
        rates = {"base_lr": 0.1, "weight_decay": 0.5, "server_rate": 2, "weights": np.ones(3, "f")}
        expected = 1 - 0.1 * (2 * -np.array([0, 0.75, 1.5]) + 0.5)
        served = serve("foolsgold", rows, {"source": "gradients"}, **rates)
        assert_allclose(served.weights, expected, rtol=1e-6)

    def test_foolsgold_pardons_and_remembers(self):
        # The third has cosine 0.6 with each sybil: pardoned to 0.36, so ln(0.64 / 0.36) + 0.5 > 1.
        rows = [[1, 0, 0], [1, 0, 0], [3, 4, 0], [0, 0, 1]]
        assert_allclose(aggregate("foolsgold", rows)[1], [0, 0, 0.25, 0.25])
        assert_allclose(
            aggregate("foolsgold", [[1, 0, 0], [1, 3**0.5, 0], [0, 0, 1]])[1] * 3,
            [0.5, 0.5, 1],
            rtol=1e-5,
        )
        state = aggregate("foolsgold", [[1, 0], [0, 1]], ids=np.array([8, 3]))[2]
        step, weights, _ = aggregate(
            "foolsgold",
            [[1, 0], [0, 1]],
            state=state,
            ids=np.array([3, 8]),
            weight_decay=1,
            weights=np.ones(2, "f"),
        )
        self.assertFalse(step.any() or weights.any())

    def test_flame(self):
        # Three models point along x and two elsewhere. The median norm is 4.
        rows = [[2, 0], [4, 0], [8, 0], [0, 3], [-9, 0]]
        self.check(aggregate("flame", rows, {"noise": 0}), [10 / 3, 0], [1 / 3, 1 / 3, 1 / 6, 0, 0])
        noisy = aggregate("flame", np.full((3, 40_000), 0.01), {"noise": 0.5})[0]
        assert_allclose(noisy.std(), 0.5 * 2, rtol=0.02)

    def test_dnc(self):
        result = aggregate("dnc", [[0, 0], [1, 0], [2, 0], [9, 0]])
        self.check(result, [1, 0], [1 / 3, 1 / 3, 1 / 3, 0])
        assert_allclose(result[2]["score"], [9, 4, 1, 36])

    def test_deepsight_drops_models_that_moved_one_output_only(self):
        honest, poisoned = np.tile([0.1, -0.1], 4), np.array([0, 0, 0, 0, 0.2, 0.2, 0, 0])
        result = aggregate("deepsight", [honest] * 4 + [poisoned] * 2, classes=4)
        self.check(result, honest, [0.25] * 4 + [0, 0])
        self.assertEqual(result[2]["score"].tolist(), [4, 4, 4, 4, 1, 1])


class Server(unittest.TestCase):
    def test_model_replacement(self):
        assert_allclose(serve("mean", [100 * 1] + [0] * 9, server_rate=0.1).weights, 1, rtol=1e-6)

    def test_a_variance_is_floored_with_a_warning(self):
        rows = [[0, 100 * (0.8 - 1)]] + [[0, 0]] * 9
        decision = serve("mean", rows, statistics=1, weights=np.array([0, 1], "f"))
        self.assertEqual(decision.weights[1], 0)
        self.assertIn("floored, in bn", decision.warnings[0])

    def test_statistics_are_averaged_and_left_out_of_distances(self):
        rows = [[0, 50], [1, 1000], [3, 60], [7, 70], [100, 80]]
        assert_allclose(aggregate("krum", rows, statistics=1)[0], [1, 1000])
        assert_allclose(aggregate("krum", rows, statistics=1, compared=slice(None))[0], [3, 60])

    def test_clip_and_noise_go_around_any_defence(self):
        decision = serve("multi_krum", FIVE, {"keep": 5}, clip=2)
        assert_allclose(decision.weights, 7 / 5)
        assert_allclose(decision.update_norms, FIVE)
        assert_allclose(decision.participant_weights * 5, [1, 1, 2 / 3, 2 / 7, 0.02])
        noisy = serve("median", np.zeros((3, 40_000)), noise=0.3, server_rate=0.1).weights
        assert_allclose(noisy.std(), 0.3, rtol=0.02)

    def test_who_is_stopped(self):
        self.assertEqual(serve("norm_clip", [1, 1, 1, 100]).stopped.tolist(), [0, 0, 0, 1])
        self.assertFalse(
            serve("mean", [1, 1], {"weighted": True}, samples=np.array([1, 99])).stopped.any()
        )
        self.assertTrue(serve("fltrust", [-1, -2]).stopped.all())

    def test_a_diverged_update_is_left_out_and_too_few_take_no_step(self):
        decision = serve("krum", [np.nan, 5, 6, 8, 12, 100], ids=np.arange(10, 16))
        self.assertEqual((decision.weights[0], decision.participant_weights.argmax()), (6, 2))
        self.assertIn("participant 10 diverged", decision.warnings[0])
        decision = serve("krum", [np.inf, 5, 6, 8, 12])
        self.assertEqual(decision.weights[0], 0)
        self.assertIn("takes no step", decision.warnings[1])
