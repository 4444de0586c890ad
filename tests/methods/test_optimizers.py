import unittest

import numpy as np
from numpy.testing import assert_allclose

from fedcaffe.methods.optimizers import SGD, Adam, Momentum, Yogi, advance
from tests.methods.defences.support import as_matrix, context_for


def changes(optimizer, aggregates, server_rate, statistics=0):
    state, found = {}, []
    for aggregate in as_matrix(aggregates):
        context = context_for(aggregate[None], statistics=statistics, server_rate=server_rate)
        weights, state = advance(optimizer, aggregate, context, state)
        found.append(weights)
    return np.array(found)


class ByHand(unittest.TestCase):
    def test_momentum(self):
        assert_allclose(changes(Momentum(beta=0.5), [2, 4, 0], 0.1)[:, 0], [0.2, 0.5, 0.25], 1e-6)

    def test_adam_and_yogi(self):
        options = {"beta1": 0.5, "beta2": 0.75, "tau": 1}
        # m is 2 and then 1.5; v is 4, and then 3.25 or 3.75.
        for kind, squares in ((Adam, 3.25), (Yogi, 3.75)):
            found = changes(kind(**options), [4, 1], 3)[:, 0]
            assert_allclose(found, [3 * 2 / 3, 3 * 1.5 / (squares**0.5 + 1)], 1e-6)

    def test_statistics_move_by_their_aggregate_unless_it_is_sgd(self):
        assert_allclose(changes(Adam(), [[1, 3]] * 2, 0.01, statistics=1)[:, 1], [3, 3])
        assert_allclose(changes(SGD(), [[1, 3]], 0.5, statistics=1), [[0.5, 1.5]])
