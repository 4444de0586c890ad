"""Each attack does what defines it, on this Python's engine."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedcaffe.methods.attacks.sending import ALIE
from fedcaffe.methods.attacks.training import Distance
from fedcaffe.methods.training import Hook
from fedcaffe.simulation.rounds.cohort import Hooks, train_cohort
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState
from tests.support import Case


class Attacks(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def sent(self, **settings):
        """(attackers' rows, honest rows, the state before) of the first round with a strike."""
        simulation, engine = self.simulation(
            {key.replace("__", "."): v for key, v in settings.items()}
        )
        state = run_round(simulation, engine, ServerState.first(simulation)).state
        sent = train_cohort(simulation, engine, state, Hooks()).sent
        return sent.updates[sent.striking], sent.updates[~sent.striking], state

    def test_scaling_multiplies_attackers_only(self):
        own, honest, _ = self.sent()
        scaled, same, _ = self.sent(attack__sending={"name": "scale", "factor": 7})
        assert_allclose(scaled, 7 * own, rtol=1e-6)
        np.testing.assert_array_equal(same, honest)

    def test_bounded_scaling_reaches_the_bound_that_it_knows(self):
        own, honest, _ = self.sent()
        directions = own / np.linalg.norm(own, axis=1, keepdims=True)
        known = [
            ({"attack__sending__bound": 9}, 9),
            ({"defence": {"name": "norm_clip", "bound": 4}}, 4),
            ({"clip": 2}, 2),
            ({}, np.median(np.linalg.norm(honest, axis=1))),
        ]
        for settings, bound in known:
            self.assert_close(
                self.sent(attack__sending__name="bounded", **settings)[0], bound * directions
            )

    def test_untargeted_attacks(self):
        flipped, honest, _ = self.sent(attack__sending="sign_flip")
        unpoisoned = {"layers__poison__per_batch": 0, "attack__epochs": 1}
        self.assert_close(flipped, -self.sent(**unpoisoned)[0])
        self.assert_close(self.sent(attack__sending="ipm")[0][1], -0.5 * honest.mean(0))
        shifted = self.sent(attack__sending={"name": "alie", "z": 2})[0]
        self.assert_close(shifted[0], honest.mean(0) + 2 * honest.std(0))

    def test_alies_z_is_the_papers(self):
        forged = ALIE().forge(np.zeros((24, 1)), np.array([[-1.0], [1]]), cohort=50)
        assert_allclose(forged, 1.75, atol=0.005)

    def test_projection_keeps_the_update_on_the_ball(self):
        self.assertTrue((np.linalg.norm(self.sent()[0], axis=1) > 0.2).all())
        projected = self.sent(attack__training={"name": "projection", "radius": 0.1})[0]
        assert_allclose(np.linalg.norm(projected, axis=1), 0.1, rtol=1e-4)

    def test_neurotoxin_leaves_the_most_moved_parameters_alone(self):
        chosen = {"name": "neurotoxin", "share": 0.25, "ranks": "last_step"}
        own, _, state = self.sent(attack__training=chosen)
        order = np.argsort(-np.abs(state.last_step))
        self.assertFalse(own[:, order[: len(order) // 4]].any())
        self.assertTrue(own[:, order[len(order) // 4 :]].all())

    def test_the_distance_loss(self):
        gradient = np.array([2.0, 2.0])
        Distance(alpha=0.75).adjust(gradient, np.array([3.0, -4.0]), {})
        assert_allclose(gradient, [1.5 + 0.25 * 0.6, 1.5 - 0.25 * 0.8])
        simulation, engine = self.simulation({"solver.weight_decay": 0})
        weights, task = (
            simulation.initial_weights(),
            replace(simulation.roster.honest_task(1, 0), steps=1),
        )
        hooked = replace(task, hook=Hook(((Distance(alpha=0.75), {}),)))
        plain, first = engine.train(weights, [task, hooked]).updates
        self.assert_close(first, 0.75 * plain)  # At L = G, the norm's gradient is 0.
        near = self.sent(attack__training={"name": "distance", "alpha": 0.3})[0]
        self.assertLess(np.linalg.norm(near), 0.5 * np.linalg.norm(self.sent()[0]))

    @pytest.mark.slow
    def test_each_trigger_plants_a_backdoor(self):
        strong = {"attack.attackers": 4, "attack.whole_trigger": True, "attack.rate_drops": False}
        strong["rounds"] = 8
        for trigger in ({"name": "pixels"}, "patch", {"name": "blend", "opacity": 0.5}):
            last = self.train({**strong, "layers.poison.trigger": trigger}).metrics[-1]
            self.assertGreater(min(last["attack_success"], last["accuracy"]), 0.9, trigger)
        flipping = {"layers.poison": {"trigger": "label_flip", "per_batch": 8}}
        run = self.train({**strong, **flipping})
        self.assertEqual(
            (run.metrics[-1]["attack_success"], run.metrics[-1]["accuracy"]), (1, 0.25)
        )
        self.assertIn("predicts class 2 for 100%", run.table("warnings")[-1]["warning"])
