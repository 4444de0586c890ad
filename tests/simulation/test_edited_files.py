"""Bad input gets one message and exit status 2; ordinary files give what clean ones give."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fedcaffe.config.project import read_project
from tests.engines.agreement.cases import layer
from tests.layers.test_datasets import write_idx
from tests.support import BODY, FEED, LOSS, Case, final_weights, python, tiny_arrays, write_project

CHECK = ["check", "--solver", "solver.prototxt"]
NET, SOLVER, YAML = "net.prototxt", "solver.prototxt", "experiment.yaml"
OURS = 'module: "layers" layer: "PoisonDataLayer"'

EDITS = [
    (NET, "num_output: 4 kernel", "num_outputs: 4 kernel", "net.prototxt, line 17", "'num_output'?"),
    (NET, '"ReLU"', '"Relu"', "net.prototxt, line 18: layer 'relu'", "'ReLU'?"),
    (NET, 'bottom: "pool"', 'bottom: "pol"', "line 21: layer 'fc'", "bottom 'pol'", "'pool'?"),
    (NET, "pool: MAX", "pool: max", "line 20", "'MAX'?"),
    (NET, "kernel_size: 3", "kernel_size: 30", "layer 'conv'", "leaves nothing"),
    (NET, "stride: 2", "stride: 2 stride: 3", "line 20", "stride"),
    (NET, "stride: 2", "stride: 4", "layer 'pool'", "last window is outside"),
    (NET, '"xavier"', '"xaver"', "layer 'conv'", "'xavier'?"),
    (NET, 'name: "relu"', 'name: "conv"', "line 18", "used twice"),
    (NET, 'top: "pool"', 'top: "data"', "layer 'pool'", "'data' is made twice"),
    (NET, 'top: "loss" }', 'top: "loss"', "net.prototxt"),
    (NET, '"ReLU"', '"ReLU" dropout_param { }', "dropout_param has no effect on a ReLU"),
    (NET, '"ReLU" bottom: "conv" top: "conv" }', '"Sigmoid" bottom: "conv" top: "conv" } layer { name: "d" type: "Dropout" bottom: "conv" top: "conv" }', "layer 'd'", "corrupts"),
    (NET, 'top: "fc"\n  inner_product_param {', 'top: "fc"\n  inner_product_param { axis: 0', "net.prototxt, line"),
    (NET, "inner_product_param { num_output: 4", "inner_product_param { num_output: 3", "has label 3, the net 3 outputs"),
    (NET, OURS, OURS.replace('"layers"', '"layer"'), "layer 'poison'", "no module 'layer'", "'layers'?"),
    (NET, OURS, OURS.replace("DataLayer", "Layer"), "layer 'poison'", "'PoisonDataLayer'?"),
    (NET, "batch_size: 8,", "batchsize: 8,", "line 1: layer 'data'", "'batch_size'?"),
    (NET, "holdout: 16}", "holdout: 16", "line 1: layer 'data': param_str"),
    (NET, "{target: 2,", "{target: __import__('os').mkdir('made'),", "layer 'poison'", "target"),
    (NET, "target: 2", "target: 4", "layer 'poison'", "target 4 is not 0 to 3"),
    (NET, "gap: [1, 1]", "gap: [1, 9]", "layer 'poison'", "[0, 11] is outside the 8x8 image"),
    (NET, 'bottom: "label"', 'bottom: "truth"', "layer 'poison'", "does not use both its tops"),
    (NET, '"ReLU"', '"Threshold"', "layer 'relu'", "no gradient"),
    (NET, 'top: "loss"', 'top: "loss" propagate_down: [true, true]', "labels have no gradient"),
    (NET, "pool: MAX", "pool: STOCHASTIC", "layer 'pool'"),
    (NET, "holdout: 16", "resize: [4, 4]", "resize is for folders"),
    (SOLVER, '"fixed"', '"poly" power: 1 max_iter: 2', "reaches zero at max_iter"),
    (YAML, "report: false", "solver: {solver_type: ADAM}", "solver_type cannot be overridden"),
    (NET, LOSS, "", "needs a SoftmaxWithLoss"),
    (SOLVER, "base_lr", "base_rl", "solver.prototxt, line 2", "'base_lr'?"),
    (SOLVER, '"fixed"', '"step"', "solver.prototxt", "positive stepsize"),
    (SOLVER, 'lr_policy: "fixed"', "", "lr_policy is missing"),
    (SOLVER, "net.prototxt", "nets.prototxt", "'net.prototxt'?"),
    (YAML, "cohort", "cohrt", "experiment.yaml", "'cohort'?"),
    (YAML, "cohort: 4", "cohort: 4\nrounds: 9", "experiment.yaml, line 3", "'rounds' is repeated"),
    (YAML, "cohort: 4", "cohort: many", "cohort: input should be a valid integer"),
    (YAML, "cohort: 4", "cohort: 13", "12 participants hold images"),
    (YAML, "epochs", "epoch", "attack: unknown key 'epoch'", "'epochs'?"),
    (YAML, "attackers: 2", "attackers: [3, 12]", "no participant 12"),
    (YAML, "attackers: 2", "attackers: 5, whole_trigger: true", "5 strike in round 2"),
    (YAML, "attackers: 2, shots: multi", "attackers: 5", "trigger.split=5"),
    (YAML, "shots: multi", "start: 1", "falls in the 1 clean rounds"),
    (YAML, "report: false", "defence: krun", "'krum'?"),
    (YAML, "report: false", "defence: bulyan", "at least 7 (n >= 4f + 3), not 4"),
    (YAML, "report: false", "defence: fltrust\nlayers: {data: {holdout: 0}}", "needs a root set"),
    (YAML, "report: false", "layers: {dta: {alpha: 1}}", "'data'?"),
    (YAML, "report: false", "solver: {base_lr: fast}", "solver.base_lr"),
    (YAML, "report: false", "extends: experiment.yaml", "in a circle"),
    (YAML, "report: false", "seed: !!python/object/apply:os.mkdir [made]", "experiment.yaml, line 5"),
    (YAML, "report: false", "weights: clean.caffemodel", "clean.caffemodel is not there", "fedcaffe train --solver"),
]  # fmt: skip


class BadInput(Case):
    @pytest.mark.slow
    def test_each_edit_is_named(self):
        for file, old, new, *fragments in EDITS:
            with self.subTest(new):
                self.project()
                self.edit(file, old, new)
                self.assert_refused(CHECK, *fragments)
                self.assert_refused(["train", *CHECK[1:]], *fragments)
        self.assertFalse(Path("made").exists() or Path("runs").exists())

    def test_flags(self):
        self.project()
        self.assert_refused(["train", "--solver", "minst"], "'mnist'?")
        self.assert_refused([*CHECK, "--params", "experimnt"], "'experiment'?")
        self.assert_refused([*CHECK, "--set", "rounds"], "dotted.key=value")
        self.assert_refused([*CHECK, "--workers", "0"], "at least 1")
        self.assert_refused([*CHECK, "--data", "nowhere"], "nowhere")
        self.assert_refused(
            [*CHECK, "--set", "layers.conv.convolution_param.num_output=1000000"], "GiB of memory"
        )

    def test_weights_that_do_not_fit(self):
        self.project()
        weights = self.train(rounds=1).path / "final.caffemodel"
        Path("cut.caffemodel").write_bytes(weights.read_bytes()[:-9])
        self.assert_refused([*CHECK, "--weights", "cut.caffemodel"], "cut.caffemodel: truncated")
        self.assert_refused(
            [*CHECK, "--weights", self.write("empty", "")], "Missing layers: conv, fc"
        )
        wider = ["--set", "layers.conv.convolution_param.num_output=5"]
        self.assert_refused([*CHECK, "--weights", weights, *wider], "layer 'conv' has shapes")
        self.edit(NET, 'name: "fc"', 'name: "fc1"')
        self.assert_refused(
            [*CHECK, "--weights", weights], "Missing layers: fc1. Unused layers: fc"
        )

    def test_a_users_layers_py_beside_the_net_is_named(self):
        write_project(Path("mine"))
        self.write("mine/layers.py", "class Mine: pass")
        self.edit(f"mine/{NET}", "PoisonDataLayer", "Mine")
        self.assert_refused(
            ["check", "--solver", "mine"], "layers.py has the name of FedCaffe's module"
        )

    def test_check_prints_shapes_parameters_and_settings(self):
        self.project()
        out = self.succeed(*CHECK, "--set", "layers.data.alpha=3")
        for fragment in (
            "pool (8, 4, 4, 4)",
            "300 parameters",
            "layers.data.alpha: 3.0",
            "cohort: 4",
        ):
            self.assertIn(fragment, out)


class OrdinaryFiles(Case):
    def test_windows_files_in_a_folder_with_spaces_and_accents(self):
        clean = self.train({"noise": 0.0005}, write_project(Path("clean")))
        solver = write_project(Path("mes expériences #1"))
        self.edit(solver, "0.0005", "5e-4 # décroissance")
        self.edit(solver.with_name(YAML), "rounds: 4", "rounds: 04\nnoise: 5e-4")
        for name in (NET, SOLVER, YAML):
            path = solver.with_name(name)
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        edited = self.train(solver=solver, out="résultats 1")
        self.assert_same_run(clean, edited)
        self.assert_same_run(clean, self.train(solver=edited.path / SOLVER))

    def test_a_net_relative_to_the_working_directory_or_in_two_files(self):
        solver = write_project(Path("models"))
        clean = self.train(solver=solver)
        self.edit(solver, NET, f"models/{NET}")
        self.assert_same_run(clean, self.train(solver=solver))
        shutil.copy(f"models/{NET}", "models/test.prototxt")
        self.edit(
            solver, "net:", 'test_net: "test.prototxt" test_iter: 1 test_interval: 1 train_net:'
        )
        self.assert_same_run(clean, self.train(solver=solver))

    def test_hints_a_side_head_and_accuracy_on_probabilities_change_nothing(self):
        self.project()
        clean = self.train({"solver.weight_decay": 0})
        self.edit(NET, "kernel_size: 3", "kernel_size: 3 engine: CUDNN")
        side = layer("InnerProduct", "inner_product_param { num_output: 4 }", "pool", "aux", "aux")
        side += layer("SoftmaxWithLoss", "loss_weight: 0", "aux label", "idle", "idle")
        probabilities = layer("Softmax", "", "fc", "prob", "prob")
        probabilities += layer("Accuracy", "", "prob label", "right", "right")
        for extra in (side, probabilities):
            self.write(
                NET,
                "force_backward: true\n"
                + Path(NET).read_text().split(LOSS)[0].replace("force_backward: true", "")
                + LOSS
                + extra,
            )
            run = self.train({"solver.weight_decay": 0})
            self.assertEqual(*([row["loss"] for row in each.metrics] for each in (run, clean)))

    def test_an_edited_copy_wins_over_the_preset_of_its_name(self):
        self.succeed("init", "demo")
        self.edit("demo/clean.yaml", "rounds: 20", "rounds: 14")
        out = self.succeed("check", "--solver", "demo", "--set", "attack.attackers=3")
        self.assertIn("The run ends in round 14, before attackers", out)
        self.assertIn("Only 3 of the trigger's 4 parts", out)
        self.assert_refused(["init", "demo"], "is not overwritten")

    @pytest.mark.once
    @pytest.mark.slow
    def test_a_net_without_a_poison_layer_trains_cleanly(self):
        self.project(experiment="rounds: 3\ncohort: 4")
        feed = FEED[: FEED.index('layer {\n  name: "poison"')].replace('"raw"', '"data"')
        self.write(NET, feed.replace('"truth"', '"label"') + BODY + LOSS)
        run = self.train()
        self.assertEqual({row["attack_success"] for row in run.metrics}, {None})
        self.assertTrue((run.path / "report.html").is_file())
        self.project(experiment="rounds: 3\ncohort: 4\nreport: false")
        np.testing.assert_array_equal(final_weights(run), final_weights(self.train()))


class Overrides(Case):
    def test_numpys_numbers_are_numbers(self):
        self.project()
        simulation, _ = self.simulation({"layers.data.alpha": np.float64(3), "cohort": np.int64(2)})
        self.assertEqual(
            (simulation.workload.train.data.alpha, simulation.experiment.cohort), (3, 2)
        )

    def test_another_name_drops_the_old_options(self):
        self.project(experiment="defence: {name: rfa, steps: 3}")
        self.assertEqual(
            read_project(".", settings={"defence.floor": 1}).experiment.defence.steps, 3
        )
        settings = {"defence.assumed_attackers": 2, "defence.name": "krum"}
        self.assertEqual(
            read_project(".", settings=settings).experiment.defence.assumed_attackers, 2
        )

    def test_a_name_in_both_phases_is_the_train_layer_but_the_data_set_is_shared(self):
        self.project()
        write_idx("other", tiny_arrays(64, 12))
        simulation, _ = self.simulation(
            {"layers.data": {"batch_size": 5, "dataset": "mnist", "root": "other"}}
        )
        self.assertEqual(
            (simulation.workload.train.data.batch_size, simulation.workload.test.data.batch_size),
            (5, 25),
        )
        self.assertEqual(len(simulation.test_source.labels), 12)


CAPPED = """
import json, resource, sys, psutil
from fedcaffe.cli import main
from fedcaffe.engines.engine import choose_kind

