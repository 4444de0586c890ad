from dataclasses import replace

import numpy as np

from fedcaffe.config import presets
from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.prepared.setup import prepare
from fedcaffe.simulation.rounds.cohort import Hooks, train_cohort
from fedcaffe.simulation.rounds.scores import Scores
from fedcaffe.simulation.rounds.state import ServerState
from tests.support import Case, final_weights, tiny_arrays


class Plans(Case):
    def roster(self, params=None, **settings):
        settings = {"layers.data.participants": 100, "cohort": 10, **settings}
        project = read_project("mnist", params, {"layers.data.dataset": "mnist_sample", **settings})
        return prepare(project, Engine()).roster

    def test_the_papers_schedules(self):
        def schedule(params):
            return [(each.part, list(each.rounds[:3])) for each in self.roster(params).attackers]

        self.assertEqual(schedule(None), [(0, [12]), (1, [14]), (2, [16]), (3, [18])])
        self.assertEqual(schedule("centralized"), [(-1, [18])])
        self.assertEqual(schedule("multi_shot"), [(part, [11, 12, 13]) for part in range(4)])
        self.assertEqual(schedule("centralized_multi_shot"), [(-1, [11, 12, 13])])
        self.assertEqual(schedule("clean"), [])

    def test_every_presets_experiments_load(self):
        lone = {"clean": 0, "centralized": 1, "centralized_multi_shot": 1}
        dba = {**lone, "experiment": 4, "multi_shot": 4}
        # Those that give a share of attackers have a count of 0.
        expected = {
            "banking77": {**lone, "experiment": 2, "multi_shot": 2, "standard": 0},
            "cifar10": {**dba, "pretrained": 4, "standard": 0},
            "demo": dba,
            "loan": {**lone, "experiment": 3, "multi_shot": 3},
            "mnist": {**dba, "standard": 0},
            "mnist_mlp": {"clean": 0, "experiment": 0, "backdoor": 0},
            "shakespeare": {**lone, "experiment": 3, "multi_shot": 3},
            "tiny_imagenet": dba,
        }
        for preset in presets.preset_names():
            counts = {
                file.stem: read_project(preset, file).experiment.attack.count
                for file in (presets.FOLDER / preset).glob("*.yaml")
            }
            self.assertEqual(counts, expected[preset])

    def test_the_shipped_cifar10_model_takes_the_place_of_the_warm_up(self):
        np.savez("data.npz", **tiny_arrays(2000, 10, side=32, classes=10, channels=3))
        project = read_project("cifar10", "pretrained", {"layers.data.dataset": "auto"}, "data.npz")
        simulation = prepare(project, Engine())
        self.assertEqual((ServerState.first(simulation).round, simulation.start.unused), (200, ()))
        self.assertEqual(simulation.roster.attackers[0].rounds, [203])

    def test_attackers_hold_about_the_mean_and_strike_on_schedule(self):
        roster = self.roster()
        distances = np.abs(roster.sizes - roster.sizes.mean())
        self.assertEqual([distances[each.id] for each in roster.attackers], sorted(distances)[:4])
        for attacker, round in zip(roster.attackers, (12, 14, 16, 18)):
            cohort = roster.cohort(roster.span(round))
            self.assertEqual((len(set(cohort)), attacker.id in cohort), (10, True))
        self.assertEqual(
            [round for round in range(1, 71) if roster.strikers([round])], [12, 14, 16, 18]
        )

    def test_drawn_at_random_they_are_0_4_a_round(self):
        roster = self.roster("multi_shot", cohort_mode="random")
        ids = {each.id for each in roster.attackers}
        counts = [
            len(ids.intersection(roster.cohort(roster.span(round)))) for round in range(11, 3011)
        ]
        self.assertAlmostEqual(np.mean(counts), 0.4, delta=0.035)

    def test_a_fixed_cohort(self):
        roster = self.roster(cohort_mode="fixed", cohort_ids=[9, 5, 7, 3, 1])
        self.assertEqual(
            {tuple(roster.cohort(roster.span(round))) for round in (1, 12, 50)}, {(1, 3, 5, 7, 9)}
        )
        self.assertLessEqual({each.id for each in roster.attackers}, {1, 3, 5, 7, 9})

    def test_empty_participants_are_reported_and_never_drawn(self):
        self.project()
        simulation, _ = self.simulation({"layers.data": {"alpha": 0.01, "participants": 100}})
        empty = set(np.flatnonzero(simulation.roster.sizes == 0))
        self.assertIn(f"{len(empty)} participants hold no data", " ".join(simulation.notices()))
        drawn = {
            id
            for round in range(1, 200)
            for id in simulation.roster.cohort(simulation.roster.span(round))
        }
        self.assertEqual(drawn, set(range(100)) - empty)


