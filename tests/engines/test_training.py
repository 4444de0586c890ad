"""What a participant's training must do, on this Python's engine."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedcaffe import RunError
from fedcaffe.engines.tasks import RateDrops, Request, Task
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState
from tests.support import (
    BODY,
    ENGINE,
    LOSS,
    NORMED_BODY,
    Case,
    caffe,
    final_weights,
    inputs,
    user_layer,
)

# One more parameter, whose gradient is always 1.
UNIT_GRADIENT = (
    BODY
    + 'layer { name: "one" type: "DummyData" top: "one" dummy_data_param { shape { dim: 1 } data_filler { value: 1 } } }\n'
    + user_layer("Gain", "one", "unit", "0")
    + user_layer("SumLoss", "unit", "total", extra="loss_weight: 1")
)


def before_the_classifier(layer):
    body = BODY.replace('bottom: "pool" top: "fc"', 'bottom: "mine" top: "fc"')
    return body.replace('layer { name: "fc"', layer + 'layer { name: "fc"')


class LocalTraining(Case):
    def test_a_round_of_full_batch_steps_is_one_step_on_the_pooled_data(self):
        self.project(experiment="rounds: 1\ncohort: 12\ndefence: {weighted: true}")
        simulation, engine = self.simulation({"layers.data": {"batch_size": 256, "holdout": 0}})
        start = ServerState.first(simulation)
        step = run_round(simulation, engine, start).state.last_step

        self.write("pooled.prototxt", inputs(data=(256, 1, 8, 8), label=(256,)) + BODY + LOSS)
        self.edit("solver.prototxt", "net.prototxt", "pooled.prototxt")
        solver, layout = caffe.SGDSolver("solver.prototxt"), simulation.workload.layout
        (self.folder / "start").write_bytes(layout.to_caffemodel(layout.tensors(start.weights)))
        solver.net.copy_from("start")
        solver.net.blobs["data"].data[...] = simulation.source.images / 255
        solver.net.blobs["label"].data[...] = simulation.source.labels
        solver.step(1)
        pooled = {name: [blob.data for blob in blobs] for name, blobs in solver.net.params.items()}
        self.assert_close(step, layout.from_blobs(pooled, "") - start.weights)

    def test_neither_momentum_nor_an_attackers_rate_leaks(self):
        self.project(body=UNIT_GRADIENT)
        simulation, engine = self.simulation({"solver": {"base_lr": 0.1, "weight_decay": 0}})
        weights = simulation.initial_weights()
        kept = weights.copy()
        strike = Task(1, 2, 1, part=0, schedule=RateDrops(0.5, ()))
        tasks = [Task(1, 0, 1), Task(1, 1, 1), strike, Task(1, 3, 1), Task(1, 4, 2)]
        moved = [engine.train(weights, [task]).updates[0, -1] for task in tasks]
        assert_allclose(moved, [-0.1, -0.1, -0.5, -0.1, -0.29], rtol=1e-6)
        np.testing.assert_array_equal(weights, kept)

    def test_an_attackers_rate_falls_and_its_momentum_with_it_unless_told_not_to(self):
        self.project(body=UNIT_GRADIENT)
        simulation, engine = self.simulation(
            {"solver.weight_decay": 0, "attack": {"epochs": 6, "rate": 0.05}}
        )
        attacker = simulation.roster.attackers[0]
        batches = -(-simulation.roster.sizes[attacker.id] // 8)
        self.assertEqual(
            simulation.roster.strike_task(2, attacker).schedule,
            (0.05, (2 * batches, 5 * batches), True),
        )
        moves = {True: 1 + 0.1 * 1.9 + 0.01 * 2.71, False: 1 + (0.9 + 0.1) + (0.9 + 0.01)}
        for drops in (True, False, True):
            task = Task(1, 0, 3, schedule=RateDrops(1, (1, 2), drops), gradients=True)
            trained = engine.train(simulation.initial_weights(), [task])
            assert_allclose(trained.updates[0, -1], -moves[drops], rtol=1e-6)
            assert_allclose(trained.gradients[0, -1], 3)

    def test_an_epoch_is_one_pass_whatever_iter_size(self):
        self.project()
        equal = {"partition": "equal", "participants": 10}  # Three batches of eight.

        def trained(batch_size, **solver):
            settings = {"layers.data": {**equal, "batch_size": batch_size}, "local_epochs": 2}
            simulation, engine = self.simulation({**settings, "solver": solver})
            task = replace(simulation.roster.honest_task(1, 0), gradients=True)
            return engine.train(simulation.initial_weights(), [task])

        for iter_size, batch_size in ((16, 24), (2, 16)):
            found, expected = trained(8, iter_size=iter_size), trained(batch_size)
            self.assert_close(found.updates, expected.updates)
            self.assert_close(found.gradients, expected.gradients)
        # Caffe clips the sum of a step's gradients, and then takes their mean.
        short, whole = (trained(8, iter_size=size, clip_gradients=0.5) for size in (16, 3))
        self.assert_close(short.updates, whole.updates)

    def test_ragged_shares_with_batch_norm(self):
        self.write(
            "ragged.py",
            """
            import layers, numpy as np
            class Ragged(layers.Partition):
                def split(self, labels, participants, alpha, seed):
                    return np.split(np.arange(193), [1, 64, 128])
            """,
        )
        self.project(body=NORMED_BODY)
        data = {"partition": "ragged:Ragged", "participants": 4, "batch_size": 64}
        simulation, engine = self.simulation({"layers.data": data})
        tasks = [simulation.roster.honest_task(1, participant) for participant in range(4)]
        trained = engine.train(simulation.initial_weights(), tasks)
        self.assertEqual(
            [trace[:, 2].tolist() for trace in trained.traces], [[1], [63], [64], [64, 1]]
        )
        self.assertTrue(np.isfinite(trained.updates).all())
        alone = self.simulation({"layers.data": data})[1].train(
            simulation.initial_weights(), tasks[:1]
        )
        np.testing.assert_array_equal(alone.updates[0], trained.updates[0])

    def test_batch_norm_moves_a_tenth_of_the_way_to_the_batchs_statistics(self):
        norm = 'layer { name: "bn" type: "BatchNorm" bottom: "data" top: "even" batch_norm_param { moving_average_fraction: 0.9 } }\n'
        self.project(body=norm + BODY.replace('bottom: "data"', 'bottom: "even"'))
        simulation, engine = self.simulation({"layers.data.batch_size": 256})
        pixels = simulation.source.pixels(simulation.source.shares[0])
        update = engine.train(simulation.initial_weights(), [Task(1, 0, 1)]).updates[0]
        assert_allclose(
            update[-2:], [0.1 * pixels.mean(), 0.1 * (pixels.var(ddof=1) - 1)], rtol=1e-4
        )

    def test_training_leaves_the_evaluated_model_alone(self):
        self.project(body=NORMED_BODY)
        simulation, engine = self.simulation()
        weights, request = simulation.initial_weights(), Request(np.arange(30))
        before = engine.logits(weights, [request])
        engine.train(weights, [replace(simulation.roster.honest_task(1, 0), steps=5)])
        np.testing.assert_array_equal(engine.logits(weights, [request]), before)


class Reproducibility(Case):
    @pytest.mark.slow
    def test_one_seed_gives_one_run_on_any_number_of_workers(self):
        dropout = 'layer { name: "drop" type: "Dropout" bottom: "noisy" top: "mine" dropout_param { dropout_ratio: 0.2 } }\n'
        self.project(body=before_the_classifier(user_layer("Jitter", "pool", "noisy") + dropout))
        first = self.train()
        self.assert_same_run(first, self.train(workers=2))
        self.assertFalse(np.array_equal(final_weights(first), final_weights(self.train(seed=2))))


class UsersLayers(Case):
    @pytest.mark.slow
    def test_a_layer_that_raises_is_named_with_its_exception(self):
        self.project(body=before_the_classifier(user_layer("FailsInForward", "pool", "mine")))
        for workers in (1, 2):
            with self.assertRaisesRegex(
                RunError, r"net.prototxt, line \d+: layer 'mine' raised"
            ) as caught:
                self.train(workers=workers)
            self.assertIsInstance(caught.exception.__cause__, ZeroDivisionError)

    @pytest.mark.slow
    def test_a_layer_that_feeds_no_loss_sees_every_batch_with_its_labels(self):
        python = 'python_param { module: "tests.layers.user_layers" layer: "Confusions" }'
        for top in ("", 'top: "count"'):
            wiring = f'name: "count" type: "Python" bottom: "fc" bottom: "label" {top}'
            self.project(body=BODY + f"layer {{ {wiring} {python} }}\n")
            simulation, engine = self.simulation()
            weights, log = simulation.initial_weights(), self.write("confusions", "")
            engine.train(weights, [simulation.roster.honest_task(1, 0)])
            seen = np.loadtxt(log, int)[:, 0]
            self.assertEqual(
                sorted(seen), sorted(simulation.source.labels[simulation.source.shares[0]])
            )
            log.write_text("")
            request = Request(np.arange(20), (None, -1), simulation.workload.poison)
            logits = engine.logits(weights, [request])[0]
            labels, predicted = np.loadtxt(log, int).T
            self.assertEqual(labels.tolist(), [0, 1, 2, 3] * 5 + [2] * 20)
            np.testing.assert_array_equal(predicted, logits.argmax(2).ravel())
            self.project()
            self.assert_close(logits, self.simulation()[1].logits(weights, [request])[0])

    @pytest.mark.slow
    def test_an_exception_from_setup_is_bad_input(self):
        self.project(body=before_the_classifier(user_layer("FailsInSetup", "pool", "mine")))
        check = ["check", "--solver", "solver.prototxt"]
        self.assert_refused(
            check, "net.prototxt, line 21: layer 'mine'", "KeyError('no such thing')"
        )

    def test_a_missing_gpu_or_engine_is_bad_input(self):
        self.project()
        train = ["train", "--solver", "solver.prototxt", "--workers", "1"]
        self.assert_refused([*train, "--gpu", "99"], "--gpu 99")
        self.assert_refused([*train, "--gpu", "first"], "ids such as 0,1")
        if ENGINE == "torch":
            self.assert_refused([*train, "--engine", "caffe"], "real Caffe does not import")
        self.assertFalse((self.folder / "runs").exists())