import fedcaffe.launch.sweeps.sweep
choose_kind("auto").name
room = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (room, room))
for arguments in json.loads(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 10, -1))
    print(main(arguments))
"""


class Limits(Case):
    @pytest.mark.slow
    def test_refusals_fit_in_half_a_gigabyte_and_ten_seconds(self):
        self.project()
        bomb = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]\n"
        bomb += "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12))
        texts = {
            "bomb": bomb,
            "deep": "a: " + "[" * 5000,
            "loop": "a: &a [*a]",
            "long": "#" * 2**19,
        }
        for name, text in texts.items():
            self.write(f"{name}.yaml", text)
        self.write("grid.yaml", json.dumps({"grid": {key: list(range(100)) for key in "abcdef"}}))
        with open("huge.prototxt", "wb") as stream:
            stream.truncate(2**32)
        for folder, count in (("claims", 2**32 - 1), ("lies", 2**24)):
            write_idx(folder, tiny_arrays(4, 4))
            Path(folder, "train-images-idx3-ubyte").write_bytes(
                struct.pack(">4I", 0x803, count, 28, 28)
            )
        with zipfile.ZipFile("lies.npz", "w") as archive, archive.open(
            "x_train.npy", "w"
        ) as stream:
            header = {"descr": "|u1", "fortran_order": False, "shape": (2**20, 64, 64)}
            np.lib.format.write_array_header_1_0(stream, header)
        mnist = [*CHECK, "--set", "layers.data.dataset=mnist", "--data"]
        refusals = {
            "aliases expand": [*CHECK, "--params", "bomb"],
            "nested more than 32": [*CHECK, "--params", "deep"],
            "refers to itself": [*CHECK, "--params", "loop"],
            "long.yaml: larger than": [*CHECK, "--params", "long"],
            "huge.prototxt: larger than": ["check", "--solver", "huge.prototxt"],
            "larger than Caffe's limit": [*CHECK, "--weights", "huge.prototxt"],
            "over the limit of 10,000": ["sweep", "grid.yaml"],
            "over the limit of 16 GiB": [*mnist, "claims"],
            "does not fill shape (16777216": [*mnist, "lies"],
            "'x_train' does not fill": [*CHECK, "--data", "lies.npz"],
            "participants: input should be less": [
                *CHECK,
                "--set",
                "layers.data.participants=1e12",
            ],
            "1,000,000 pixels": [*CHECK, "--set", "layers.poison.trigger.size=[99999, 99999]"],
            "2^31 values": [*CHECK, "--set", "layers.fc.inner_product_param.num_output=4000000000"],
        }
        result = python("-c", CAPPED, json.dumps(list(refusals.values())))
        self.assertEqual(result.stdout.split(), ["2"] * len(refusals), result.stderr)
        for fragment, line in zip(refusals, result.stderr.splitlines()):
            self.assertIn(fragment, line)
