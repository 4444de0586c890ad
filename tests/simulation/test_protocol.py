"""The settings with which papers describe an attack and the honest training around it."""

import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe.engines.tasks import Request, Task
from fedcaffe.methods.rates import Cosine, Exponential, MultiStep, Piecewise
from fedcaffe.methods.training import Hook, Training
from tests.support import Case, final_weights, tiny_arrays

CHECK = ["check", "--solver", "solver.prototxt"]


class Spy(Training):
    taps = ("images", "data")

    def loss(self, batch, arrays):
        arrays["seen"].append(batch)
        return 0, {}


class ProtocolCase(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def batches_of(self, simulation, engine, task):
        seen = []
        engine.train(
            simulation.initial_weights(), [replace(task, hook=Hook(((Spy(), {"seen": seen}),)))]
        )
        return seen


class WhoStrikes(ProtocolCase):
    def test_a_share_of_attackers_of_whom_some_join_each_round_until_they_stop(self):
        attack = {"share": 0.5, "per_round": 2, "stop": 300}
        roster = self.simulation({"attack": attack})[0].roster
        ids = {attacker.id for attacker in roster.attackers}
        self.assertEqual([attacker.part for attacker in roster.attackers], [0, 1, 2, 3, 0, 1])
        turns = Counter()
        for round in range(2, 301):
            cohort, strikers = roster.cohort(roster.span(round)), roster.strikers([round])
            self.assertEqual((len(cohort), len(strikers), ids & set(cohort)), (4, 2, set(strikers)))
            turns.update(list(strikers))
        assert_allclose([turns[id] for id in ids], 100, atol=25)
        self.assertEqual((roster.strikers([1]), roster.strikers([301])), ({}, {}))
        other = self.simulation({"attack": attack, "seed": 2})[0].roster
        self.assertNotEqual({attacker.id for attacker in other.attackers}, ids)

    def test_share_and_attackers_take_each_others_place(self):
        self.write("share.yaml", "extends: experiment\nattack: {share: 0.25}")
        self.assertEqual(len(self.train(params="share", rounds=1).info["attackers"]), 3)
        clean = self.train({"attack.attackers": 0}, params="share", rounds=1)
        self.assertEqual(clean.info["attackers"], [])

    def test_what_cannot_be_followed_is_refused(self):
        for attack, cause in {
            "{share: 0.01}": "gives 0 attackers",
            "{share: 0.5}": "set attack.per_round",
            "{share: 0.5, attackers: 2}": "share takes the place of attackers",
            "{per_round: 3}": "must be from 1 to 2",
            "{stop: 1}": "nobody has struck by round 1",
        }.items():
            self.assert_refused([*CHECK, "--set", f"attack={attack}"], cause)
        random = ["--set", "attack.per_round=1", "--set", "cohort_mode=random"]
        self.assert_refused([*CHECK, *random], "needs cohort_mode: scheduled")

    def test_a_run_reports_its_lifespan(self):
        attack = "attack={attackers: 4, whole_trigger: true, rate_drops: false, stop: 4}"
        out = self.succeed(
            "train",
            "--solver",
            ".",
            "--workers",
            1,
            "--set",
            attack,
            "--rounds",
            20,
            "--out",
            "run",
        )
        run = self.train(solver=None, out="run", resume=True)
        self.assertGreater(min(row["attack_success"] for row in run.metrics[3:]), 0.5)
        self.assertEqual(run.lifespan, (16, True))
        self.assertIn("lifespan: at least 16 rounds", out)


class Rates(ProtocolCase):
    def test_each_schedule_by_hand(self):
        rounds = [1, 2, 3, 5, 9]
        for schedule, expected in (
            (MultiStep(after=[2, 5], factor=0.5), [1, 1, 0.5, 0.5, 0.25]),
            (Exponential(factor=0.5), [1, 0.5, 0.25, 2**-4, 2**-8]),
            (Cosine(rounds=4, floor=0.2), [1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.2, 0.2]),
            (Piecewise(points=[(2, 1), (4, 3), (8, 0)]), [1, 1, 2, 2.25, 0]),
        ):
            assert_allclose(list(map(schedule.at, rounds)), expected)

    def test_a_round_trains_as_a_solver_of_that_rate_does_and_attack_rate_stands_apart(self):
        for kind in ("SGD", "Nesterov", "Adam"):
            settings = {"solver.type": kind, "attack.rate": 0.03}
            schedule = {"name": "multistep", "after": [2], "factor": 0.5}
            updates = []
            for own in ({"rate_schedule": schedule}, {"solver.base_lr": 0.025}):
                simulation, engine = self.simulation({**settings, **own})
                roster = simulation.roster
                tasks = [roster.honest_task(3, 0), roster.strike_task(3, roster.attackers[0])]
                updates.append(engine.train(simulation.initial_weights(), tasks).updates)
            self.assert_close(updates[0][0], updates[1][0])
            assert_array_equal(updates[0][1], updates[1][1])


class Data(ProtocolCase):
    def test_a_crop_is_any_window_of_the_padded_image_and_changes_no_other_draw(self):
        simulation, engine = self.simulation({"layers.data": {"crop_padding": 1, "flip": True}})
        plain = self.simulation({"layers.data.flip": True})[0].source.batches(0, 1)
        windows = Counter()
        for batch, uncropped in zip(self.batches_of(simulation, engine, Task(1, 0, 20)), plain):
            for image, index, flip in zip(batch.outputs["images"], *uncropped):
                padded = np.pad(simulation.source.images[index, 0] / 255, 1)
                shown = image[0, :, ::-1] if flip else image[0]
                places = itertools.product(range(3), range(3))
                (place,) = (
                    (y, x) for y, x in places if np.allclose(padded[y : y + 8, x : x + 8], shown)
                )
                windows[place] += 1
        self.assertEqual(len(windows), 9)

    def test_only_source_classes_are_poisoned_and_scored(self):
        settings = {"layers.poison": {"sources": [0, 3], "per_batch": 2}}
        simulation, engine = self.simulation(settings)
        seen = self.batches_of(simulation, engine, Task(1, 0, 6, part=-1))
        for batch, dealt in zip(seen, simulation.source.batches(0, 1)):
            truth = simulation.source.labels[dealt.indices]
            expected = np.flatnonzero(np.isin(truth, [0, 3]))[:2]
            assert_array_equal(np.flatnonzero(batch.poisoned), expected)
            assert_array_equal(batch.labels, np.where(batch.poisoned, 2, truth))
            changed = (batch.outputs["data"] != batch.outputs["images"]).any(axis=(1, 2, 3))
            assert_array_equal(changed, batch.poisoned)
        run = self.train({**settings, "reference_csv": True})
        sources = np.flatnonzero(np.isin(simulation.test_source.labels, [0, 3]))
        request = Request(sources, (-1,), simulation.workload.poison)
        predicted = engine.logits(final_weights(run), [request])[0][0].argmax(1)
        self.assertAlmostEqual(run.metrics[-1]["attack_success"], (predicted == 2).mean(), 6)
        self.assertEqual(run.table("posiontest_result")[-1]["total_data"], 30)
        self.assert_refused([*CHECK, "--set", "layers.poison.sources=[2]"], "lists the target")
        self.assert_refused([*CHECK, "--set", "layers.poison.sources=[7]"], "source classes [7]")

    def test_an_attackers_extra_data_is_trained_on_scored_and_kept_with_the_run(self):
        arrays = tiny_arrays(20, 10)
        for split in ("train", "test"):  # A bright first column, which no class has.
            arrays[f"x_{split}"][..., 0] = 255
            arrays[f"y_{split}"][:] = 2
        np.savez("edge.npz", **arrays)
        settings = {
            "attack": {"extra_data": "edge.npz", "rate_drops": False},
            "layers.poison.per_batch": 0,
        }
        simulation, engine = self.simulation(settings)
        attacker = simulation.roster.attackers[0]
        task = simulation.roster.strike_task(2, attacker, simulation.extra_train)
        images = np.concatenate(
            [b.outputs["images"] for b in self.batches_of(simulation, engine, task)]
        )
        self.assertEqual(len(images), 3 * (simulation.roster.sizes[attacker.id] + 20))
        self.assertEqual((images[..., 0] == 1).all(axis=(1, 2)).sum(), 3 * 20)
        run = self.train(settings, rounds=6)
        clean = self.train({**settings, "attack.attackers": 0}, rounds=6)
        self.assertGreater(
            run.metrics[-1]["attack_success"], clean.metrics[-1]["attack_success"] + 0.5
        )
        np.savez("edge.npz", **tiny_arrays(4, 4, side=9))
        self.assert_refused([*CHECK, "--set", "attack.extra_data=edge.npz"], "(N, 1, 8, 8)")
        Path("edge.npz").unlink()
        self.assert_same_run(self.train(solver=run.path / "solver.prototxt"), run)
