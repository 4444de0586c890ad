"""Forged updates, on examples that can be checked by hand, and against their papers' bounds."""

import unittest
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe.methods.attacks.sending import SENDINGS
from fedcaffe.methods.defences import DEFENCES
from tests.methods.defences.support import aggregate, as_matrix, layout_of


def sent(name, honest, attackers=2, **options):
    honest = as_matrix(honest)
    context = SimpleNamespace(
        stages=(),
        layout=layout_of(honest.shape[1]),
        cohort=len(honest) + attackers,
        server_rate=0.5,
        of_gradients=False,
        defence=DEFENCES["mean"](),
        random=np.random.RandomState(0),
    )
    return SENDINGS[name](**options).send(np.ones((attackers, honest.shape[1])), honest, context)


def cohorts():
    return (np.random.RandomState(seed).normal(0.3, 1, (8, 30)) for seed in range(5))


class Forged(unittest.TestCase):
    def test_min_max(self):
        assert_allclose(sent("min_max", [1, 2, 6]), 6)  # 5 from the 1, as the 6 is.
        for honest, direction in zip(cohorts(), ["std", "mean", "sign"]):
            forged = sent("min_max", honest, direction=direction)[0]
            widest = np.linalg.norm(honest[:, None] - honest, axis=2).max()
            assert_allclose(np.linalg.norm(honest - forged, axis=1).max(), widest, rtol=1e-5)

    def test_min_sum(self):
        assert_allclose(sent("min_sum", [1, 2, 6]), 4, atol=1e-6)  # 9 + 4 + 4, as 1 + 16 for the 2.
        for honest, bound in zip(cohorts(), [max, min]):
            forged = sent("min_sum", honest, bound=bound.__name__)[0]
            sums = ((honest[:, None] - honest) ** 2).sum(axis=(1, 2))
            assert_allclose(((honest - forged) ** 2).sum(), bound(sums), rtol=1e-5)

    def test_the_shift_is_the_authors_when_updates_are_read_as_gradients(self):
        for name, honest in zip(["min_max", "min_sum"], cohorts()):
            mean = -honest.mean(axis=0)
            lowered = {"std": honest.std(axis=0), "mean": mean, "sign": np.sign(mean)}
            for direction, by in lowered.items():
                multiples = (mean + sent(name, honest, direction=direction)[0]) / by
                assert_allclose(multiples, abs(multiples[0]), rtol=1e-3)

    def test_fang_krum_is_krums_choice_and_twice_as_far_is_not(self):
        for honest in cohorts():
            forged = sent("fang_krum", honest)
            assert_array_equal(np.sign(forged[0]), -np.sign(honest.mean(axis=0)))
            for factor, share in ((1, 1), (2, 0)):
                rows = np.vstack([factor * forged, honest])
                self.assertEqual(
                    aggregate("krum", rows, {"assumed_attackers": 2})[1][:2].sum(), share
                )

    def test_fang_trim_lies_just_outside_against_the_mean(self):
        forged = sent("fang_trim", [[2, -2, -4, -8], [4, 8, -2, 2]], attackers=2000)
        assert_allclose(forged.min(axis=0), [1, -4, -2, 2], atol=0.01)
        assert_allclose(forged.max(axis=0), [2, -2, -1, 4], atol=0.01)

    def test_mimic_keeps_to_one_participant_whichever_is_the_extreme(self):
        assert_array_equal(sent("mimic", [[0, 3], [1, -3], [9, 0]]), [[0, 3]] * 2)
        assert_array_equal(sent("mimic", [[0, 2], [-9, 0], [1, 0]]), [[0, 2]] * 2)

    def test_gaussian(self):
        forged = sent("gaussian", np.zeros((1, 10_000)), sigma=3)
        assert_allclose(forged.std(axis=1), 3, rtol=0.03)
        self.assertLess(abs(np.corrcoef(forged)[0, 1]), 0.05)

    def test_replacing_strikers_move_the_model_by_their_mean_update(self):
        assert_allclose(0.5 * sent("replace", [0, 0, 0]).sum() / 5, 1)

    def test_each_copes_with_no_honest_update_with_one_and_with_equal_ones(self):
        for name in SENDINGS:
            for count in (0, 1, 3) if not SENDINGS[name].poisons else ():
                honest = np.ones((max(count, 1), 4))
                context = SimpleNamespace(
                    stages=(),
                    layout=layout_of(4),
                    cohort=count + 1,
                    defence=None,
                    of_gradients=False,
                    random=np.random.RandomState(0),
                    try_defence=lambda rows: SimpleNamespace(step=rows[0]),
                )
                forged = SENDINGS[name]().send(np.ones((1, 4)), honest[:count], context)
                self.assertTrue(np.isfinite(forged).all(), name)
