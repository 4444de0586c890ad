"""Each client against a plain loop in NumPy, on the same weights and batches."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fedcaffe
from fedcaffe.simulation.rounds import own_models
from fedcaffe.simulation.rounds.clients import own_model
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.rounds.round import run_round, scores_of
from fedcaffe.simulation.rounds.state import ServerState
from tests.support import NORMED_BODY, Case, each

TWO_LAYERS = """\
layer { name: "hidden" type: "InnerProduct" bottom: "data" top: "hidden"
  inner_product_param { num_output: 6 weight_filler { type: "xavier" } } }
layer { name: "tanh" type: "TanH" bottom: "hidden" top: "hidden" }
layer { name: "fc" type: "InnerProduct" bottom: "hidden" top: "fc"
  inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
"""
CLEAN = {"warmup.rounds": 0, "attack.attackers": 0, "cohort": 6, "local_epochs": 2}
WIDER = {"layers.conv.convolution_param.num_output": 5}
RATE, DECAY, HEAD = 0.05, 0.0005, slice(6 * 65, None)


def gradient_at(weights, images, labels):
    first, bias, second, last_bias = np.split(weights, [6 * 64, 6 * 65, 6 * 65 + 24])
    images, second = images.reshape(len(images), -1), second.reshape(4, 6)
    hidden = np.tanh(images @ first.reshape(6, -1).T + bias)
    odds = np.exp(hidden @ second.T + last_bias)
    errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(4)[labels]) / len(labels)
    inner = errors @ second * (1 - hidden**2)
    parts = inner.T @ images, inner.sum(axis=0), errors.T @ hidden, errors.sum(axis=0)
    return np.concatenate([part.ravel() for part in parts])


class InLockStep(Case):
    def after_three_rounds(self, client, momentum):
        self.project(body=TWO_LAYERS)
        settings = {**CLEAN, "client": client, "solver.momentum": momentum}
        self.opened, engine = self.simulation(settings)
        self.momentum, state = momentum, ServerState.first(self.opened)
        self.first = state.weights.astype(float)
        for _ in range(3):
            state = run_round(self.opened, engine, state).state
        return state

    def cohorts(self):
        return ((round, self.opened.roster.cohort(range(round, round + 1))) for round in (1, 2, 3))

    def trained(self, start, id, round, extra=lambda weights: 0, epochs=2, only=slice(None)):
        """The model after SGD on `only`, with `extra` added to each gradient, and its steps."""
        source, weights, velocity = self.opened.source, start.copy(), 0
        steps = epochs * -(-len(source.shares[id]) // 8)
        for batch in itertools.islice(source.batches(id, round), steps):
            gradient = gradient_at(weights, *source.examples(batch)) + extra(weights)
            velocity = self.momentum * velocity + gradient + DECAY * weights
            weights[only] -= RATE * velocity[only]
        return weights, steps

    def assert_same_change(self, found, expected):
        self.assert_close(found - self.first, expected - self.first)

    def assert_own_models(self, state, expected):
        for id, model in expected.items():
            self.assert_same_change(own_model(self.opened, state, state.weights, id), model)

    def test_fedprox(self):
        state, model = self.after_three_rounds({"name": "fedprox", "mu": 2}, 0.9), self.first
        for round, ids in self.cohorts():
            trained = [self.trained(model, id, round, lambda w, g=model: 2 * (w - g)) for id in ids]
            model = np.mean([weights for weights, _ in trained], axis=0)
        self.assert_same_change(state.weights, model)

    @each([0, 0.9])
    def test_scaffold(self, momentum):
        state, model = self.after_three_rounds("scaffold", momentum), self.first
        own = np.zeros((12, len(model)))
        for round, ids in self.cohorts():
            shared, models = own.mean(axis=0), []
            for id in ids:
                shift = shared - own[id]
                weights, steps = self.trained(model, id, round, lambda _, shift=shift: shift)
                counted = sum((1 - momentum**k) / (1 - momentum) for k in range(1, steps + 1))
                own[id] += (model - weights) / (counted * RATE) - shared
                models.append(weights)
            model = np.mean(models, axis=0)
        self.assert_same_change(state.weights, model)
        self.assert_close(state.of("client")["control"], own.mean(axis=0))

    def test_fedrep(self):
        state = self.after_three_rounds({"name": "fedrep", "head_epochs": 3}, 0.9)
        model, heads = self.first.copy(), {}
        for round, ids in self.cohorts():
            bodies = []
            for id in ids:
                start = np.concatenate([model[: HEAD.start], heads.get(id, model[HEAD])])
                start, _ = self.trained(start, id, round, epochs=3, only=HEAD)
                weights, _ = self.trained(start, id, round, only=slice(HEAD.start))
                heads[id] = weights[HEAD]
                bodies.append(weights[: HEAD.start])
            model[: HEAD.start] = np.mean(bodies, axis=0)
        self.assert_same_change(state.weights, model)
        self.assert_own_models(
            state, {id: np.append(model[: HEAD.start], heads[id]) for id in heads}
        )

    def test_ditto(self):
        state = self.after_three_rounds({"name": "ditto", "strength": 0.5}, 0.9)
        model, own = self.first, {}
        for round, ids in self.cohorts():
            for id in ids:
                start = own.get(id, model)
                own[id], _ = self.trained(start, id, round, lambda w, g=model: 0.5 * (w - g))
            model = np.mean([self.trained(model, id, round)[0] for id in ids], axis=0)
        self.assert_same_change(state.weights, model)
        self.assert_own_models(state, own)


class OwnModels(Case):
    def setUp(self):
        super().setUp()
        self.project(body=NORMED_BODY)

    def test_batch_norm_stays_with_each_participant_strikers_too(self):
        settings = {"client": "fedbn", "warmup.rounds": 0, "defence": "weak_dp", "noise": 0.01}
        simulation, engine = self.simulation(settings)
        first, named = ServerState.first(simulation), simulation.workload.layout.named
        outcome = run_round(simulation, engine, first)
        state, id = outcome.state, int(outcome.sent.ids[~outcome.sent.striking][0])
        task = simulation.roster.honest_task(1, id)
        alone = named(first.weights + engine.train(first.weights, [task]).updates[0])
        own = named(own_model(simulation, state, state.weights, id))
        for name, values in named(state.weights).items():
            is_private = name.startswith(("bn.", "gain."))
            assert_array_equal(own[name], alone[name] if is_private else values)
            self.assertEqual(np.array_equal(values, named(first.weights)[name]), is_private)
            self.assertEqual(named(outcome.sent.updates)[name].any(), not is_private)

    def test_each_test_image_is_scored_by_an_honest_holder_of_its_class(self):
        settings = {"client": "fedrep", "layers.data.alpha": 0.3, "warmup.rounds": 0}
        simulation, engine = self.simulation({**settings, "layers.poison.sources": [0, 1, 3]})
        state = run_round(simulation, engine, ServerState.first(simulation)).state
        images, labels = simulation.test_source.examples_of(np.arange(60))
        network, right = EngineNetwork(simulation, engine, 1), 0
        attackers = [attacker.id for attacker in simulation.roster.attackers]
        for rows in (labels != 2, labels == 2):
            holders = own_models.dealt_to(simulation, labels[rows])
            for image, label, id in zip(images[rows], labels[rows], holders):
                self.assertNotIn(id, attackers)
                self.assertIn(label, simulation.source.labels[simulation.source.shares[id]])
                model = own_model(simulation, state, state.weights, id)
                right += network.logits(model, image[None]).argmax() == label
        scores = scores_of(simulation, engine, state)
        self.assertEqual(scores.clean.correct, right)
        overall = network.logits(state.weights, images).argmax(axis=1) == labels
        self.assertEqual(scores.of_global.clean.correct, overall.sum())

    @each(["scaffold", "fedbn", "fedrep", "ditto"])
    @pytest.mark.slow
    def test_a_resume_on_two_workers_changes_no_bit_and_scores_again(self, client):
        settings = {"client": client, "defence": ["foolsgold", "norm_clip"]}
        self.train(settings, rounds=2, out="run")
        resumed = self.train(solver=None, out="run", resume=True, rounds=4, workers=2)
        self.assert_same_run(resumed, self.train(settings))
        for name, value in fedcaffe.evaluate("run", workers=1).items():
            self.assertAlmostEqual(value, resumed.metrics[-1][name], 5)

    @each(
        [
            ("SGD or Nesterov", {"client": "scaffold", "solver.type": "Adam"}),
            ("local_rounds", {"client": "scaffold", "local_rounds": 2}),
            ("whole model", {"client": "fedbn", "defence": "crfl"}),
            ("uses its own", {"client": "ditto", "repair": "prune"}),
            ("a neuron for each", {"client": "fedrep", "defence": "deepsight", **WIDER}),
        ]
    )
    @pytest.mark.once
    def test_what_cannot_go_together_is_refused(self, message, settings):
        with self.assertRaisesRegex(fedcaffe.InputError, message):
            self.simulation(settings)
