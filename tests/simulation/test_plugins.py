from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedcaffe.runs.files import read_table
from layers.user_code.finder import Finder
from tests.support import Case, write_project

MINE = """
import numpy as np
import fedcaffe, layers
from helper import HALF

class Damped(fedcaffe.Defence):
    share: float = HALF
    def aggregate(self, updates, context, state):
        weights = np.full(len(updates), self.share / len(updates))
        return weights @ updates, weights, {"rounds": state.get("rounds", 0) + 1}

class Frozen(fedcaffe.Training):
    def adjust(self, gradient, update, arrays):
        assert isinstance(gradient, np.ndarray)
        gradient[:] = 0

class Constant(fedcaffe.Sending):
    def send(self, own, honest, context):
        return own + 1

class Inverted(layers.Trigger):
    def draw(self, images, part):
        return 1 - images

class Striped(layers.Partition):
    def split(self, labels, participants, alpha, seed):
        return [np.arange(start, len(labels), participants + 1) for start in range(participants)]
"""
SETTINGS = {
    "defence.name": "mine:Damped",
    "attack": {"training": "mine:Frozen", "sending": "mine:Constant"},
    "layers.poison.trigger": "mine:Inverted",
    "layers.data.partition": "mine:Striped",
    "solver.weight_decay": 0,
}


def write_plugins(folder):
    Path(folder, "mine.py").write_text(MINE)
    Path(folder, "helper.py").write_text("HALF = 0.5")


class PlugIns(Case):
    def setUp(self):
        super().setUp()
        self.solver = write_project(Path("study"))
        write_plugins("study")

    @pytest.mark.slow
    def test_every_kind_loads_on_workers_and_travels_with_the_run(self):
        run = self.train(SETTINGS, self.solver, workers=2, rounds=2)
        second = run.participants[4:]
        self.assertEqual({row["weight"] for row in second}, {0.125})
        self.assertLessEqual({row["samples"] for row in second}, {19, 20})
        np.testing.assert_allclose(
            [row["update_norm"] for row in second if row["attacker"]], [300**0.5] * 2, rtol=1e-6
        )
        for name in ("mine.py", "helper.py"):
            Path("study", name).unlink()
        self.assert_same_run(run, self.train(solver=run.path / "solver.prototxt"))

    def test_one_may_subclass_a_built_in_defence(self):
        self.write(
            "study/same.py",
            """
            from fedcaffe.defences import Mean

            class Same(Mean):
                def aggregate(self, updates, context, state):
                    return super().aggregate(updates, context, state)
            """,
        )
        run = self.train({"defence": "same:Same"}, self.solver)
        self.assert_same_run(run, self.train(solver=self.solver))

    def test_a_packages_modules_are_found_beside_unrelated_folders(self):
        self.write(
            "study/pack/inner.py", "import json\nfrom . import sibling\nfrom helper import HALF"
        )
        for name in ("pack/sibling.py", "pack/unused.py", "json/notes.txt"):
            self.write(f"study/{name}", "")
        found = Finder([Path("study").absolute()], None).sources_of(["pack.inner", "layers"])
        self.assertEqual(list(found), ["helper.py", "pack/inner.py", "pack/sibling.py"])

    def test_their_settings_are_checked_like_ours(self):
        def check(*assignments):
            return ["check", "--solver", self.solver, *(f"--set={each}" for each in assignments)]

        self.assert_refused(
            check("defence={name: 'mine:Damped', shar: 1}"), "did you mean 'share'?"
        )
        self.assert_refused(check("defence={name: 'mine:Damped', share: x}"), "defence.share")
        self.assert_refused(check("defence=mine:Dampd"), "did you mean 'Damped'?")
        self.assert_refused(check("defence=min:Damped"), "did you mean 'mine'?")
        self.assert_refused(check("defence=mine:Frozen"), "must subclass Defence")

    def test_an_edited_plug_in_is_a_changed_setting(self):
        self.train(SETTINGS, self.solver, rounds=2, out="run")
        self.write("study/helper.py", "HALF = 0.5  # edited")
        with self.assertRaisesRegex(ValueError, "modules.helper.py was"):
            self.train(SETTINGS, self.solver, out="run", resume=True)

    def test_a_trigger_image_travels_with_the_run(self):
        Image.new("L", (3, 3), 200).save("study/logo.png")
        self.write(
            "study/patch.yaml",
            "extends: experiment\nlayers.poison.trigger: {name: patch, image: logo.png}",
        )
        run = self.train(solver=self.solver, params="patch")
        Path("study/logo.png").unlink()
        self.assert_same_run(run, self.train(solver=run.path / "solver.prototxt"))


class Replay(Case):
    def test_it_decides_what_the_run_decided_and_tries_another_defence(self):
        self.project()
        run = self.train({"save_updates": True, "defence": "foolsgold", "clip": 0.5, "cohort": 7})
        self.succeed("replay", run.path, "--out", "same")
        replayed = [row["weight"] for row in read_table(Path("same/participants.csv"))]
        self.assertEqual(replayed, [row["weight"] for row in run.participants[7:]])
        self.succeed(
            "replay", run.path, "--set", "defence=krum", "--set", "clip=null", "--out", "krum"
        )
        weights = sorted(row["weight"] for row in read_table(Path("krum/participants.csv")))
        self.assertEqual(weights, [0] * 18 + [1] * 3)
        self.assert_refused(["replay", run.path, "--set", "cohort=3"], "can change only")
        self.assert_refused(["replay", self.train().path], "save_updates=true")
