"""What the name of an `attack.method` brings, and what wins over it."""

from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.methods.attacks.adversaries import ADVERSARIES
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.runs.resolved import flat_settings, stored_project
from fedcaffe.simulation.prepared.setup import prepare
from tests.support import Case, each


def settings_of(solver="demo", params=None, **given):
    dotted = {key.replace("__", "."): value for key, value in given.items()}
    return flat_settings(read_project(solver, params, dotted))


class MethodDefaults(Case):
    def test_they_win_over_the_files_below_and_lose_to_what_is_given_beside_them(self):
        found = settings_of(
            attack__method="a3fl", attack__epochs=7, layers__poison__trigger__origin=[0, 1]
        )
        keys = "attack.sending.name attack.rate attack.epochs layers.poison.trigger.origin layers.poison.trigger.size"
        self.assertEqual([found[key] for key in keys.split()], ["plain", None, 7, [0, 1], [5, 5]])
        notice = read_project("demo", None, {"attack.method": "a3fl", "attack.epochs": 7}).notices[
            0
        ]
        self.assertIn('attack.sending="plain"', notice)
        self.assertNotIn("epochs", notice)

    def test_a_file_keeps_its_changes_until_another_method_is_named(self):
        self.write("mine.yaml", "extends: multi_shot\nattack: {method: a3fl, epochs: 7}")
        again = settings_of(params="mine.yaml", attack__method={"name": "a3fl", "passes": 3})
        self.assertEqual((again["attack.epochs"], again["attack.method.passes"]), (7, 3))
        other = settings_of(params="mine.yaml", attack__method="dba")
        self.assertEqual(
            (other["layers.poison.trigger.name"], other["attack.rate"]), ("pixels", 0.05)
        )

    def test_they_can_be_turned_off(self):
        found = settings_of(attack__method="blended", attack__defaults=False)
        self.assertEqual(found, {**settings_of(), "attack.method.name": "blended"})
        for text, trigger in (
            ("defaults: false", "pixels"),
            ("defaults: false, method: dba", "blend"),
        ):
            self.write("mine.yaml", f"attack: {{{text}}}")
            found = settings_of(params="mine.yaml", attack__method="blended")
            self.assertEqual(found["layers.poison.trigger.name"], trigger)

    def test_dba_replaces_the_model_in_single_shots_only(self):
        found = [settings_of(params=p, attack__method="dba") for p in ("experiment", "multi_shot")]
        self.assertEqual([each["attack.sending.name"] for each in found], ["replace", "plain"])

    def test_they_fit_the_nets_batch_and_its_poison_layers_name(self):
        self.project()
        self.edit("net.prototxt", 'name: "poison"', 'name: "mark"')
        self.assertEqual(settings_of(".", attack__method="a3fl")["layers.mark.per_batch"], 2)
        found = settings_of(".", attack__method="a3fl", layers__data__batch_size=20)
        self.assertEqual(found["layers.mark.per_batch"], 5)

    def test_a_users_method_has_them_too_and_a_run_folder_keeps_what_ran(self):
        self.project()
        self.write(
            "own.py",
            """
            import fedcaffe
            class Mine(fedcaffe.Adversary):
                defaults = {"attack.epochs": 1, "layers.poison.trigger": "blend"}
            """,
        )
        run = self.train({"attack.method": "own:Mine", "layers.poison.trigger": "patch"}, rounds=1)
        stored = flat_settings(stored_project(run.path))
        self.assertEqual(
            (stored["attack.epochs"], stored["layers.poison.trigger.name"]), (1, "patch")
        )

    @each(
        {
            **dict.fromkeys(ADVERSARIES, "attack.method"),
            **{name: "defence" for name in DEFENCES if name != "mars"},  # It needs BatchNorm.
        }.items()
    )
    def test_it_passes_the_checks_on_the_demo_as_it_comes(self, name, key):
        settings = {key: name, "cohort": 10}
        if key == "defence" and DEFENCES[name].needs_fixed_cohort:
            settings["cohort_mode"] = "fixed"
        with Engine() as engine:
            self.assertEqual(prepare(read_project("demo", None, settings), engine).warnings(), [])
