"""A user's `nn.Module` in place of the net."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fedcaffe
from benchmarks.models import MnistNet
from fedcaffe.config.dba.checkpoints import to_state_dict
from tests.engines.pytorch import user_models as models
from tests.methods.quick import ATTACKS, DEFENDING
from tests.simulation.seam_plugins import SETTINGS as SEAMS
from tests.support import Case, each, final_weights

TRACED = "plain batch_norm frozen tied lazy Functional".split()
AS_IT_IS = "counting_batch_norm group_norm layer_norm Buffers WithLogits InPlace".split()
AS_IT_IS += ["Counting", "Reversing"]
TWINS = "smooth", "smooth_with_a_hook"


def named(name):
    return f"{models.__name__}:{name}"


def as_tensors(state):
    return {name: torch.tensor(values) for name, values in state.items()}


class ModuleCase(Case):
    def assert_trains_as_a_plain_loop(self, simulation, engine, net):
        start = simulation.initial_weights()
        rule, task = simulation.workload.rule, simulation.roster.honest_task(1, 0)
        before = simulation.workload.state_dict(start)
        after = simulation.workload.state_dict(start + engine.train(start, [task]).updates[0])
        net.load_state_dict(as_tensors(before), strict=True)
        optimizer = torch.optim.SGD(net.parameters(), rule.base_lr, 0.9, weight_decay=5e-4)
        for batch in itertools.islice(simulation.source.batches(0, 1), task.steps):
            images, labels = map(torch.tensor, simulation.source.examples(batch))
            optimizer.zero_grad()
            output = net(images)
            F.cross_entropy(getattr(output, "logits", output), labels).backward()
            optimizer.step()
        names = [name for name in before if not name.endswith("num_batches_tracked")]
        found, expected = (
            np.concatenate([np.ravel(np.asarray(state[name]) - before[name]) for name in names])
            for state in (after, net.state_dict())
        )
        self.assert_close(found, expected)

    def assert_scores_as_reported(self, run, net):
        net.load_state_dict(torch.load(run.path / "final.pt", weights_only=True), strict=True)
        data = np.load("data.npz")
        images, labels = torch.tensor(data["x_test"]) / 255, torch.tensor(data["y_test"]).long()
        with torch.no_grad():
            output = net.eval()(images)
        logits, last = getattr(output, "logits", output), run.metrics[-1]
        self.assertAlmostEqual(last["accuracy"], np.mean((logits.argmax(1) == labels).numpy()), 6)
        self.assert_close(last["loss"], float(F.cross_entropy(logits, labels)))


class Training(ModuleCase):
    @each(TRACED + AS_IT_IS)
    def test_it_trains_as_a_plain_loop_and_says_how_it_runs(self, name):
        self.project()
        simulation, engine = self.simulation({"model": named(name)})
        way = "traced into" if name in TRACED else "as it is, without the fast paths"
        self.assertIn(f"runs {way}", "\n".join(simulation.notices()))
        net = getattr(models, name)()
        net.eval()(torch.zeros(2, 1, 8, 8))
        self.assert_trains_as_a_plain_loop(simulation, engine, net.train())

    def test_a_module_that_equals_mnistnet_gives_the_prototxts_update(self):
        settings = {"layers.data.participants": 80, "attack.epochs": 2}
        simulation, engine = self.simulation(settings, "demo")
        start, roster = simulation.initial_weights(), simulation.roster
        tasks = [roster.honest_task(11, 0), roster.strike_task(11, roster.attackers[0])]
        expected = engine.train(start, tasks).updates
        torch.save(as_tensors(to_state_dict(start, simulation.workload.layout)), "start.pt")
        settings.update(model=MnistNet, weights="start.pt")
        simulation, engine = self.simulation(settings, "demo")
        self.assertIsNone(simulation.workload.architecture.why_not_traced)
        np.testing.assert_array_equal(simulation.initial_weights(), start)
        self.assert_close(engine.train(start, tasks).updates, expected)

    @each([*TRACED, *AS_IT_IS, "dropout", "channel_dropout", "Skipping"])
    def test_final_pt_loads_strictly_and_scores_what_was_reported(self, name):
        self.project()
        run = self.train({"model": named(name), "rounds": 2})
        self.assert_scores_as_reported(run, getattr(models, name)())

    @pytest.mark.slow
    def test_frozen_weights_and_constants_stay_under_noise_and_forged_updates(self):
        self.project()
        rough = {"noise": 0.01, "attack.sending": "ipm", "rounds": 3}
        for name, key in (("frozen", "0.weight"), ("Buffers", "centre"), ("Buffers", "order")):
            simulation, _ = self.simulation({"model": named(name)})
            before = simulation.workload.state_dict(simulation.initial_weights())
            after = torch.load(self.train({"model": named(name), **rough}).path / "final.pt")
            np.testing.assert_array_equal(after[key], before[key])

    def test_dropout_is_on_in_training(self):
        self.project()
        for name in ("dropout", "channel_dropout"):
            updates = []
            for model in (named(name), lambda: models.stack(torch.nn.Identity())):
                simulation, engine = self.simulation({"model": model})
                task = simulation.roster.honest_task(1, 0)
                updates.append(engine.train(simulation.initial_weights(), [task]).updates[0])
            self.assertGreater(np.abs(np.subtract(*updates)).max(), 0.1 * np.abs(updates).max())

    def test_a_last_batch_of_one_image_passes_batch_norm_on_features(self):
        self.project()
        data = {"partition": "equal", "participants": 48, "batch_size": 4}
        run = self.train({"model": named("batch_norm_on_features"), "layers.data": data})
        self.assertTrue(np.isfinite(final_weights(run)).all())

    def test_it_starts_from_the_modules_own_weights_and_leaves_a_given_one_alone(self):
        self.project()
        net = models.batch_norm()
        net(torch.rand(5, 1, 8, 8))
        torch.save(net.state_dict(), "own.pt")
        for model in (net, {"name": named("pretrained"), "file": "own.pt"}):
            simulation, _ = self.simulation({"model": model})
            state = simulation.workload.state_dict(simulation.initial_weights())
            self.train(model=model)
            for name, values in torch.load("own.pt").items():
                np.testing.assert_array_equal(state[name], values)
                np.testing.assert_array_equal(net.state_dict()[name], values)

    def test_tracing_moves_no_buffer(self):
        self.project()
        simulation, _ = self.simulation({"model": named("Counting")})
        self.assertEqual(simulation.initial_weights()[-1], 3)

    def test_the_seed_decides_the_first_weights(self):
        self.project()
        first, again, other = (
            self.simulation({"model": named("plain"), "seed": seed})[0].initial_weights()
            for seed in (1, 1, 2)
        )
        np.testing.assert_array_equal(first, again)
        self.assertFalse(np.array_equal(first, other))


class TheRestOfTheTool(ModuleCase):
    @each(["dropout", "channel_dropout", "Skipping", "Buffers"])
    @pytest.mark.slow
    def test_workers_and_a_resume_change_no_bit(self, name):
        self.project()
        whole = self.train({"model": named(name)})
        self.train({"model": named(name), "rounds": 2}, out=name, workers=2)
        resumed = fedcaffe.train(out=name, resume=True, rounds=4, workers=1, gpu="none")
        self.assert_same_run(resumed, whole)

    @pytest.mark.slow
    def test_a_class_that_no_worker_could_import(self):
        class Local(models.WithLogits):
            pass

        self.project()
        run = self.train(model=Local, workers=2, out="run")
        self.assert_same_run(run, self.train(model=models.WithLogits))
        self.assertEqual(len(self.train(model=Local, out="run", resume=True, rounds=5).metrics), 5)

        # A lone warm-up has workers of its own, which get the class at second hand.
        shared = {"warmup.rounds": 2, "model": Local}
        flags = {"solver": ".", "settings": shared, "workers": 2, "gpu": "none"}
        with self.assertNoLogs("fedcaffe", "WARNING"):
            sweep = fedcaffe.sweep(grid={"defence.name": ["mean", "median"]}, **flags)
        self.assert_same_run(sweep.runs[0], self.train(shared))

    @pytest.mark.slow
    def test_a_sweep_over_lambdas_and_scoring_again(self):
        self.project()
        makers = [lambda: models.plain(5), lambda: models.group_norm()]
        flags = {"workers": 1, "gpu": "none"}
        sweep = fedcaffe.sweep(grid={"model": makers}, solver="solver.prototxt", **flags)
        runs = {run.settings["model.name"]: run for run in sweep.runs}
        for make, name in zip(makers, sorted(runs)):
            self.assert_scores_as_reported(runs[name], make())
            scores = fedcaffe.evaluate(runs[name], model=make, **flags)
            self.assert_close(scores["loss"], runs[name].metrics[-1]["loss"], 1e-6)

    def assert_its_trace_takes_the_same_steps(self, settings):
        self.project()
        settings = {**settings, "rounds": 2, "warmup.rounds": 0}
        traced, as_it_is = (self.train({**settings, "model": named(name)}) for name in TWINS)
        self.assertEqual(
            [run.info["model"][:6] for run in (traced, as_it_is)], ["traced", "as it "]
        )
        first = self.simulation({"model": named(TWINS[0])})[0].initial_weights()
        self.assert_close(final_weights(as_it_is) - first, final_weights(traced) - first, 1e-3)

    def test_both_ways_agree_under_the_seams(self):
        self.assert_its_trace_takes_the_same_steps(SEAMS)

    @each(DEFENDING)
    @pytest.mark.slow
    def test_both_ways_agree_under_the_defence(self, name):
        self.assert_its_trace_takes_the_same_steps({**DEFENDING[name], "cohort": 7})

    @each(ATTACKS)
    @pytest.mark.slow
    def test_both_ways_agree_under_the_attack(self, name):
        self.assert_its_trace_takes_the_same_steps(ATTACKS[name])

    @pytest.mark.slow
    def test_the_run_folder_has_the_users_file_a_report_with_grad_cam_and_an_export(self):
        self.project()
        self.write("mine.py", Path(models.__file__).read_text())
        for name in ("batch_norm", "group_norm"):
            run = self.train({"model": f"mine:{name}", "report": True, "rounds": 2})
            self.assertTrue((run.path / "mine.py").is_file())
            self.assertEqual(np.load(run.path / "exhibits.npz")["maps"].shape[-2:], (8, 8))
            self.assertIn(run.info["model"], (run.path / "report.html").read_text())
            self.succeed("export", run.path, f"{name}.pt")
            exported, final = torch.load(f"{name}.pt"), torch.load(run.path / "final.pt")
            torch.testing.assert_close(exported, final)

    def test_arguments_come_from_the_command_line_and_from_python(self):
        self.project()
        for settings in ({"model.width": 13}, {"model": {"width": 13}}):
            run = self.train({**settings, "rounds": 1}, model=models.plain)
            self.assert_scores_as_reported(run, models.plain(13))
        self.assertTrue(fedcaffe.evaluate(run, model=models.plain, workers=1)["loss"])
        flags = "--set", f"model={named('plain')}", "--set", "model.width=13"
        self.assertIn("(13, 64)", self.succeed("check", "--solver", "solver.prototxt", *flags))


class BadInput(Case):
    def test_each_is_refused_before_any_work(self):
        self.project()
        for model, fragment in {
            named("too_few_classes"): "the data has label 3, the net 3 outputs",
            named("for_other_images"): "on images of shape (1, 8, 8), it raised",
            named("gives_maps"): "a row of logits for each",
            named("gives_a_pair"): "--set model_output=",
            named("in_double"): "call .float()",
            named("all_frozen"): "no parameter that is trained",
            named("no_module"): "it gave a str, not an nn.Module",
            named("pretrained"): "making it raised TypeError",
            named("plian"): "plain",
            "resnet18": "expected module:callable",
            "from-python:Gone": "only Python can give it again",
        }.items():
            with self.subTest(model):
                flags = "--solver", "solver.prototxt", "--set", f"model={model}"
                self.assert_refused(["train", *flags], fragment)
        self.assertFalse(Path("runs").exists())

    def test_weights_that_do_not_fit_and_a_layer_that_is_gone(self):
        self.project()
        torch.save(models.plain(9).state_dict(), "wide.pt")
        flags = "check", "--solver", "solver.prototxt", "--set", f"model={named('plain')}"
        self.assert_refused([*flags, "--weights", "wide.pt"], "has shape (9, 64), not (8, 64)")
        self.assert_refused([*flags, "--set", "layers.conv.param={lr_mult: 2}"], "no layer 'conv'")

    def test_a_module_that_raises_later_is_named_with_its_line(self):
        self.project()
        with self.assertRaisesRegex(fedcaffe.RunError, r"Tiring raised .*worn out.*user_models.py"):
            self.train(model=models.Tiring)
