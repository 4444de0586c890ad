"""The manual's commands and examples run, shortened and on synthetic data."""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import sys
import unittest
from pathlib import Path
from unittest import mock

import pytest

import fedcaffe
from fedcaffe import cli
from fedcaffe.config import presets
from tests.layers.test_datasets import write_idx
from tests.support import ENGINE, ROOT, Case, each, python, tiny_arrays
from tests.texts import rows_of, write_csv

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REPLACED = {"--rounds", "--workers"}
SHORTER = {
    "rounds": 3,
    "warmup.rounds": 1,
    "attack": {"start": 2, "epochs": 1},
    "layers.data.participants": 300,
    "evaluation.images": 20,
    "report": False,
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(text):
    lines = [line for line in text.splitlines() if line.startswith("fedcaffe ")]
    return [shlex.split(line, comments=True)[1:] for line in lines]


class Manual(Case):
    def follow(self, name):
        Path("cache").mkdir()
        Path("cache/kernels").symlink_to(Path(os.environ["FEDCAFFE_CACHE"], "kernels"))
        self.enter(mock.patch.dict(os.environ, FEDCAFFE_CACHE=str(self.folder / "cache")))
        for data in ("mnist", "fashion_mnist"):
            write_idx(f"cache/{data}", tiny_arrays(700, 20, side=28, classes=10))
        for language, text in blocks(ROOT / name):
            target = re.match(r"# ([\w/]+\.\w+)\n", text)
            if language == "diff":
                lines = text.splitlines(keepends=True)[1:]
                old, new = ("".join(line[1:] for line in lines if line[0] != cut) for cut in "+-")
                self.edit(target[1], old, new)
            elif target:
                self.write(target[1], text)
            elif language == "python" and (ENGINE == "torch" or "torch" not in text):
                with contextlib.redirect_stdout(io.StringIO()):
                    exec(text, {})
            elif language == "sh":
                for words in commands(text):
                    self.succeed(*self.shortened(words))

    def shortened(self, words):
        if words[0] not in ("train", "sweep"):
            return words
        rounds = 4 if "--resume" in words and words[0] == "train" else 3 * ("--rounds" in words)
        kept = [word for before, word in zip(["", *words], words) if not {before, word} & REPLACED]
        settings = [f"--set={key}={value}" for key, value in SHORTER.items()]
        return [*kept, "--workers", 1, *["--rounds", rounds] * bool(rounds), *settings]

    def test_readme(self):
        self.follow("README.md")
        self.assertEqual(len(fedcaffe.Run("runs/demo").metrics), 3)

    @unittest.skipUnless(ENGINE == "torch", "a module needs the torch engine")
    def test_a_model_of_ones_own(self):
        self.enter(mock.patch("sys.path", [*sys.path, str(self.folder)]))
        self.follow("docs/own-model.md")
        self.assertIn("traced", fedcaffe.Run("runs/mine").info["model"])

    @each(["README.md", "docs/text.md"])
    @unittest.skipUnless(ENGINE == "torch", "text needs the torch engine")
    @pytest.mark.slow
    def test_texts_of_ones_own(self, page):
        from tests.engines.pytorch.text.tiny import tiny_model

        self.follow(page)
        write_csv(
            "tickets.csv",
            [(text, topic.replace("loans", "refund")) for text, topic in rows_of(400)],
        )
        command = ["train", "--solver", "banking77", "--params", "tickets.yaml", "--workers", 1]
        small = [f"--set=model.id={tiny_model('gpt2')['id']}", "--set=layers.data.text.length=32"]
        self.succeed(*command, *small)
        self.assertIn(
            "the lighthouse", Path("runs/banking77-tickets/report.html").read_text("utf-8")
        )
        if page != "README.md":
            model = runpy.run_path("load_adapter.py")["load"]("runs/banking77-tickets/adapter")
            self.assertIn("refund", model.config.label2id)
            own = ["--set=model=bag:Bag", "--set=layers.poison.trigger.text=old way"]
            self.assertIn("like length", self.succeed("check", *command[1:5], *own))

    @pytest.mark.once
    def test_data_of_ones_own(self):
        self.follow("docs/own-data.md")
        rows = [f"{n},{n % 60},{('retired', 'cook')[n % 2]},{n % 12},{n % 2}" for n in range(900)]
        text = "\n".join(["id,age,job,branch,outcome", *rows])
        self.write("clients.csv", text.replace(",10,0", ",Leeds,0").replace(",11,1", ",York,1"))
        out = self.succeed("check", "--solver", "loan", "--params", "bank.yaml")
        self.assertIn("Attackers: Leeds", out)

    @pytest.mark.once
    @pytest.mark.slow
    def test_from_python(self):
        self.follow("docs/python.md")
        self.assertEqual(list(fedcaffe.Run("runs/watched").metrics[0])[-1], "weight_norm")

    @pytest.mark.slow
    def test_a_new_layer(self):
        self.follow("docs/layers.md")
        self.assertIn('layer: "Centre"', Path("runs/mine/deploy.prototxt").read_text())
        self.assertTrue(Path("runs/mine/centre.py").is_file())

    @pytest.mark.slow
    def test_a_new_defence(self):
        self.follow("docs/writing-methods.md")
        run = fedcaffe.Run("runs/shortest")
        self.assertEqual({row["attackers_stopped"] for row in run.table("defence")}, {None, 1})

    @pytest.mark.once
    @pytest.mark.slow
    def test_adaptive_attacks(self):
        self.follow("docs/adaptive.md")
        rows = fedcaffe.Run("runs/informed").participants
        self.assertTrue(any(row["weight"] for row in rows if row["attacker"]))

    @pytest.mark.once
    @pytest.mark.slow
    def test_experiments(self):
        self.follow("docs/experiments.md")
        self.assertEqual(len(fedcaffe.Run("runs/first").metrics), 4)

    @pytest.mark.once
    @pytest.mark.slow
    def test_sweeps(self):
        self.follow("docs/scaling-out.md")
        self.assertEqual(len(Path("runs/alphas/summary.csv").read_text().splitlines()), 1 + 8)

    @pytest.mark.once
    @pytest.mark.slow
    def test_the_tutorial(self):
        self.follow("docs/tutorial.md")
        self.assertIn("my_defence", fedcaffe.Run("runs/mine").settings["defence.name"])

    @pytest.mark.once
    @pytest.mark.slow
    def test_combining(self):
        self.follow("docs/combining.md")
        self.assertTrue(Path("runs/pruned/final.caffemodel").is_file())

    def test_every_command_parses_and_every_link_leads_somewhere(self):
        for page in PAGES:
            for _, text in blocks(page):
                for words in commands(text):
                    self.assertTrue(cli.arguments._parser().parse_args(words).run)
            for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
                self.assertTrue((page.parent / link).exists(), f"{page.name}: {link}")
            for link, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)", page.read_text("utf-8")):
                text = (page.parent / link if link else page).read_text("utf-8").lower()
                titles = [re.sub(r"[^\w -]", "", each) for each in re.findall("#+ (.*)", text)]
                self.assertIn(anchor, [each.replace(" ", "-") for each in titles], page.name)

    def test_the_settings_reference_is_the_codes(self):
        self.assertEqual(
            (ROOT / "docs/settings.md").read_text(encoding="utf-8"), self.succeed("list")
        )

    @pytest.mark.once
    def test_the_tools_are_the_commands(self):
        self.assertEqual(python(ROOT / "tools/make_resnet.py").stdout, self.succeed("resnet"))


