"""`context.try_defence`, `context.clean_updates` and `Adversary.observe`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe import InputError
from fedcaffe.methods.attacks.base import Adversary, Sending
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState
from tests.methods.quick import DEFENDING
from tests.support import NORMED_BODY, Case, each

RANDOM = {"weak_dp", "dp_fedavg", "flame", "deepsight", "rflbat", "signguard", "bucketing", "caf"}
SERVERS = {
    **{name: DEFENDING[name] for name in DEFENDING.keys() - RANDOM},
    "stages": {"defence": ["nnm", {"name": "multi_krum", "keep": 5}, "median"]},
    "clip": {"clip": 0.05, "defence": "rfa"},
    "gradients": {"defence": {"name": "foolsgold", "source": "gradients"}, "clip": 0.1},
    "private tensors": {"client": "fedbn", "defence": "krum"},
}
PLUGINS = """
    import numpy as np
    import fedcaffe

    CALLS = [0]

    class Prober(fedcaffe.Sending):
        def send(self, own, honest, context):
            for factor in (100, np.nan, -3):
                context.try_defence(factor * own)
            return own

    class Hoarder(fedcaffe.Defence):
        _calls: int = 0

        def aggregate(self, updates, context, state):
            self._calls += 1
            state.setdefault("total", np.zeros(updates.shape[1], np.float32))
            state["total"] += updates[0] + np.random.normal(0, 1e-3)
            updates[:] = 0
            return state["total"] / (self._calls + 1), np.ones(len(updates)), state

    class Counter(fedcaffe.defences.Mean):
        def aggregate(self, updates, context, state):
            CALLS[0] += 1
            return super().aggregate(updates, context, state)
"""


class Trying(Case):
    def setUp(self):
        super().setUp()
        self.project(body=NORMED_BODY)

    def outcomes(self, settings, rounds=3, **attack):
        simulation, engine = self.simulation({"cohort": 7, "attack.epochs": 1, **settings})
        vars(simulation.experiment.attack).update(attack)
        state = ServerState.first(simulation)
        for _ in range(rounds):
            outcome = run_round(simulation, engine, state)
            state = outcome.state
            yield outcome

    def last_tries(self, settings, *tries):
        """What each of the tries gave in the last round, and that round's outcome."""
        found = []

        class Spy(Sending):
            def send(self, own, honest, context):
                if not context.of_gradients:
                    found[:] = [each(own, honest, context) for each in tries]
                return own

        *_, outcome = self.outcomes(settings, sending=Spy())
        return found, outcome

    @each(sorted(SERVERS))
    @pytest.mark.once
    def test_a_try_is_what_the_server_then_does(self, name):
        (_, tried), outcome = self.last_tries(
            SERVERS[name],
            lambda own, honest, context: context.try_defence(-50 * own),
            lambda own, honest, context: context.try_defence(own),
        )
        order = np.argsort(~outcome.sent.striking, kind="stable")
        assert_allclose(tried.weights, outcome.decision.participant_weights[order], atol=1e-5)
        step = tried.step[tried.step != 0] if name == "private tensors" else tried.step
        expected = outcome.decision.step
        self.assert_close(step, expected[expected != 0] if name == "private tensors" else expected)

    def test_a_whole_cohort_may_be_given(self):
        tries, _ = self.last_tries(
            {"defence": "multi_krum"},
            lambda own, honest, context: context.try_defence(own),
            lambda own, honest, context: context.try_defence(np.vstack([own, honest])),
            lambda own, honest, context: context.try_defence.among(honest)(own),
        )
        for step, weights in tries[1:]:
            assert_array_equal(step, tries[0].step)
            assert_array_equal(weights, tries[0].weights)

    @each([{}, {"client": "fedbn"}])
    def test_the_root_update_is_the_one_that_the_server_trusts(self, settings):
        def tried(own, honest, context):
            root = context.try_defence.root_update()
            rows = np.vstack([np.tile(7 * root, (len(own), 1)), np.tile(-root, (len(honest), 1))])
            return root, context.try_defence(rows).step

        ((root, step),), _ = self.last_tries({"defence": "fltrust", **settings}, tried)
        self.assertTrue(root.any())
        self.assert_close(step, root)

    def test_an_imitated_root_update_has_other_batches(self):
        tries = [lambda *given, n=n: given[2].try_defence.root_update(n) for n in (0, 2, 2)]
        (seen, imitated, again), _ = self.last_tries({"defence": "fltrust"}, *tries)
        assert_array_equal(imitated, again)
        self.assertTrue(0.3 < np.corrcoef(seen, imitated)[0, 1] < 0.9999)

    def test_a_defence_without_a_root_set_has_no_root_update(self):
        found, _ = self.last_tries({}, lambda *given: given[2].try_defence.root_update())
        self.assertEqual(found, [None])

    def test_its_random_draws_are_not_the_servers(self):
        tries = [lambda own, _, context, n=n: context.try_defence(own, n).step for n in (0, 0, 1)]
        (first, again, other), outcome = self.last_tries({"defence": "weak_dp"}, *tries)
        assert_array_equal(first, again)
        self.assertFalse(np.array_equal(first, other))
        self.assertFalse(np.array_equal(first, outcome.decision.step))

    @each(["plugins:Hoarder", "centered_clip", "foolsgold", "bucketing"])
    def test_tries_leave_the_run_as_it_was(self, defence):
        self.write("plugins.py", PLUGINS)
        tried = self.train({"defence": defence, "attack.sending": "plugins:Prober"})
        self.assert_same_run(tried, self.train({"defence": defence}))

    def test_a_defence_whose_memory_cannot_be_copied_is_refused(self):
        self.write("plugins.py", PLUGINS)
        with self.assertRaisesRegex(InputError, r"changes plugins.CALLS\[0\].*defence's state"):
            self.train({"defence": "plugins:Counter", "attack.sending": "adaptive"})

    def test_rows_that_do_not_fit_are_named(self):
        for rows, message in (
            (lambda own, honest: own[0], "rows of .* values, not shape"),
            (lambda own, honest: own[:1], "rows for the other participants after the 2"),
            (lambda own, honest: np.vstack([own, honest, own]), "7 rows for the 5 other"),
        ):
            with self.assertRaisesRegex(InputError, message):
                self.last_tries(
                    {}, lambda *given, rows=rows: given[2].try_defence(rows(*given[:2]))
                )

    def test_clean_updates_begin_with_what_the_strikers_would_have_sent(self):
        one_strike = {"attack.start": 3, "cohort_mode": "fixed"}
        (clean,), outcome = self.last_tries(one_strike, lambda *given: given[2].clean_updates(6))
        *_, unattacked = self.outcomes({**one_strike, "attack.sending": "honest"})
        self.assert_close(clean[:2], unattacked.sent.updates[outcome.sent.striking])
        lengths = np.linalg.norm(clean, axis=1)
        self.assertEqual(len(set(lengths)), 6)
        self.assertLess(lengths.max() / lengths.min(), 5)

    def test_an_adversary_observes_the_model_after_each_strike(self):
        class Watcher(Adversary):
            def observe(self, weights, context, state):
                return {"added": weights - context.weights, "rounds": state.get("rounds", 0) + 1}

        *_, struck, after = self.outcomes({"attack.stop": 3}, rounds=4, method=Watcher())
        seen = after.state.of("adversary")
        self.assertEqual(seen["rounds"], 2)
        assert_array_equal(seen["added"], struck.state.last_step)
