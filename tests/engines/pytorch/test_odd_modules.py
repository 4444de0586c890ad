"""Whatever its habits, a module trains as plain PyTorch would train it."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_array_equal
from torch import nn

import fedcaffe
from fedcaffe.simulation.rounds.network import EngineNetwork
from tests.engines.pytorch import odd_models as models
from tests.support import SOLVER, Case, each

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

TRACED = "Base NormAfterZeros FrozenInTrain NumpySizes".split()
AS_IT_IS = (
    "Checkpointed CheckpointedTheOldWay Renormed BufferSetThroughData Clamped LateBranch LateThaw "
    "NoGradBackbone UnusedHead EveryOtherStep RunningMaximum MaximumFromMinusInfinity Teacher Masks "
    "GradientHook OwnBackward HookOnItself Squeezing OwnProduct weight_norm old_weight_norm "
    "spectral_norm old_spectral_norm scripted"
).split()
FORTY_STEPS = {"layers.data": {"partition": "equal", "participants": 6}, "local_epochs": 8}


def named(name):
    return f"{models.__name__}:{name}"


class InLockStep(Case):
    def assert_trains_as(self, net, settings, optimizer=None):
        self.project(**({"solver": optimizer[0]} if optimizer else {}))
        simulation, engine = self.simulation({**FORTY_STEPS, **settings})
        architecture, start = simulation.workload.architecture, simulation.initial_weights()
        other, task = (simulation.roster.honest_task(1, id) for id in (1, 0))
        self.assertEqual(task.steps, 40)
        # After another participant, who must leave nothing behind.
        after = simulation.workload.state_dict(
            start + engine.train(start, [other, task]).updates[1]
        )
        before = simulation.workload.state_dict(start)
        for tensor in net.buffers():
            tensor.data = tensor.data.contiguous()
        net.load_state_dict({name: torch.tensor(values) for name, values in before.items()})
        net.train()
        plain = torch.optim.SGD(net.parameters(), 0.05, 0.9, weight_decay=5e-4)
        plain = optimizer[1](net.parameters()) if optimizer else plain
        for batch in itertools.islice(simulation.source.batches(0, 1), task.steps):
            images, labels = map(torch.tensor, simulation.source.examples(batch))
            plain.zero_grad()
            F.cross_entropy(net(images), labels).backward()
            plain.step()
        expected = {name: tensor.numpy() for name, tensor in net.state_dict().items()}
        names = [name for name in before if not name.endswith("num_batches_tracked")]
        for name in names:  # Exactly what stayed as it was must do so here.
            if np.array_equal(expected[name], before[name]):
                assert_array_equal(after[name], before[name], name)
        moved = [name for name in names if not np.array_equal(expected[name], before[name])]
        origins = {name: np.nan_to_num(before[name], neginf=0) for name in moved}
        for group in (["peak"], ["bright_rows"], moved):
            if set(group) <= set(moved):
                found, wanted = (
                    np.concatenate([np.ravel(state[name] - origins[name]) for name in group])
                    for state in (after, expected)
                )
                self.assert_close(found, wanted)
        return architecture

    @each(TRACED + AS_IT_IS)
    def test_forty_steps(self, name):
        architecture = self.assert_trains_as(getattr(models, name)(), {"model": named(name)})
        self.assertEqual(architecture.why_not_traced is None, name in TRACED)

    @each({"Softmax": "Base", "SoftmaxAsItIs": "Renormed", "ExpOfLogSoftmax": "Base"}.items())
    def test_probabilities_train_as_their_logits(self, name, without):
        architecture = self.assert_trains_as(getattr(models, without)(), {"model": named(name)})
        self.assertIn("gives probabilities", architecture.how_it_runs())
        self.assertEqual(architecture.why_not_traced is None, name == "Softmax")

    def test_a_setting_picks_the_logits_of_a_pair(self):
        self.assert_trains_as(models.Base(), {"model": named("Pair"), "model_output": 1})
        check = ["check", "--solver", ".", "--set", f"model={named('Pair')}"]
        self.assert_refused(check, "0: torch.float32 of shape (4, 144)", "--set model_output=1")

    def test_adam_counts_each_parameters_own_steps(self):
        solver = SOLVER.replace("0.05", "0.001") + 'type: "Adam" delta: 1e-12'
        adam = solver, lambda each: torch.optim.Adam(each, 0.001, eps=1e-12, weight_decay=5e-4)
        net = models.EveryOtherStep()
        net.conv.bias.requires_grad_(False)  # Before BatchNorm, its gradient is rounding alone.
        settings = {"model": models.EveryOtherStep()}
        settings["model"].conv.bias.requires_grad_(False)
        self.assert_trains_as(net, settings, adam)


class InARun(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def final(self, name, **settings):
        run = self.train({"model": named(name), **settings})
        return run, torch.load(run.path / "final.pt")

    def test_buffers_that_a_first_pass_leaves_alone_move(self):
        self.assertGreater(self.final("NormAfterZeros")[1]["norm.running_mean"].abs().max(), 0)
        for name in ("RunningMaximum", "MaximumFromMinusInfinity"):
            _, state = self.final(name)
            self.assertTrue(0.7 < state["peak"] < 1 and state["bright_rows"] > 0)

    def test_a_frozen_parameter_moves_only_if_the_module_moves_it(self):
        rough = {"noise": 0.01, "attack.sending": "ipm"}
        simulation, _ = self.simulation({"model": named("Teacher")})
        before = simulation.workload.state_dict(simulation.initial_weights())
        _, after = self.final("Teacher", **rough)
        assert_array_equal(after["teacher.bias"], before["teacher.bias"])
        self.assertFalse(np.array_equal(after["teacher.weight"], before["teacher.weight"]))

    def test_masks_learn_and_come_back_from_both_kinds_of_file(self):
        run, state = self.final("Masks", rounds=6)
        self.assertGreater(run.metrics[-1]["accuracy"], 0.9)
        for name in ("keeps", "blind", "order", "hash"):
            torch.testing.assert_close(state[name], models.Masks().state_dict()[name])
        for file in ("own.safetensors", "own.pt"):
            self.succeed("export", run.path, file, *["--half"] * file.endswith(".pt"))
            scores = fedcaffe.evaluate(run, weights=file, workers=1)
            self.assertEqual(scores["accuracy"], pytest.approx(run.metrics[-1]["accuracy"]))

    @pytest.mark.slow
    def test_a_plain_attribute_gives_one_result_on_any_workers(self):
        settings = {"model": named("EveryOtherStep")}
        self.assert_same_run(self.train(settings), self.train(settings, workers=2))

    @pytest.mark.slow
    def test_a_count_in_the_class_is_refused_where_workers_would_disagree(self):
        with self.assertRaisesRegex(fedcaffe.InputError, "CountsInItsClass.calls.*--workers 1"):
            self.train({"model": named("CountsInItsClass")}, workers=2)

    @each(
        "weight_norm old_weight_norm spectral_norm old_spectral_norm OwnProduct UnusedHead".split()
    )
    def test_the_last_layer_is_its_matrix_and_the_features_are_its_input(self, name):
        simulation, engine = self.simulation({"model": named(name)})
        layout, weights = simulation.workload.layout, simulation.initial_weights()
        matrix, bias, *_ = layout.output_layer()
        self.assertEqual((matrix.shape, bias.shape), ((4, 144), (4,)))
        self.assertTrue(matrix.layer.startswith("fc"))
        net, images = getattr(models, name)().eval(), simulation.source.pixels(np.arange(3))
        state = simulation.workload.state_dict(weights)
        net.load_state_dict({key: torch.tensor(values) for key, values in state.items()})
        found = EngineNetwork(simulation, engine, 1).forward(weights, images)["features"]
        self.assert_close(found, net.features(torch.tensor(images)).detach())

    def test_a_bare_squeeze_scores_and_differentiates_a_batch_of_one(self):
        run, _ = self.final("Squeezing", **{"evaluation.images": 26, "rounds": 2})
        self.assertTrue(np.isfinite(run.metrics[-1]["loss"]))
        simulation, engine = self.simulation({"model": named("Squeezing")})
        network, weights = EngineNetwork(simulation, engine, 1), simulation.initial_weights()
        images, seed = simulation.source.pixels(np.arange(2)), np.eye(4)[:2]
        for tap in ("images", "features"):
            one, two = (network.backward(weights, images[:n], seed[:n], [tap]) for n in (1, 2))
            self.assert_close(one[tap], two[tap][:1])

    def test_input_gradients_pass_a_checkpoint_and_are_refused_under_no_grad(self):
        gradients = []
        for name in ("Base", "CheckpointedTheOldWay"):
            simulation, engine = self.simulation({"model": named(name)})
            given = simulation.initial_weights(), simulation.source.pixels(np.arange(3)), 2
            gradients.append(EngineNetwork(simulation, engine, 1).input_gradient(*given))
        self.assert_close(*gradients)
        with self.assertRaisesRegex(fedcaffe.InputError, "passes no gradient back to its inputs"):
            self.train({"model": named("NoGradBackbone"), "attack.method": "a3fl"})

    def test_the_run_says_that_a_model_is_random_in_testing(self):
        with self.assertLogs("fedcaffe", "WARNING") as logged:
            run, _ = self.final("AlwaysDropping", rounds=1)
        self.assertIn("is random in testing", logged.output[0])
        self.assertIn("random in testing", run.info["model"])
        self.assertNotIn("random", self.final("Base", rounds=1)[0].info["model"])

    def test_what_cannot_be_federated_is_refused(self):
        for name, fragment in {
            "Complex": "view_as_real",
            "GrowsABuffer": "'mean' gets its",
        }.items():
            self.assert_refused(["train", "--solver", ".", f"--set=model={named(name)}"], fragment)

    def test_a_state_dict_in_a_newer_pickle_is_not_called_damaged(self):
        torch.save(models.Base().state_dict(), "new.pt", pickle_protocol=4)
        check = ["check", "--solver", ".", f"--set=model={named('Base')}", "--weights", "new.pt"]
        self.assert_refused(check, "pickle_protocol=4", "Save its state dict again")


class TheCallersState(Case):
    @each([None, named("Base"), named("AlwaysDropping"), named("Renormed")])
    def test_its_modes_are_neither_felt_nor_changed(self, model):
        self.project()
        settings = {"model": model, "rounds": 2}
        expected = self.train(settings)
        for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
            with mode:
                before = torch.is_grad_enabled()
                self.assert_same_run(self.train(settings), expected)
                self.assertEqual(torch.is_grad_enabled(), before)
        self.addCleanup(torch.set_grad_enabled, True)
        run = self.train(settings, on_round=lambda round: torch.set_grad_enabled(False) and None)
        self.assert_same_run(run, expected)

    def test_its_generators_go_on_as_if_no_run_had_been(self):
        def draws():
            return random.random(), np.random.rand(), float(torch.rand(()))  # noqa: NPY002

        def seed():
            random.seed(5), np.random.seed(5), torch.manual_seed(5)  # noqa: NPY002

        self.project()
        seed()
        expected, found = [draws() for _ in range(3)], []
        seed()
        settings = {"model": named("AlwaysDropping"), "rounds": 2, "report": True}
        self.train(settings, on_round=lambda round: found.append(draws()))
        self.assertEqual([*found, draws()], expected)

    def test_a_class_that_is_handed_over_keeps_its_own_methods(self):
        class Local(models.Base):
            def forward(self, x):
                return super().forward(x)

        self.project()
        forward = Local.forward
        self.train({"rounds": 1}, model=Local)
        self.assertIs(Local.forward, forward)


class AnotherModule(Case):
    def test_a_resume_or_a_score_with_it_is_refused(self):
        def net(activation):
            return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), activation, nn.Linear(8, 4))

        self.project()
        run = self.train({"rounds": 2}, model=net(nn.ReLU()), out="run")
        for other in (nn.Sigmoid(), nn.ReLU6(), nn.LeakyReLU(1e-5)):
            with self.assertRaisesRegex(fedcaffe.InputError, "computes something else"):
                self.train(model=net(other), out="run", resume=True)
            with self.assertRaisesRegex(fedcaffe.InputError, "computes something else"):
                fedcaffe.evaluate(run, model=net(other), workers=1)
        resumed = self.train(model=net(nn.ReLU()), out="run", resume=True)
        self.assertEqual(resumed.last_round, 4)

    def test_under_other_versions_the_outputs_alone_decide(self):
        self.project()
        base, other = (
            self.simulation({"model": named(name)})[0].workload.architecture
            for name in ("Base", "Renormed")
        )
        elsewhere = {**base.identity, "versions": ["3.99", "9"], "steps": "others"}
        self.assertTrue(base.is_same_module(elsewhere))
        self.assertFalse(other.is_same_module(elsewhere))
