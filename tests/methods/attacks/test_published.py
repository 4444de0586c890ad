"""The attacks that plan: each does what defines it, and all resume."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedcaffe
from fedcaffe.methods.attacks import unet
from fedcaffe.methods.attacks.base import Preview
from fedcaffe.methods.attacks.cerberus import Disguise
from fedcaffe.methods.attacks.chameleon import Contrastive
from fedcaffe.methods.attacks.natural import EdgeCase, Semantic
from fedcaffe.methods.training import Batch
from fedcaffe.simulation.rounds.attack import Attackers
from fedcaffe.simulation.rounds.cohort import Hooks, train_cohort
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ADVERSARY, ServerState
from tests.methods.quick import ATTACKS
from tests.support import BODY, LOSS, NORMED_BODY, Case, each, final_weights

CHECK = ["check", "--solver", "solver.prototxt"]
LINEAR = BODY[BODY.index('layer { name: "fc"') :].replace('"pool"', '"data"')


def slopes(function, values, step=1e-6):
    """By central differences."""
    found = np.zeros(values.shape)
    for index in np.ndindex(*values.shape):
        shift = np.zeros(values.shape)
        shift[index] = step
        found[index] = (function(values + shift) - function(values - shift)) / (2 * step)
    return found


class Striking(Case):
    def start(self, name, settings=None, body=BODY):
        """Up to the first strike."""
        self.project(body=body)
        self.opened, self.engine = self.simulation({**ATTACKS[name], **(settings or {})})
        self.state = run_round(self.opened, self.engine, ServerState.first(self.opened)).state
        self.layout, self.ids = (
            self.opened.workload.layout,
            [a.id for a in self.opened.roster.attackers],
        )
        self.network = EngineNetwork(self.opened, self.engine, 2)
        shares = self.opened.source.shares
        self.own = self.opened.source.examples_of(np.concatenate([shares[id] for id in self.ids]))

    def planned(self, state=None, round=2):
        attackers = Attackers(self.opened, self.engine, state or self.state, round, self.ids)
        return attackers, attackers.plan(state or self.state)

    def cohort(self):
        return train_cohort(self.opened, self.engine, self.state, Hooks())


class LearnedTriggers(Striking):
    def make_linear(self):
        """Class 2 likes even pixels and dislikes odd ones, and no other class has weights."""
        liking = np.where(np.arange(64) % 2, -0.01, 0.01)
        self.state.weights[...] = 0
        self.layout.output_layer()[0].of(self.state.weights)[2] = liking
        return liking.reshape(1, 8, 8)

    def test_a3fl_takes_a_signed_step_a_batch_and_goes_on_from_its_last_trigger(self):
        self.start("a3fl", {"attack.method.passes": 3, "attack.method.step": 0.1}, LINEAR)
        signs, patch = np.sign(self.make_linear()), np.s_[:, 2:7, 2:7]
        state = self.planned()[1]
        learned = state.of(ADVERSARY)
        self.assertEqual((learned["opacity"].sum(), learned["opacity"][patch].sum()), (25, 25))
        assert_allclose(learned["pattern"][patch], 0.5 + 0.3 * signs[patch], rtol=1e-5)
        assert_array_equal(
            self.planned(state, 3)[1].of(ADVERSARY)["pattern"][patch], signs[patch] > 0
        )

    def test_a3fls_second_model_has_unlearned_the_trigger(self):
        self.start("a3fl", {"attack.method": {"unlearning_epochs": 20, "similarity": "weights"}})
        attackers, state = self.planned()
        method, context = self.opened.experiment.attack.method, attackers._caller.context
        stamp = method.trigger(state.of(ADVERSARY))
        unlearned, weight = method._unlearned(context, stamp, self.own)
        drawn = self.own.images * (1 - stamp.opacity) + stamp.pattern * stamp.opacity
        right = [
            (self.network.logits(w, drawn).argmax(1) == self.own.labels).mean()
            for w in (context.weights, unlearned)
        ]
        self.assertGreater(right[1], right[0])
        one, other = (w[self.layout.entries["conv/0"].span] for w in (context.weights, unlearned))
        assert_allclose(
            weight, 0.01 * one @ other / np.linalg.norm(one) / np.linalg.norm(other), 1e-5
        )

    def test_cerberus_moves_its_pixels_along_the_gradient_within_the_radius(self):
        options = {"step": 1000, "radius": 0.5, "bounds": [-9, 9]}
        self.start("cerberus", {"attack.method": options}, LINEAR)
        signs = np.sign(self.make_linear())
        learned = self.planned()[1].of(ADVERSARY)
        self.assertEqual(learned["opacity"].sum(), 8)
        assert_allclose(learned["pattern"], 1 + learned["opacity"] * signs * 0.5 / 8**0.5, 1e-5)

    def test_a_trigger_without_pixels_cannot_be_tuned(self):
        self.project()
        chosen = ["--set=attack.method=cerberus", "--set=layers.poison.trigger=label_flip"]
        self.assert_refused([*CHECK, *chosen], "cerberus tunes the pixels of a fixed stamp")
        chosen[1] = "--set=layers.poison.trigger={name: features, parts: [{0: 80}]}"
        self.assert_refused([*CHECK, *chosen], "values go from 80 to 80")

    def test_the_unets_backward_pass_is_its_derivative(self):
        random = np.random.RandomState(0)
        images, seed = random.random_sample((2, 2, 2, 5, 4))
        given = {
            k: v + random.normal(0, 0.05, v.shape)
            for k, v in unet.initial((2, 5, 4), random).items()
        }
        for name, gradient in unet.Pass(given, images).backward(seed).items():
            shift = random.normal(0, 1e-7, gradient.shape)
            ends = [
                unet.Pass({**given, name: given[name] + s}, images).output for s in (shift, -shift)
            ]
            assert_allclose(((ends[0] - ends[1]) * seed).sum() / 2, (gradient * shift).sum(), 1e-5)

    def test_the_unet_cannot_darken_a_whole_image_by_its_convolutions(self):
        random = np.random.RandomState(0)
        given = unet.initial((1, 6, 6), random)
        given["last"][...] = -9
        self.assertGreater(unet.Pass(given, random.random_sample((1, 1, 6, 6))).output.max(), 0)

    def test_iba_is_honest_until_its_generator_works_and_then_fades(self):
        options = {"threshold": 0.85, "epsilon": 0.01, "least": 0}
        self.start("iba", {"attack.method": options, "local_epochs": 5})
        after = run_round(self.opened, self.engine, self.state).state
        self.assertEqual(self.planned(after, 3)[0].stages, [])
        options = {"threshold": 0.85, "epsilon": 4, "decay": 0.5, "least": 0.75, "epochs": 30}
        self.start("iba", {"attack.method": options, "local_epochs": 5})
        self.assertEqual(self.planned()[0].stages, [])
        state, changes = run_round(self.opened, self.engine, self.state).state, []
        for round in (3, 4, 6):
            attackers, state = self.planned(state, round)
            self.assertEqual(len(attackers.stages), 1)
            trigger = self.opened.experiment.attack.method.trigger(state.of(ADVERSARY))
            changes.append(np.abs(trigger.draw(self.own.images, 0) - self.own.images).max())
        deviation = np.load("data.npz")["x_train"].std() / 255
        assert_allclose(changes, deviation * np.array([4, 2, 0.75]), rtol=0.02)


class Losses(Striking):
    def test_the_contrastive_loss(self):
        def loss(features, labels):
            batch = Batch({"features": features}, np.array(labels), None)
            return Contrastive(temperature=0.5).loss(batch, {"target": 2})

        # Two anchors have their peer at cosine 1 and the third image at 0. That one has no peer.
        features, each = np.array([[1.0, 0], [3, 0], [0, 2]]), np.log(1 + np.exp(-2))
        assert_allclose(loss(features, [0, 0, 1])[0], 2 * each / 3)
        assert_allclose(loss(features, [2, 2, 1])[0], 6 * 2 * each / 3)
        features, labels = np.random.RandomState(0).normal(size=(6, 2, 2)), [2, 2, 2, 0, 0, 1]
        expected = slopes(lambda values: loss(values, labels)[0], features)
        assert_allclose(loss(features, labels)[1]["features"], expected, atol=1e-6)

    def test_chameleon_trains_the_features_without_the_nets_loss_and_then_the_last_layer(self):
        plain = {"solver.weight_decay": 0, "attack.rate_drops": False}
        self.start("chameleon", plain)
        cohort, last = self.cohort(), self.layout.output_layer()[0].span.start
        updates = cohort.sent.updates[cohort.sent.striking]
        epochs = [task.epochs for task, _ in cohort.traces if task.participant == self.ids[0]]
        self.assertEqual(epochs, [1, 1])
        self.assertTrue(updates[:, :last].any() and updates[:, last:].any())
        self.edit("net.prototxt", LOSS, LOSS.replace("top:", "loss_weight: 2 top:"))
        simulation, engine = self.simulation({**ATTACKS["chameleon"], **plain})
        heavier = train_cohort(simulation, engine, self.state, Hooks()).sent.updates[
            cohort.sent.striking
        ]
        assert_array_equal(heavier[:, :last], updates[:, :last])
        self.assertFalse(np.allclose(heavier[:, last:], updates[:, last:]))

    def test_the_disguise_is_the_gradient_of_its_loss(self):
        model, clean, update, *earlier = np.random.RandomState(0).normal(size=(5, 7))
        spans = [slice(0, 3), slice(3, 7)]
        entries = {n: SimpleNamespace(role="parameter", span=span) for n, span in enumerate(spans)}
        context = SimpleNamespace(
            network=SimpleNamespace(train=lambda *_, **__: clean),
            own_data=tuple,
            layout=SimpleNamespace(parameters=7, entries=entries),
            weights=model,
            earlier=earlier,
        )

        def loss(own):
            pairs = [((model + own)[s], (model + other)[s]) for other in earlier for s in spans]
            cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]
            return 2 * np.linalg.norm(own - clean) + 3 * sum(cosines) / len(spans)

        training, gradient = Disguise(alpha=2, beta=3), np.zeros(7)
        training.adjust(gradient, update, training.prepare(context))
        assert_allclose(gradient, slopes(loss, update), atol=1e-6)

    def test_only_later_strikers_feel_the_cosine(self):
        found = []
        for beta in (0, 10):
            self.start("cerberus", {"attack.training.beta": beta})
            sent = self.cohort().sent
            found.append(sent.updates[sent.striking])
        self.assertEqual([np.array_equal(*pair) for pair in zip(*found)], [True, False])

    def test_neurotoxin_avoids_the_largest_clean_gradients(self):
        self.start("neurotoxin", {"attack.training.share": 0.25, "layers.data.batch_size": 64})
        gradient = self.network.gradient(self.state.weights, *self.own)
        step = self.network.train(self.state.weights, *self.own, epochs=1, rate=1)
        self.assert_close(gradient, -step - 0.0005 * self.state.weights)
        sent, order = self.cohort().sent, np.argsort(-np.abs(gradient))
        self.assertFalse(sent.updates[sent.striking][:, order[: len(order) // 4]].any())
        self.assertTrue(sent.updates[sent.striking][:, order[len(order) // 4 :]].all())


class NaturalImages(Striking):
    def preview(self, values, labels):
        return Preview(np.array(labels), np.array(values, np.float32)[:, None].__getitem__, 0, None)

    def test_edge_cases_lie_furthest_from_their_class(self):
        preview = self.preview([99, 0, 1, 2, 3, -20, 30], [0, 1, 1, 1, 1, 1, 1])
        reserve = EdgeCase(rare=0.34).reserve(preview)
        self.assertEqual([np.ravel(each).tolist() for each in reserve], [[6, 5], [30], [-20]])

    def test_a_semantic_group_is_tight_and_off_the_middle_or_the_authors_cars(self):
        values = [*np.linspace(-5, 5, 60), *np.linspace(20, 20.5, 12), 40]
        reserve = Semantic().reserve(self.preview(values, [1] * 73))
        self.assertEqual((sorted(reserve.indices), len(reserve.test)), (list(range(60, 72)), 5))
        cars = Semantic().reserve(self.preview(range(50_000), [1] * 50_000))
        self.assertEqual(cars.test.ravel().tolist(), [330, 3934, 12336, 30560, 30696])

    def test_nobody_holds_them_and_strikers_train_on_their_share(self):
        self.start("semantic", {"attack.method": {"train": [0, 4], "test": [8], "share": 0.5}})
        source, plain = self.opened.source, self.simulation()[0].source
        for share, before in zip(
            [source.root_set, *source.shares], [plain.root_set, *plain.shares]
        ):
            assert_array_equal(share, before[~np.isin(before, [0, 4, 8])])
        assert_array_equal(self.opened.extra_test.images, source.pixels([8]))
        extra = self.planned()[0].stages[0].extra
        self.assertEqual(extra.labels.tolist(), [2] * round(len(self.own.labels) / 2))
        gaps = np.abs(extra.images[:, None] - source.pixels([0, 4])).mean(axis=(2, 3, 4))
        assert_allclose(gaps.min(axis=1), 0.008, rtol=0.4)

    def test_what_cannot_be_taken_is_refused(self):
        self.project()
        for method, cause in (
            ("{name: semantic, train: [1], test: [256]}", "no image 256"),
            ("{name: semantic, train: [1]}", "both train and test"),
            ("{name: edge_case, source: 2}", "is the target"),
            ("{name: edge_case, source: 9}", "images of class 9"),
        ):
            self.assert_refused([*CHECK, f"--set=attack.method={method}"], cause)
        chosen = "--set=attack={method: {name: edge_case, rare: 0.5}, extra_data: data.npz}"
        self.assertIn("attack.method.rare has no effect", self.command(*CHECK, chosen)[2])


class EveryAttack(Case):
    @each(ATTACKS)
    def test_it_strikes_on_a_net_with_batch_norm_and_resumes_from_its_folder(self, name):
        self.project(body=NORMED_BODY)
        whole = self.train(ATTACKS[name], rounds=3)
        self.assertTrue(np.isfinite(final_weights(whole)).all())
        self.assertEqual(sum(row["attacker"] for row in whole.participants), 4)
        self.train(ATTACKS[name], rounds=2, out=name)
        self.assert_same_run(self.train(solver=None, out=name, rounds=3, resume=True), whole)

    @each(["iba", "cerberus", "chameleon", "edge_case"])
    def test_one_that_plans_gives_the_same_when_scored_again(self, name):
        self.project()
        run = self.train(ATTACKS[name], rounds=2)
        again = fedcaffe.evaluate(run, workers=1, gpu="none")
        assert_allclose(again["attack_success"], run.metrics[-1]["attack_success"], 1e-6)

    @each(["iba", "cerberus"])
    @pytest.mark.slow
    def test_one_that_plans_gives_the_same_on_two_workers(self, name):
        self.project()
        self.assert_same_run(*(self.train(ATTACKS[name], rounds=2, workers=n) for n in (1, 2)))