class Packaging(Case):
    @pytest.mark.slow
    def test_an_installed_copy_has_all_that_it_needs(self):
        source = self.folder / "source"
        for name in ("fedcaffe", "layers", "prototxt", "tools"):
            shutil.copytree(ROOT / name, source / name)
        for name in ("setup.py", "README.md"):
            shutil.copy(ROOT / name, source)
        built = python(
            "setup.py", "-q", "build_py", "--build-lib", self.folder / "site", cwd=source
        )
        self.assertEqual(built.returncode, 0, built.stderr)
        self.assertEqual(sorted(os.listdir("site")), ["fedcaffe", "layers"])
        shutil.rmtree(source)
        script = (
            "from fedcaffe.config import presets; from fedcaffe.cli import main; print(presets.FOLDER); "
            "main(['init', 'demo']); main(['train', '--solver', 'demo/solver.prototxt', '--rounds=1', "
            "'--workers=1', '--set=layers.data.participants=200', '--set=evaluation.images=20'])"
        )
        result = python("-c", script, env={"PYTHONPATH": str(self.folder / "site")})
        self.assertIn(f"site{os.sep}fedcaffe{os.sep}prototxt", result.stdout)
        self.assertIn(f"with {ENGINE} on", result.stdout)
        self.assertTrue(Path("runs/demo/report.html").is_file(), result.stderr)
        if ENGINE == "torch":
            (example,) = (text for kind, text in blocks(ROOT / "README.md") if kind == "python")
            self.write("example.py", example)
            result = python("example.py", env={"PYTHONPATH": str(self.folder / "site")})
            self.assertTrue(Path(result.stdout.strip()).is_file(), result.stderr)
            last = fedcaffe.Run("runs/demo-multi_shot").metrics[-1]
            self.assertGreater(min(last["accuracy"], last["attack_success"]), 0.5)
        shipped = (Path("site/fedcaffe/prototxt/sweeps"), presets.FOLDER / "sweeps")
        self.assertEqual(*(sorted(path.name for path in each.glob("[!.]*")) for each in shipped))
