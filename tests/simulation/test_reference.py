"""Settings files in the DBA code's format."""

import csv
import shlex
from pathlib import Path

import yaml

from fedcaffe.config.overrides import parse_assignments
from fedcaffe.config.project import read_project
from fedcaffe.runs.files import read_table
from fedcaffe.runs.resolved import flat_settings
from tests.layers.test_datasets import write_idx
from tests.support import Case, tiny_arrays

FLAT = {
    "type": "mnist", "lr": 0.03, "momentum": 0.8, "decay": 0.001, "batch_size": 16,
    "test_batch_size": 64, "internal_epochs": 1, "epochs": 3, "no_models": 3,
    "number_of_total_participants": 6, "eta": 0.5, "aggr_epoch_interval": 1,
    "sampling_dirichlet": True, "dirichlet_alpha": 5, "is_random_namelist": True,
    "participants_namelist": [0, 1, 4], "is_random_adversary": False, "is_poison": True,
    "adversary_list": [4, 1], "0_poison_epochs": [1, 2], "1_poison_epochs": [3], "trigger_num": 2,
    "0_poison_pattern": [[0, 0], [0, 1]], "1_poison_pattern": [[2, 0]], "poison_label_swap": 3,
    "poisoning_per_batch": 4, "poison_lr": 0.01, "internal_poison_epochs": 2, "poison_step_lr": True,
    "alpha_loss": 1, "scale_weights_poison": 6, "baseline": False,
    "aggregation_methods": "geom_median", "geom_median_maxiter": 4, "fg_use_memory": False,
    "diff_privacy": False, "sigma": 0.01, "resumed_model": True,
    "resumed_model_name": "pretrain/model.pt.tar.epoch_1", "save_model": True,
    "save_on_epochs": [2], "vis_train": False, "batch_track_distance": False, "poison_epochs": [1],
}  # fmt: skip


def write_flat(**changes):
    Path("utils").mkdir(exist_ok=True)
    Path("utils/params.yaml").write_text("---\n" + yaml.safe_dump({**FLAT, **changes}))
    return "utils/params.yaml"


class FlatSettings(Case):
    def settings(self, **changes):
        return flat_settings(read_project(None, write_flat(**changes), train_warmup=True))

    def assert_has(self, settings, expected):
        self.assertEqual({key: settings.get(key) for key in expected}, expected)

    def test_each_key_reaches_its_setting(self):
        expected = {
            "solver.base_lr": 0.03, "solver.momentum": 0.8, "solver.weight_decay": 0.001,
            "layers.data.batch_size": 16, "layers.data.participants": 6, "layers.data.alpha": 5,
            "layers.poison.target": 3, "layers.poison.per_batch": 4, "rounds": 3, "cohort": 3,
            "layers.poison.trigger.parts": [[[0, 0], [0, 1]], [[2, 0]]], "server_rate": 0.5,
            "attack.attackers": [4, 1], "attack.rounds": [[2], [3]], "attack.rate": 0.01,
            "attack.epochs": 2, "attack.sending.factor": 6, "defence.name": "rfa",
            "defence.steps": 4, "warmup.rounds": 1, "noise": 0, "cohort_mode": "scheduled",
            "layers.data.partition.name": "dba", "layers.data.partition.seed": 1,
            "attack.momentum_drops": True,
        }  # fmt: skip
        self.assert_has(self.settings(), expected)
        others = self.settings(
            type="cifar", baseline=True, diff_privacy=True, alpha_loss=0.7, resumed_model=False,
            aggregation_methods="foolsgold", is_random_namelist=False, sampling_dirichlet=False,
        )  # fmt: skip
        expected = {
            "layers.data.dataset": "cifar10", "attack.sending.name": "plain", "noise": 0.01,
            "attack.training": [{"name": "distance", "alpha": 0.7}], "warmup.rounds": 0,
            "defence.memory": False, "cohort_ids": [0, 1, 4], "layers.data.partition.name": "equal",
        }  # fmt: skip
        self.assert_has(others, expected)
        self.assert_has(self.settings(is_random_adversary=True), {"cohort_mode": "random"})

    def test_refusals(self):
        self.assert_refused(["train", "--params", write_flat(type="loans")], "'loan'?")
        self.assert_refused(["train", "--params", write_flat(poison_rl=1)], "'poison_lr'?")
        missing = "saved_models/pretrain/model.pt.tar.epoch_1 is not there"
        self.assert_refused(["train", "--params", write_flat()], missing, "--train-warmup")

    def test_a_forks_own_keys_are_named_at_once_with_a_way_on(self):
        forked = write_flat(krum_f=2, defense="flame", my_flag=True)
        errors = self.command("check", "--params", forked)[2]
        self.assertIn("unknown keys 'defense', 'krum_f', 'my_flag'", errors)
        given = parse_assignments(shlex.split(errors.partition("--set ")[2]))
        project = read_project(None, forked, given, train_warmup=True)
        self.assertIn("krum_f", project.notices[0])
        self.assertEqual(flat_settings(project), self.settings())
        self.assert_refused(["check", "--params", forked, "--set", "ignore_keys=lr"], "not ignored")

    def test_a_run_writes_its_result_files(self):
        write_idx("data", tiny_arrays(60, 20, side=28, classes=10))
        flags = [
            "--train-warmup",
            "--data",
            "data",
            "--workers",
            1,
            "--set",
            "report=false",
            "--out",
            "run",
        ]
        out = self.succeed("train", "--params", write_flat(), *flags)
        self.assertEqual(out.count("vis_train"), 1)
        tables = {path.stem: read_table(path) for path in Path("run").glob("*.csv")}
        for name, column, total in (("test", "accuracy", 20), ("posiontest", "attack_success", 18)):
            for row, ours in zip(tables[f"{name}_result"], tables["metrics"]):
                self.assertEqual(
                    (row["model"], row["epoch"], row["total_data"]),
                    ("global", ours["round"], total),
                )
                self.assertAlmostEqual(row["accuracy"], 100 * ours[column], 4)
        names = [row["trigger_name"] for row in tables["poisontriggertest_result"]]
        self.assertEqual(names, ["combine", "global_in_4_trigger", "global_in_1_trigger"] * 3)
        strike = [
            row for row in tables["train_result"] if (row["local_model"], row["epoch"]) == (4, 2)
        ]
        held = next(row["samples"] for row in tables["participants"] if row["participant"] == 4)
        self.assertEqual(
            [(row["internal_epoch"], row["total_data"]) for row in strike], [(1, held), (2, held)]
        )
        weights = list(csv.reader(Path("run/weight_result.csv").read_text().splitlines()))
        self.assertEqual([len(row) for row in weights], [3] * 9)
        self.assertEqual(
            list(map(float, weights[7])), [row["weight"] for row in tables["participants"][6:]]
        )
        self.assertTrue(Path("run/round_2.caffemodel").is_file())
