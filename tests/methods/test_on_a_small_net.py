"""Methods that train or differentiate a net, beside what their authors' code gave on that net."""

from dataclasses import replace
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe.methods.attacks import unet
from fedcaffe.methods.attacks.cerberus import Disguise
from fedcaffe.methods.attacks.iba import IBA
from fedcaffe.methods.attacks.learned_stamps import whole
from fedcaffe.simulation.rounds.attack import Attackers
from fedcaffe.simulation.rounds.server import Server
from fedcaffe.simulation.rounds.state import ADVERSARY, ServerState, Submissions
from layers import Stamp
from tests.methods.test_authors_vectors import stored
from tests.support import Case

BODY = """\
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" convolution_param { num_output: 4 kernel_size: 4 stride: 2 bias_term: false } }
layer { name: "bn" type: "BatchNorm" bottom: "conv" top: "bn" batch_norm_param { moving_average_fraction: 0.9 } }
layer { name: "gain" type: "Scale" bottom: "bn" top: "gain" scale_param { bias_term: true } }
layer { name: "tanh" type: "TanH" bottom: "gain" top: "tanh" }
layer { name: "pool" type: "Pooling" bottom: "tanh" top: "pool" pooling_param { pool: AVE kernel_size: 3 stride: 3 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc" inner_product_param { num_output: 4 } }
"""
EXPERIMENT = """\
cohort: 1
attack: {attackers: 1, shots: multi}
layers:
  data: {participants: 1, holdout: 0}
"""
NET = stored("small_net")


class OnTheSmallNet(Case):
    def open(self, settings):
        self.project(body=BODY, experiment=EXPERIMENT)
        splits = {"x_train": NET.images, "y_train": NET.labels}
        np.savez("data.npz", **splits, x_test=NET.images, y_test=NET.labels)
        self.opened, self.engine = self.simulation(settings)
        self.method = self.opened.experiment.attack.method
        return ServerState(0, NET.weights, np.zeros_like(NET.weights))

    def attackers(self, state, round=1):
        return Attackers(self.opened, self.engine, state, round, [0])

    def context(self, state):
        return self.attackers(state)._caller.context

    def a3fls_patch(self, **options):
        options.update(name="a3fl", passes=20, step=0.01, bounds=[-2, 3])
        state = self.open({"attack.method": options})
        return self.attackers(state).plan(state).of(ADVERSARY)["pattern"][:, 2:7, 2:7]

    def test_a3fls_search(self):
        assert_allclose(self.a3fls_patch(weight=0), stored("a3fl").patch_without_unlearning, 1e-5)

    def test_a3fls_own_similarity_turns_one_step_of_1500(self):
        """The authors take it from gradients that add up over the search, and we from one batch."""
        turned = np.abs(self.a3fls_patch() - stored("a3fl").patch) / 0.02
        self.assertLessEqual(turned.sum().round(), 1)

    def test_a3fls_unlearning(self):
        context = self.context(self.open({"attack.method": "a3fl"}))
        opacity = whole(context.trigger, (3, 32, 32)).opacity
        stamp = Stamp(opacity, np.full_like(opacity, 0.5))
        unlearned, _ = self.method._unlearned(context, stamp, context.own_data())
        self.assert_close(unlearned - NET.weights, stored("a3fl").unlearned - NET.weights)

    def test_cerberus_trigger(self):
        trigger = {"size": [1, 6], "gap": [3, 3]}
        method = {"name": "cerberus", "bounds": [-9, 9]}
        state = self.open({"attack.method": method, "layers.poison.trigger": trigger})
        for round, expected in enumerate(stored("cerberus").triggers, 1):
            state = self.attackers(state, round).plan(state)
            stamp = state.of(ADVERSARY)
            moved = (stamp["pattern"] - 1) * stamp["opacity"]
            self.assert_close(moved, expected - stamp["opacity"], 1e-3)

    def test_cerberus_penalties(self):
        theirs = stored("cerberus")
        own, clean, *earlier = theirs.updates[:, : len(theirs.gradient)]
        context = replace(self.context(self.open({})), earlier=tuple(earlier))
        arrays, gradient = {**Disguise().prepare(context), "clean": clean}, np.zeros_like(own)
        Disguise().adjust(gradient, own, arrays)
        self.assert_close(gradient, theirs.gradient)

    def test_indicators_planting_and_verdict(self):
        theirs = stored("indicator")
        state = self.open(
            {"defence": {"name": "indicator", "images": 8, "foreign_data": "data.npz"}}
        )
        server = Server(self.opened, self.engine, 1)
        state = server.broadcast(state)
        planted = np.concatenate([state.weights[:-8], state.of("defence")["statistics"]])
        self.assert_close(planted[:-8] - NET.weights[:-8], theirs.planted[:-8] - NET.weights[:-8])
        self.assert_close(planted[-8:], theirs.planted[-8:])
        assert_array_equal(state.weights[-8:], NET.weights[-8:])
        sent = Submissions(1, np.zeros(12, int), np.zeros(12, bool), theirs.updates, None)
        decision, _ = server.aggregate(state, sent)
        assert_array_equal(decision.participant_weights > 0, theirs.kept)

    def after_a_strike(self, state, round, update):
        """The state after it, and whether it poisoned."""
        attackers = self.attackers(state, round)
        state = attackers.plan(state)
        sent = Submissions(round, np.zeros(1, int), attackers.rows, update[None], None)
        return attackers.after_training(state, sent), bool(attackers.stages)

    def test_ibas_schedule(self):
        theirs, rows = stored("iba"), []
        method = {"name": "iba", "threshold": 0, "decay": 0.8, "epochs": 1}
        state = self.open({"attack.method": method})
        for round in range(1, 13):
            with mock.patch.object(IBA, "_fitted", autospec=True, side_effect=IBA._fitted) as fit:
                state, poisons = self.after_a_strike(state, round, theirs.update)
            rows.append((state.of(ADVERSARY)["epsilon"], poisons, fit.called))
        assert_allclose(np.array(rows, float).T, [theirs.epsilon, theirs.poisons, theirs.fits])

    def test_iba_fits_its_generator_to_the_trained_model_in_normalised_units(self):
        theirs = stored("iba")
        normalize = {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2023, 0.1994, 0.2010]}
        state = self.open({"attack.method": "iba", "normalize": normalize})
        drawn = unet.initial((3, 32, 32), np.random.RandomState(0))
        with mock.patch.object(unet, "initial", return_value={k: 0 * v for k, v in drawn.items()}):
            state, _ = self.after_a_strike(state, 1, theirs.update)
        images = self.context(state).own_data().images
        change = self.method.trigger(state.of(ADVERSARY)).draw(images, 0) - images
        self.assert_close(change[0], theirs.change, 1e-3)

    def test_without_normalising_ibas_epsilon_is_in_the_datas_own_deviations(self):
        state, _ = self.after_a_strike(self.open({"attack.method": "iba"}), 1, 0 * NET.weights)
        epsilon = self.method.trigger(state.of(ADVERSARY)).epsilon
        self.assert_close(epsilon.ravel(), 0.3 * (NET.images / 255).std(axis=(0, 2, 3)))
