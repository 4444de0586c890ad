import random
import unittest

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from layers import InputError, dirichlet_partition, equal_partition
from layers.data.partition import DBA, Classes, Quantity
from tests.support import Case

seeds = st.integers(0, 2**32 - 1)


class Partitions(unittest.TestCase):
    def assert_dealt_once(self, shares, count, participants):
        self.assertEqual(len(shares), participants)
        np.testing.assert_array_equal(np.sort(np.concatenate(shares)), np.arange(count))

    @given(
        st.lists(st.integers(0, 5), max_size=200), st.integers(1, 30), st.floats(1e-6, 1e4), seeds
    )
    def test_dirichlet_deals_each_image_once(self, labels, participants, alpha, seed):
        shares = dirichlet_partition(labels, participants, alpha, seed)
        self.assert_dealt_once(shares, len(labels), participants)

    @given(st.integers(0, 500), st.integers(1, 30), seeds)
    def test_equal_parts_differ_by_at_most_one(self, count, participants, seed):
        shares = equal_partition(count, participants, seed)
        self.assert_dealt_once(shares, count, participants)
        self.assertLessEqual(np.ptp([len(share) for share in shares]), 1)

    def test_a_tiny_alpha_on_many_labels_leaves_some_empty(self):
        shares = dirichlet_partition(np.arange(50_000) % 10, 100, 0.01, 1)
        self.assert_dealt_once(shares, 50_000, 100)
        self.assertGreater(sum(not len(share) for share in shares), 10)

    def test_shares_have_the_dirichlets_mean_and_variance(self):
        labels = np.arange(400_000) % 2000
        for alpha in (0.1, 2):
            counts = [
                np.bincount(labels[s], minlength=2000)
                for s in dirichlet_partition(labels, 4, alpha, 0)
            ]
            shares = np.array(counts) / 200
            np.testing.assert_allclose(shares.mean(axis=1), 1 / 4, atol=0.03)
            self.assertAlmostEqual(shares.var() / (3 / 16 / (4 * alpha + 1)), 1, delta=0.06)

    def test_draws_are_the_same_on_every_numpy(self):
        shares = dirichlet_partition(np.arange(12) % 2, 3, 1, 5)
        self.assertEqual(
            [share.tolist() for share in shares], [[8, 10, 11], [0, 2], [1, 3, 4, 5, 6, 7, 9]]
        )

    def test_dba_deals_mnist_as_the_dba_code_does(self):
        sizes = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]
        labels = np.repeat(np.arange(10), sizes)
        for shares in (DBA().split(labels, 100, 0.5, 1), DBA(seed=1).split(labels, 100, 0.5, 9)):
            self.assertEqual([len(shares[id]) for id in (41, 73, 51, 74)], [606, 591, 568, 557])
            self.assertEqual(len(np.unique(np.concatenate(shares))), 58_569)
        members = list(range(sizes[0]))
        random.Random(1).shuffle(members)
        self.assertEqual(shares[0][:5].tolist(), members[:5])


class Skews(Case):
    LABELS = np.arange(6000) % 10

    def counts(self, partition, participants, alpha=0.5):
        shares = partition.split(self.LABELS, participants, alpha, 1)
        self.assertEqual(sorted(np.concatenate(shares)), list(range(6000)))
        return np.array([np.bincount(self.LABELS[share], minlength=10) for share in shares])

    def test_quantity_varies_the_sizes_and_not_the_mix(self):
        counts = self.counts(Quantity(), 8)
        sizes = counts.sum(axis=1)
        self.assertGreater(sizes.max(), 5 * sizes.min())
        self.assertLess(np.abs(counts[sizes.argmax()] / sizes.max() - 0.1).max(), 0.03)
        self.assertLess(self.counts(Quantity(), 8, alpha=1e4).sum(axis=1).std(), 20)

    def test_each_holds_so_many_classes_and_shares_them_evenly(self):
        for participants, each in ((5, 2), (7, 3), (100, 2), (3, 10)):
            counts = self.counts(Classes(per_participant=each), participants)
            self.assertEqual(set((counts > 0).sum(axis=1)), {each})
            self.assertLessEqual(np.ptp((counts > 0).sum(axis=0)), 1)
            self.assertLessEqual(max(np.ptp(column[column > 0]) for column in counts.T), 1)
        with self.assertRaisesRegex(InputError, "from 3 to 10 for 4 participants, not 2"):
            self.counts(Classes(), 4)
