"""Torchvision's classifiers as `model`, and its data sets."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from layers.data import datasets
from tests.engines.pytorch.test_modules import ModuleCase
from tests.engines.pytorch.vision import torchvision
from tests.layers.test_readers import signs, write_gtsrb, write_svhn

models = torchvision.models


class Torchvision(ModuleCase):
    def run_of(self, make, way):
        self.project(side=32, channels=3, train=60, test=12)
        data = {"participants": 4, "partition": "equal", "holdout": 0, "batch_size": 15}
        self.settings = {"layers.data": data, "cohort": 2, "model": make, "solver.base_lr": 0.01}
        run = self.train({**self.settings, "rounds": 2, "attack.epochs": 1})
        self.assertIn(way, run.info["model"])
        self.assert_scores_as_reported(run, make())

    @pytest.mark.slow
    def test_resnet18(self):
        self.run_of(lambda: models.resnet18(num_classes=4), "with the fast paths")

    def test_vgg(self):
        def make():
            features = models.vgg.make_layers([8, "M", 16, "M", 16, "M", 16, "M"], batch_norm=True)
            with torch.device("meta"):  # Its own classifier has 120 million weights.
                net = models.VGG(nn.Identity(), init_weights=False)
            net.features, net.avgpool = features, nn.AdaptiveAvgPool2d(2)
            net.classifier = nn.Sequential(
                nn.Linear(64, 8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 4)
            )
            return net

        self.run_of(make, "with the fast paths")

    @pytest.mark.slow
    def test_mobilenet_v2(self):
        def make():
            return models.mobilenet_v2(num_classes=4, width_mult=0.25, dropout=0.0)

        self.run_of(make, "since it has a ReLU6")
        self.assert_trains_as_a_plain_loop(*self.simulation(self.settings), make())

    def test_a_small_vit(self):
        def make():
            return models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=4)

        self.run_of(make, "as it is")
        self.assert_trains_as_a_plain_loop(*self.simulation(self.settings), make())


class Datasets(ModuleCase):
    def test_our_readers_agree_with_torchvisions(self):
        arrays, to_array = signs(), lambda image: np.atleast_3d(image).transpose(2, 0, 1)
        write_svhn("svhn", arrays)
        write_gtsrb(
            arrays,
            "gtsrb/GTSRB/Training",
            "gtsrb/GTSRB/Final_Test/Images",
            "gtsrb/GT-final_test.csv",
        )
        with mock.patch.object(torchvision.datasets.SVHN, "_check_integrity"):
            theirs = {"svhn": torchvision.datasets.SVHN("svhn", "test", to_array)}
        theirs["gtsrb"] = torchvision.datasets.GTSRB(".", "test", to_array)
        for name, items in theirs.items():
            for found, expected in zip(datasets.load(name, ".").split("test"), zip(*items)):
                np.testing.assert_array_equal(found, expected)

    def test_a_dataset_of_tensors_with_a_normalised_module_on_every_path(self):
        self.project(channels=3)
        data, settings = np.load("data.npz"), {"normalize": "auto", "rounds": 2}

        def tensors(split):
            pair = torch.tensor(data[f"x_{split}"]) / 255, torch.tensor(data[f"y_{split}"])
            return torch.utils.data.TensorDataset(*pair)

        def make():
            return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 4))

        expected = self.train(settings, model=make, out="run")
        self.assert_same_run(self.train(settings, model=make, data=tensors), expected)
        self.assert_same_run(self.train(solver="run/solver.prototxt", model=make), expected)
