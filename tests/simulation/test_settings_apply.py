"""A setting is applied or refused. One that is valid and will do nothing draws a warning."""

from fedcaffe.config.project import MAX_EXTENDS, read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.prepared.setup import prepare
from tests.support import Case

CHECK = ["check", "--solver", "solver.prototxt"]


class Fields(Case):
    def test_what_our_layers_do_not_read_is_refused(self):
        for place in ('top: "truth" include { phase: TRAIN }', 'top: "label"'):
            for field, cause in (
                ("transform_param { scale: 0.5 }", "with a Power layer"),
                ("data_param { batch_size: 2 }", "data_param has no effect"),
                ("phase: TEST", "its phase differs"),
            ):
                self.project()
                self.edit("net.prototxt", place, f"{place} {field}")
                self.assert_refused(CHECK, cause)

    def test_idle_settings_draw_a_warning(self):
        self.project()
        for setting, warning in {
            "solver={lr_policy: multistep, gamma: 0.1, stepvalue: [2, 5000]}": "restarts each round",
            "solver={lr_policy: step, gamma: 0.1, stepsize: 100}": "stepsize 100 is never reached",
            "solver={lr_policy: poly, power: 1, max_iter: 900}": "max_iter 900 is never reached",
            "solver.gamma=0.1": "gamma has no effect under 'fixed'",
            "solver.momentum2=0.9": "momentum2 has no effect under 'SGD'",
            "solver.random_seed=3": "use --seed",
            "solver.solver_mode=GPU": "use --gpu",
            "save_rounds=[2, 9]": "does not train rounds [9]",
            "attack={sending: ipm, training: distance}": "attack.training has no effect",
        }.items():
            status, _, errors = self.command(*CHECK, "--set", setting)
            self.assertEqual((status, errors.count("warning: ")), (0, 1), errors)
            self.assertIn(warning, errors)
        reached = "solver={lr_policy: step, gamma: 0.1, stepsize: 2}"
        self.assertEqual(self.command(*CHECK, "--set", reached)[2], "")
        self.edit("net.prototxt", "batch_size: 25", "batch_size: 25, flip: true")
        errors = self.command("train", "--solver", ".", "--workers", 1, "--rounds", 1)[2]
        self.assertIn("TEST data layer's flip has no effect", errors)

    def test_a_preset_draws_none(self):
        self.assertEqual(prepare(read_project("demo"), Engine()).warnings(), [])


class ExperimentFiles(Case):
    def test_an_empty_one_says_that_it_runs_the_defaults(self):
        for text in ("", "# rounds: 3\n", "---\n"):
            self.project(experiment=text)
            self.assertIn(
                "experiment.yaml is empty, so the run has the defaults", self.succeed(*CHECK)
            )

    def test_extends_allows_as_many_files_as_it_says(self):
        self.project()
        for count in range(2, MAX_EXTENDS + 2):
            self.write(f"{count}.yaml", f"extends: {count - 1 if count > 2 else 'experiment'}.yaml")
        self.succeed(*CHECK, "--params", f"{MAX_EXTENDS}.yaml")
        self.assert_refused([*CHECK, "--params", f"{MAX_EXTENDS + 1}.yaml"], "over 16 files")


class ListedCohorts(Case):
    def cohorts(self, run):
        rounds = range(1, 5)
        return [
            [row["participant"] for row in run.participants if row["round"] == r] for r in rounds
        ]

    def test_listed_rounds_have_their_cohort_and_others_are_drawn(self):
        head = "rounds: 4\ncohort: 3\nreport: false\nattack: {attackers: [7], rounds: [[3]]}\n"
        self.project(experiment=head)
        drawn = self.cohorts(self.train())
        self.project(experiment=head + "cohorts: {1: [5, 0, 2], 3: [7, 1, 9]}")
        self.train(rounds=2, out="run")
        run = self.train(solver=None, out="run", rounds=4, resume=True)
        self.assertEqual(self.cohorts(run), [[0, 2, 5], drawn[1], [1, 7, 9], drawn[3]])
        self.assertEqual([row["participant"] for row in run.participants if row["attacker"]], [7])
        self.project(experiment=head + "cohorts: [[1, 2, 3], [4, 5, 6]]")
        self.assertEqual(self.cohorts(self.train())[:2], [[1, 2, 3], [4, 5, 6]])

    def test_a_list_that_cannot_be_followed_is_refused(self):
        self.project(experiment="cohort: 2\nattack: {attackers: [7], rounds: [[3]]}")
        for settings, cause in (
            (["cohorts={1: [0, 0]}"], "must list 2 different ids"),
            (["cohorts={1: [0, 99]}"], "no participant 99"),
            (["cohorts={3: [0, 1]}"], "lacks its strikers [7]"),
            (["cohorts={2: [0, 1]}", "local_rounds=2"], "keeps the cohort of 1"),
            (["cohorts={1: [0, 1]}", "cohort_mode=fixed"], "either cohorts"),
        ):
            self.assert_refused([*CHECK, *(f"--set={each}" for each in settings)], cause)
