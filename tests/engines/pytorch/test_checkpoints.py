"""PyTorch checkpoints of the DBA code's architectures, in and out."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks.models import MnistNet, resnet18
from fedcaffe.config.dba.checkpoints import to_state_dict
from fedcaffe.config.project import read_project
from fedcaffe.engines.tasks import Request
from tests.simulation.test_reference import write_flat
from tests.support import Case, final_weights, tiny_arrays


class Checkpoints(Case):
    @pytest.mark.slow
    def test_logits_are_those_of_the_pytorch_model(self):
        torch.manual_seed(0)
        presets = [
            ("mnist", MnistNet(), 1, 28),
            ("cifar10", resnet18(False), 3, 32),
            ("tiny_imagenet", resnet18(True), 3, 64),
        ]
        for preset, model, channels, side in presets:
            with torch.no_grad():
                for name, values in model.state_dict().items():
                    if values.ndim == 1 and "conv" not in name:
                        values.uniform_(0.5, 1)
            torch.save({"state_dict": model.state_dict(), "epoch": 3, "lr": 0.1}, "model.pt")
            np.savez(f"{preset}.npz", **tiny_arrays(20, 3, side, channels=channels))
            data = {"root": f"{preset}.npz", "holdout": 0, "participants": 10, "partition": "equal"}
            simulation, engine = self.simulation(
                {"weights": "model.pt", "layers.data": data}, preset
            )
            logits = engine.logits(simulation.initial_weights(), [Request(np.arange(3))])[0][0]
            images = torch.from_numpy(simulation.test_source.pixels(np.arange(3)))
            self.assert_close(logits, model.eval()(images).detach(), 1e-5)
            exported = to_state_dict(simulation.initial_weights(), simulation.workload.layout)
            self.assertEqual(sorted(exported), sorted(model.state_dict()))
            for name, values in model.state_dict().items():
                np.testing.assert_array_equal(exported[name], values)

    def test_resumed_model_gives_the_round_and_the_rate(self):
        path = Path("saved_models/pretrain/model.pt.tar.epoch_1")
        path.parent.mkdir(parents=True)
        content = {"state_dict": MnistNet().state_dict(), "epoch": 2, "lr": 0.25}
        torch.save(content, path, _use_new_zipfile_serialization=False)
        project = read_project(None, write_flat())
        self.assertEqual((project.experiment.warmup.rounds, project.solver.base_lr), (2, 0.25))

    def test_a_checkpoint_is_never_run(self):
        class Payload:
            def __reduce__(self):
                return os.mkdir, ("made",)

        torch.save({"state_dict": Payload()}, "model.pt")
        self.assert_refused(
            ["check", "--solver", "demo", "--weights", "model.pt"], "more than tensors"
        )
        self.assertFalse(Path("made").exists())

    def test_a_runs_model_exports(self):
        settings = {"layers.data.participants": 200, "evaluation.images": 10, "report": False}
        run, model = self.train(settings, "demo", rounds=1), MnistNet()
        self.succeed("export", run.path, "model.pt")
        model.load_state_dict(torch.load("model.pt", weights_only=True))
        np.testing.assert_array_equal(
            nn.utils.parameters_to_vector(model.parameters()).detach(), final_weights(run)
        )

    def test_files_as_training_scripts_save_them(self):
        state = MnistNet().state_dict()
        beside = {
            "args": argparse.Namespace(out=Path("x")),
            "losses": np.ones(3),
            "best": np.float64(0.9),
            "epoch": torch.tensor(3),
        }
        others = {**beside, "optimizer": {"state": {}, "param_groups": []}}
        contents = [{key: state, **others} for key in ("model", "net", "model_state_dict", "mine")]
        for prefix in ("_orig_mod.", "module._orig_mod.", "model."):
            contents.append({prefix + key: values for key, values in state.items()})
        contents.append({**contents[-1], "criterion.weight": torch.ones(10)})
        expected = torch.cat([values.flatten() for values in state.values()])
        for content in contents:
            torch.save(content, "model.pt")
            simulation, _ = self.simulation({"weights": "model.pt"}, "demo")
            np.testing.assert_array_equal(simulation.initial_weights(), expected)
        for kind in (torch.float32, torch.float16, torch.bfloat16):
            save_file({key: values.to(kind) for key, values in state.items()}, "m.safetensors")
            simulation, _ = self.simulation({"weights": "m.safetensors"}, "demo")
            np.testing.assert_array_equal(simulation.initial_weights(), expected.to(kind).float())
        check = ["check", "--solver", "demo", "--weights"]
        os.truncate("m.safetensors", 5000)
        self.assert_refused([*check, "m.safetensors"], "damaged safetensors")
        torch.save({"teacher": state, "student": state}, "model.pt")
        self.assert_refused([*check, "model.pt"], "several state dicts")