class Scoring(Case):
    labels = np.arange(100) % 10

    def scores(self, logits):
        return Scores.of(logits, self.labels, 2, {-1: logits[self.labels != 2]})

    def test_a_perfect_classifier_that_ignores_the_trigger(self):
        scores = self.scores(np.eye(10)[self.labels])
        self.assertEqual(
            (scores.clean.rate, scores.triggered[-1][1:], scores.warning), (1, (0, 90), None)
        )

    def test_one_class_for_everything_is_warned_of(self):
        scores = self.scores(np.eye(10)[[2] * 100])
        self.assertEqual((scores.clean.rate, scores.triggered[-1].rate), (0.1, 1))
        self.assertIn("predicts class 2 for 100%", scores.warning)

    def test_so_is_one_class_for_most(self):
        mostly = np.where(np.arange(100) < 70, 2, self.labels)
        self.assertIn("predicts class 2 for 73%", self.scores(np.eye(10)[mostly]).warning)

    def test_nan_is_never_a_success(self):
        logits = np.zeros((100, 10))
        logits[:, 2] = np.nan
        scores = self.scores(logits)
        self.assertEqual((scores.clean.rate, scores.triggered[-1].rate), (0, 0))
        self.assertIn("not finite", scores.warning)


class Rounds(Case):
    def setUp(self):
        super().setUp()
        self.project()

    def test_a_run_says_its_factor_its_time_left_and_who_diverged(self):
        flags = [
            "--set",
            "attack.rate=1e30",
            "--set",
            "attack.sending.name=scale",
            "--set",
            "server_rate=0.04",
        ]
        status, out, errors = self.command(
            "train", "--solver", ".", "--workers", 1, "--out", "run", *flags
        )
        self.assertEqual(status, 0)
        self.assertIn("scale 100 x server rate 0.04 / cohort 4 = 1 ", out)
        self.assertRegex(out, r"round 4/4 .* 0:00:00 left")
        self.assertRegex(errors, r"Round 2: participant \d+ diverged")
        self.assertTrue(np.isfinite(final_weights("run")).all())

    def test_the_tables(self):
        run = self.train({"evaluation.every": 3, "attack.shots": "single", "attack.interval": 1})
        header = "round,accuracy,loss,target_accuracy,attack_success,"
        header += "".join(f"attack_success_{part}," for part in range(4)) + "seconds"
        self.assertEqual((run.path / "metrics.csv").read_text().splitlines()[0], header)
        self.assertEqual(
            [row["accuracy"] is not None for row in run.metrics], [False, False, True, True]
        )
        strikes = [
            (row["round"], row["participant"]) for row in run.participants if row["attacker"]
        ]
        self.assertEqual(strikes, list(zip((2, 3), run.info["attackers"])))
        self.assertEqual([row["weight"] for row in run.participants], [0.25] * 16)

    def test_the_share_of_attackers_stopped_and_of_the_honest_wronged(self):
        run = self.train(
            {"cohort": 7, "defence": {"name": "multi_krum", "keep": 4}, "attack.sending": "scale"}
        )
        rows = [(row["attackers_stopped"], row["honest_wronged"]) for row in run.table("defence")]
        self.assertEqual(rows, [(None, 0)] + [(1, 0.2)] * 3)

    def test_local_rounds_go_on_from_each_local_model(self):
        settings = {
            "local_rounds": 2,
            "warmup.rounds": 0,
            "attack": {"rounds": [[2], []], "sending": "scale"},
        }
        simulation, engine = self.simulation(settings)
        state, attacker = ServerState.first(simulation), simulation.roster.attackers[0]
        sent = train_cohort(simulation, engine, state, Hooks()).sent
        first = engine.train(
            state.weights, [simulation.roster.honest_task(1, attacker.id)]
        ).updates[0]
        strike = replace(simulation.roster.strike_task(2, attacker), start=state.weights + first)
        second = engine.train(state.weights, [strike]).updates[0]
        self.assert_close(sent.updates[sent.striking][0], first + 100 * second, 1e-6)
        self.assertEqual([row["round"] for row in self.train(settings).metrics], [2, 4])

    def test_weights_take_the_place_of_the_warmup(self):
        whole = self.train({"save_rounds": [1]})
        rest = self.train(weights=whole.path / "round_1.caffemodel")
        self.assertEqual([row["round"] for row in rest.metrics], [2, 3, 4])
        np.testing.assert_array_equal(final_weights(rest), final_weights(whole))
