"""The defences that change the model sent out, local training, or how the model is scored."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest

from fedcaffe.engines.tasks import Task
from fedcaffe.methods.defences.fl_wbc import FLWBC
from fedcaffe.methods.defences.lockdown import Lockdown, densities
from fedcaffe.simulation.rounds.evaluation import evaluate
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.server import Server
from fedcaffe.simulation.rounds.state import ServerState
from tests.methods.defences.support import context_for
from tests.methods.quick import DEFENDING
from tests.support import NORMED_BODY, Case, tiny_arrays

CHECK = ["check", "--solver", "solver.prototxt"]


class Lockdowns(Case):
    def test_densities_follow_the_sides_and_keep_the_total(self):
        # 30 of 120 are held, as 4 : 8 : 20. Of 60, the first two would have more than they hold.
        found = densities([(4,), (4, 4), (10, 10)], 0.25)
        assert_allclose(found @ [4, 16, 100], 30)
        assert_allclose(found, [3.75 / 4, 7.5 / 16, 18.75 / 100])
        assert_allclose(densities([(4,), (4, 4), (10, 10)], 0.5), [1, 1, 0.4])

    def test_a_mask_drops_its_smallest_weight_and_grows_at_the_largest_gradient(self):
        defence, model = Lockdown(density=0.5, drop=0.5, consensus=1), np.float32([4, 3, 2, 1])
        updates = np.float32([[1, 1, 0, 0], [-2, 1, 0, 0]])
        gradients = np.float32([[9, 0, 1, 5], [0, 9, 5, 1]])
        given = {"weights": model, "gradients": gradients, "samples": np.array([3, 1])}
        step, _, state = defence.aggregate(updates, context_for(updates, **given), {})
        context = context_for(updates, **given)
        hooks = [defence.local_hooks(id, context, state)[0][1] for id in (0, 1, 2)]
        assert_array_equal([h["mask"] for h in hooks], [[1, 0, 0, 1], [0, 1, 1, 0], [1, 1, 0, 0]])
        assert_array_equal(step, [0.75, 0.25, 0, 0])  # By samples, without what each dropped.
        assert_array_equal(defence.finalize(context, state), [4, 3, 0, 0])

        # What has grown starts at 0, so it is not yet held.
        assert_array_equal([h["held"] for h in hooks], [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0]])
        state = defence.aggregate(0 * updates, context, state)[2]
        self.assertFalse(defence.finalize(context, state).any())

    def test_everyone_trains_inside_the_mask_from_the_masked_model(self):
        self.project()
        simulation, engine = self.simulation({**DEFENDING["lockdown"], "warmup.rounds": 0})
        first = ServerState.first(simulation)
        outcome = run_round(simulation, engine, first)
        mask = (
            np.unpackbits(outcome.state.of("defence")["first_mask"], count=len(first.weights)) > 0
        )
        self.assertTrue(outcome.sent.striking.any())
        self.assertFalse(outcome.sent.updates[:, ~mask].any())
        task, trace = outcome.traces[int(outcome.sent.striking.argmin())]
        plain = engine.train(first.weights * mask, [Task(1, task.participant, 1)])
        assert_allclose(trace[0], plain.traces[0][0], rtol=1e-5)


class WhiteBloodCells(Case):
    def test_noise_falls_on_weights_whose_gradient_holds_still(self):
        context = context_for(np.zeros((1, 20_000)), base_lr=0.5, epoch_steps=lambda images: 2)
        ((training, arrays),) = FLWBC(scale=0.4).local_hooks(0, context, {})
        update, gradient = np.zeros((2, 20_000), np.float32)
        training.adjust(gradient, update, arrays)
        training.project(update, arrays)
        self.assertFalse(update.any())
        gradient[10_000:] = 100
        training.adjust(gradient, update, arrays)
        training.project(update, arrays)
        self.assertGreater(kstest(update[:10_000], "laplace", (0, 0.5 * 0.4)).pvalue, 0.01)
        self.assertFalse(update[10_000:].any())
        before = update.copy()
        training.adjust(gradient, update, arrays)
        training.project(update, arrays)
        assert_array_equal(update, before)  # An epoch's first step has none.

    @pytest.mark.slow
    def test_what_a_hook_writes_to_its_arrays_stays_with_the_task(self):
        self.project()
        settings = {**DEFENDING["fl_wbc"], "local_rounds": 2, "rounds": 3}
        self.assert_same_run(self.train(settings), self.train(settings, workers=2))


class Indicators(Case):
    def test_it_sends_planted_weights_with_the_old_statistics(self):
        self.project(body=NORMED_BODY)
        chosen = {"name": "indicator", "images": 8, "epochs": 30, "rate": 0.05}
        simulation, engine = self.simulation({"defence": chosen, "warmup.rounds": 0})
        first, server = ServerState.first(simulation), Server(simulation, engine, 1)
        sent, count = server.broadcast(first), simulation.workload.layout.parameters
        assert_array_equal(sent.weights[count:], first.weights[count:])
        context = server._context(sent.weights, None, simulation.experiment.defence)
        images, labels = simulation.experiment.defence._task(context)
        planted = np.concatenate([sent.weights[:count], sent.of("defence")["statistics"]])
        assert_array_equal(context.network.logits(planted, images).argmax(axis=1), labels)

    def test_planting_ignores_flips_crops_and_the_solvers_rate_policy(self):
        self.project()
        plain, sent = {**DEFENDING["indicator"], "warmup.rounds": 0}, []
        moving = {
            "layers.data": {"flip": True, "crop_padding": 2},
            "solver": {"lr_policy": "exp", "gamma": 0.5},
        }
        for settings in (plain, {**plain, **moving}):
            simulation, engine = self.simulation(settings)
            sent.append(Server(simulation, engine, 1).broadcast(ServerState.first(simulation)))
        assert_array_equal(sent[0].weights, sent[1].weights)

    def test_foreign_data_is_checked_and_goes_with_the_run(self):
        self.project()
        np.savez("other.npz", **tiny_arrays(16, 4))
        np.savez("large.npz", **tiny_arrays(16, 4, side=9))
        for file, cause in (("no.npz", "is no .npz"), ("large.npz", "of shape (1, 8, 8)")):
            chosen = f"defence={{name: indicator, images: 16, foreign_data: {file}}}"
            self.assert_refused([*CHECK, "--set", chosen], cause)
        settings = {**DEFENDING["indicator"], "defence.foreign_data": "other.npz"}
        whole = self.train(settings, rounds=3)
        self.train(settings, rounds=2, out="run")
        Path("other.npz").unlink()
        self.assert_same_run(self.train(solver=None, out="run", rounds=3, resume=True), whole)


class Flares(Case):
    def test_a_root_set_without_the_class_is_refused_before_the_run(self):
        self.project()
        self.assert_refused([*CHECK, "--set=defence={name: flare, label: 9}"], "images of class 9")


class Votes(Case):
    def test_the_majority_of_the_voters_is_scored(self):
        self.project()
        simulation, engine = self.simulation()
        weights = simulation.initial_weights()
        bias = simulation.workload.layout.output_layer()[1]
        voters = np.zeros((3, len(weights)), np.float32)
        bias.of(voters)[[0, 1, 2], [2, 2, 0]] = [1, 1, 100]
        scores = evaluate(simulation, engine, weights, voters=voters)
        self.assertEqual((scores.clean.rate, scores.triggered[-1].rate), (0.25, 1))

    def test_crfls_votes_change_the_scores_and_not_the_model(self):
        self.project()
        runs = [self.train({"defence": {"name": "crfl", "votes": n}}, rounds=2) for n in (None, 3)]
        self.assertEqual(runs[0].participants, runs[1].participants)
        self.assertNotEqual(runs[0].metrics[-1]["loss"], runs[1].metrics[-1]["loss"])


class OlderRuns(Case):
    def test_a_run_from_before_an_option_resumes(self):
        self.project()
        for name, key, first in (("flame", "noise_on", "step"), ("deepsight", "cluster_size", 2)):
            settings = {"defence.name": name, "attack.training": "neurotoxin"}
            then = {
                "defence": {"name": name, key: first},
                "attack.training": {"name": "neurotoxin", "ranks": "last_step"},
            }
            info = self.train(then, rounds=1, out=name).info
            del info["settings"][f"defence.{key}"], info["settings"]["attack.training"][0]["ranks"]
            Path(name, "run.json").write_text(json.dumps(info))
            resumed = self.train(settings, rounds=2, out=name, resume=True)
            self.assert_same_run(resumed, self.train(then, rounds=2))
