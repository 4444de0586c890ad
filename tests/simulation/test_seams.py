"""The seams that attacks and defences are written on, on this Python's engine."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe import InputError
from fedcaffe.engines.tasks import Request, Task
from fedcaffe.methods.training import Hook
from fedcaffe.nets.caffemodel import read_blobs
from fedcaffe.nets.logits import log_softmax
from fedcaffe.runs.report import exhibits
from fedcaffe.simulation.rounds.cohort import Hooks, train_cohort
from fedcaffe.simulation.rounds.network import EngineNetwork
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState
from tests.engines.agreement.cases import layer
from tests.engines.test_training import before_the_classifier
from tests.simulation.seam_plugins import SETTINGS, Learner, Shrink
from tests.support import BODY, NORMED_BODY, Case, final_weights

SMOOTH = BODY.replace("ReLU", "TanH").replace("MAX", "AVE")
PLAIN_SGD = {"solver": {"momentum": 0, "weight_decay": 0}}


class NetworkCase(Case):
    def network(self, settings=None, **project):
        self.project(**project)
        self.opened, self.engine = self.simulation(settings)
        self.weights = self.opened.initial_weights()
        self.images, self.labels = self.opened.source.examples_of(np.arange(30))
        return EngineNetwork(self.opened, self.engine, 1)


class Networks(NetworkCase):
    def test_features_are_what_the_last_layer_reads(self):
        network = self.network(body=NORMED_BODY)
        seen = network.forward(self.weights, self.images, ["features", "logits", "pool", "conv"])
        matrix, bias = (e.of(self.weights) for e in self.opened.workload.layout.output_layer())
        self.assert_close(seen["logits"], seen["features"].reshape(30, -1) @ matrix.T + bias)
        self.assert_close(seen["logits"], network.logits(self.weights, self.images))
        assert_array_equal(seen["features"], seen["pool"])
        self.assert_close(seen["pool"], seen["conv"].reshape(30, 4, 4, 2, 4, 2).max(axis=(3, 5)))

    def test_the_input_gradient_is_the_derivative_of_each_images_loss(self):
        network = self.network(body=SMOOTH)
        gradient = network.input_gradient(self.weights, self.images, self.labels)
        direction = np.random.RandomState(0).normal(size=self.images.shape)

        def losses(step):
            logits = network.logits(self.weights, self.images + step * direction)
            return -log_softmax(logits)[np.arange(30), self.labels]

        slopes = (losses(0.005) - losses(-0.005)) / 0.01
        self.assert_close((gradient * direction).sum(axis=(1, 2, 3)), slopes, 1e-3)

    def test_a_gradient_inside_is_that_of_a_blobs_last_value(self):
        network = self.network()
        seed = np.eye(4)[self.labels]
        found = network.backward(self.weights, self.images, seed, ["features", "conv", "images"])
        matrix = self.opened.workload.layout.output_layer()[0].of(self.weights)
        self.assert_close(found["features"].reshape(30, -1), seed @ matrix)
        # After its ReLU in place, so also where that has cut a whole window to zero.
        self.assert_close(
            found["conv"].reshape(30, 4, 4, 2, 4, 2).sum(axis=(3, 5)), found["features"]
        )

    def test_training_on_given_images_is_a_participants_training(self):
        network = self.network({"layers.data.batch_size": 64})
        own = self.opened.source.examples_of(self.opened.source.shares[3])
        expected = self.engine.train(self.weights, [Task(1, 3, 2)]).updates[0]
        self.assert_close(network.train(self.weights, *own, epochs=2), expected)
        once = network.train(self.weights, *own, epochs=1)
        self.assert_close(network.train(self.weights, *own, epochs=1, rate=0.1), 2 * once)

    def test_bad_arguments_are_named(self):
        network = self.network(
            body=before_the_classifier(layer("Threshold", "propagate_down: false", "pool", "mine"))
        )
        weights, images = self.weights, self.images
        for cause, call in {
            "did you mean 'conv'": lambda: network.forward(weights, images, ["cnov"]),
            "floats of shape": lambda: network.forward(weights, images[:, 0]),
            "weights must be 300": lambda: network.logits(weights[1:], images),
            "from 0 to 3": lambda: network.train(weights, images, 4),
            "must have shape": lambda: network.backward(weights, images, np.ones(4)),
            "Threshold has no gradient": lambda: network.input_gradient(weights, images, 0),
        }.items():
            self.assertRaisesRegex(InputError, cause, call)


class ExtraLosses(NetworkCase):
    def test_its_value_and_gradient_are_added_to_the_nets(self):
        self.network({**PLAIN_SGD, "layers.data.batch_size": 64})
        plain = Task(1, 0, 1, gradients=True)
        trained = self.engine.train(
            self.weights, [plain, replace(plain, hook=Hook(((Shrink(), {}),)))]
        )
        images = self.opened.source.pixels(self.opened.source.shares[0])
        seen = EngineNetwork(self.opened, self.engine, 1).forward(self.weights, images)
        added = trained.gradients[1] - trained.gradients[0]
        matrix, bias = (e.of(added) for e in self.opened.workload.layout.output_layer())
        assert_allclose(bias, [0.1, 0, 0, 0], atol=1e-6)
        self.assert_close(matrix[0], 0.1 * seen["features"].mean(axis=0).ravel())
        losses = [trace[0, 0] for trace in trained.traces]
        assert_allclose(losses[1] - losses[0], 0.1 * seen["logits"][:, 0].mean(), atol=1e-6)


class Adversaries(Case):
    @pytest.mark.slow
    def test_a_learned_trigger_is_trained_and_scored_as_it_stands(self):
        self.project()
        settings = {"attack.method": SETTINGS["attack"]["method"], "report": True}
        run = self.train(settings)
        pattern = np.load(run.path / "checkpoint.npz")["adversary.pattern"]
        simulation, engine = self.simulation(settings)
        images, labels = simulation.test_source.examples_of(np.arange(60))
        keep, add = Learner().trigger({"pattern": pattern}).terms((1, 8, 8))
        drawn = (images * keep + add)[labels != 2]
        predicted = engine.logits(final_weights(run), [Request(drawn)])[0][0].argmax(1)
        self.assertAlmostEqual(run.metrics[-1]["attack_success"], (predicted == 2).mean(), 6)
        self.assertEqual([row["attack_success_0"] is None for row in run.metrics], [0, 1, 1, 1])
        self.assert_close(exhibits.load(run.path)["images"][-1, 0, :, :2], pattern[:, :2])

    def test_its_stamps_train_as_the_same_trigger_in_the_net_does(self):
        self.project()
        self.write(
            "mine.py",
            """
            import fedcaffe
            from layers.poisoning.triggers import Pixels

            class Moved(fedcaffe.Adversary):
                def trigger(self, state):
                    pixels = Pixels(origin=(3, 1), size=(1, 2), gap=(1, 1))
                    return [pixels.stamp((1, 8, 8), part) for part in range(4)]
            """,
        )
        expected = self.train({"layers.poison.trigger.origin": [3, 1]})
        self.assert_same_run(self.train({"attack.method": "mine:Moved"}), expected)

    @pytest.mark.slow
    def test_slips_on_the_seams_are_named(self):
        self.project()
        bases = {"attack.method": "Adversary", "attack.training": "Training"}
        bases.update(defence="defences.Mean", server_optimizer="ServerOptimizer")
        for key, method, returned, rule in (
            ("attack.method", "plan", "None", "must return (Strike, state dict)"),
            ("attack.method", "plan", "Strike(extra=(np.ones((2, 8, 8)), 0)), {}", "(N, 1, 8, 8)"),
            ("attack.method", "plan", "Strike(training=1), {}", "a list of Trainings"),
            ("attack.method", "trigger", "np.ones(3)", "must return a Stamp"),
            ("attack.method", "trigger", "[Stamp(np.ones(1), np.ones(1))] * 2", "layer's 4, not 2"),
            ("attack.method", "test_set", "np.ones((2, 1, 8, 8)), [0, 9]", "from 0 to 3"),
            ("attack.training", "loss", "1.0", "must return (loss, gradients)"),
            (
                "attack.training",
                "loss",
                "1.0, {'logits': np.ones(4)}",
                "gradient at logits of shape",
            ),
            ("defence", "broadcast", "given[0].weights", "must return (weights, state dict)"),
            ("defence", "local_hooks", "None", "(Training, dict of arrays) pairs"),
            ("defence", "finalize", "given[0].weights * np.nan", "finite weights"),
            ("server_optimizer", "step", "0.1, {}", "a change of shape (300,)"),
        ):
            self.write(
                "mine.py",
                "import numpy as np, fedcaffe.defences\nfrom fedcaffe import Strike\n"
                f"from layers import Stamp\nclass Mine(fedcaffe.{bases[key]}):\n"
                f"    def {method}(self, *given): return {returned}",
            )
            train = ["train", "--solver", ".", "--workers", 1, "--set", f"{key}=mine:Mine"]
            self.assert_refused(train, f"mine:Mine.{method}", rule)


class DefenceHooks(Case):
    def test_fedprox_pulls_honest_participants_back_and_not_strikers(self):
        self.project(experiment="cohort: 4\nlocal_epochs: 2\nattack: {attackers: 1, shots: multi}")
        settings = {**PLAIN_SGD, "layers.data.batch_size": 256}
        simulation, engine = self.simulation({**settings, "client": {"name": "fedprox", "mu": 2}})
        state = ServerState.first(simulation)
        found = run_round(simulation, engine, state).sent
        plain = train_cohort(*self.simulation(settings), state, Hooks()).sent
        first_steps = engine.train(state.weights, [Task(1, id, 1) for id in found.ids]).updates
        # The second step's gradient gains mu times the first step.
        expected = plain.updates - 0.05 * 2 * first_steps * ~found.striking[:, None]
        self.assert_close(found.updates, expected)
        self.assertEqual(found.striking.sum(), 1)

    def test_crfl_sends_a_clipped_and_noisy_model_and_saves_a_clipped_one(self):
        self.project()
        settings = {"defence": {"name": "crfl", "bound": 1.3, "start": 1, "sigma": 0.05}}
        simulation, engine = self.simulation(settings)
        state = replace(ServerState.first(simulation), round=2)
        outcome = run_round(simulation, engine, state)
        noise = outcome.before.weights - state.weights * 1.2 / np.linalg.norm(state.weights)
        self.assertAlmostEqual(noise.std(), 0.05, delta=0.006)
        self.assert_close(
            outcome.state.weights, outcome.before.weights + outcome.sent.updates.mean(0)
        )
        run, layout = self.train(settings), simulation.workload.layout
        saved = layout.from_blobs(read_blobs(run.path / "final.caffemodel"), "")
        self.assert_close(saved, final_weights(run) * 1.3 / np.linalg.norm(final_weights(run)))
        logits = engine.logits(saved, [Request(np.arange(60))])[0][0]
        loss = -log_softmax(logits)[np.arange(60), simulation.test_source.labels].mean()
        self.assertAlmostEqual(run.metrics[-1]["loss"], loss, 5)

    def test_the_servers_noise_does_not_depend_on_what_the_defence_draws(self):
        self.project(experiment="rounds: 1\ncohort: 4\nnoise: 0.1\nreport: false")
        drawing = {"name": "weak_dp", "sigma": 0, "bound": 1e6}
        self.assert_close(
            final_weights(self.train({"defence": drawing})), final_weights(self.train())
        )


class AllTogether(Case):
    @pytest.mark.slow
    def test_workers_and_resumes_change_no_bit(self):
        self.project(body=NORMED_BODY)
        whole = self.train(SETTINGS, rounds=5)
        self.train(SETTINGS, rounds=2, out="run", workers=2)
        self.train(SETTINGS, rounds=3, out="run", resume=True)
        self.assert_same_run(self.train(solver=None, rounds=5, out="run", resume=True), whole)
        models = (Path(folder, "final.caffemodel").read_bytes() for folder in ("run", whole.path))
        self.assertEqual(*models)
        owned = {name for name in np.load("run/checkpoint.npz") if "." in name}
        self.assertEqual(owned, {"adversary.pattern", "defence.sent", "optimizer.momentum"})
