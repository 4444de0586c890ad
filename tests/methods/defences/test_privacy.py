"""`dp_fedavg`: its sampling, its noise, and the epsilon that follows from them."""

import math

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import comb

from tests.methods.defences.support import aggregate
from tests.support import NORMED_BODY, Case, each

PRIVATE = {"defence": "dp_fedavg", "warmup.rounds": 0, "attack.attackers": 0}


def epsilon_by_hand(chance, multiplier, steps, delta):
    """Mironov, Talwar and Zhang's sum at whole orders, with the conversion of Canonne et al."""
    bounds = []
    for order in range(2, 25):
        k = np.arange(order + 1)
        terms = comb(order, k) * chance**k * (1 - chance) ** (order - k)
        renyi = steps * math.log(terms @ np.exp((k * k - k) / 2 / multiplier**2)) / (order - 1)
        bounds.append(renyi + math.log(1 - 1 / order) - math.log(delta * order) / (order - 1))
    return min(bounds)


def test_every_value_is_clipped_and_gets_noise_whatever_the_cohort():
    options = {"bound": 2, "noise_multiplier": 3, "divisor": 10}
    rows = np.zeros((3, 20_000))
    noise = aggregate("dp_fedavg", rows, options, statistics=10_000)[0]
    assert_allclose([noise[:10_000].std(), noise[10_000:].std()], 0.6, rtol=0.03)
    rows[0, -1], rows[1, 0] = 50, 1
    step = aggregate("dp_fedavg", rows, options, statistics=10_000)[0]
    assert_allclose((step - noise)[[0, -1]], [0.1, 0.2], atol=1e-6)


class InARun(Case):
    def setUp(self):
        super().setUp()
        self.project(body=NORMED_BODY)

    def test_each_participant_joins_by_itself(self):
        roster = self.simulation(PRIVATE)[0].roster
        joined = np.zeros((3000, 12))
        for round in range(len(joined)):
            joined[round, roster.cohort(roster.span(round + 1))] = 1
        assert_allclose(joined.mean(axis=0), 1 / 3, atol=0.03)
        assert_allclose(joined.sum(axis=1).var(), 12 * 2 / 9, rtol=0.1)

    def test_epsilon_is_that_of_its_sampling_and_noise(self):
        run = self.train({**PRIVATE, "defence.noise_multiplier": 2})
        for row in run.metrics:
            assert_allclose(row["epsilon"], epsilon_by_hand(1 / 3, 2, row["round"], 1e-5), 1e-6)

    def test_a_fixed_cohort_gains_nothing_from_sampling(self):
        run = self.train({**PRIVATE, "defence.noise_multiplier": 5, "cohort_mode": "fixed"})
        assert_allclose(run.metrics[-1]["epsilon"], epsilon_by_hand(1, 5, 4, 1e-5), rtol=0.01)

    def test_a_round_that_nobody_joins_still_gets_its_noise(self):
        chosen = {**PRIVATE, "cohort": 1, "save_updates": True, "reference_csv": True, "rounds": 8}
        run = self.train({**chosen, "report": True})
        empty = set(range(2, 9)) - {row["round"] for row in run.participants}
        self.assertTrue(empty)
        losses = {row["round"]: row["loss"] for row in run.metrics}
        self.assertTrue(all(losses[round] != losses[round - 1] for round in empty))
        self.succeed("replay", run.path)

    @each(
        [
            ("the warm-up", {"warmup.rounds": 1}),
            ("a stage", {"defence": [{"name": "dnc", "assumed_attackers": 1}, "dp_fedavg"]}),
            ("cohorts are listed", {"cohorts": {2: [0, 1, 2, 3]}}),
            ("the client keeps state", {"client": "ditto"}),
            ("what the strikers send", {"attack.attackers": 1, "attack.sending": "adaptive"}),
            ("what the strikers send", {"attack.attackers": 1, "attack.sending": "mimic"}),
            ("what the strikers send", {"attack.attackers": 1, "attack.method": "mine:Mine"}),
        ]
    )
    def test_no_epsilon_is_given_under(self, reason, settings):
        self.write("mine.py", "import fedcaffe\nclass Mine(fedcaffe.Adversary): pass")
        chosen = {**PRIVATE, **settings}
        notices = " ".join(self.simulation(chosen)[0].notices())
        self.assertIn(f"dp_fedavg gives no epsilon, as {reason}", notices)
        self.assertEqual({row["epsilon"] for row in self.train(chosen).metrics}, {None})
