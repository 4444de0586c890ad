"""Torchvision's classifiers as `model`."""

import torch
from torch import nn

from tests.engines.pytorch.test_modules import ModuleCase
from tests.engines.pytorch.vision import torchvision

models = torchvision.models


class Torchvision(ModuleCase):
    def run_of(self, make, way):
        self.project(side=32, channels=3, train=60, test=12)
        data = {"participants": 4, "partition": "equal", "holdout": 0, "batch_size": 15}
        self.settings = {"layers.data": data, "cohort": 2, "model": make, "solver.base_lr": 0.01}
        run = self.train({**self.settings, "rounds": 2, "attack.epochs": 1})
        self.assertIn(way, run.info["model"])
        self.assert_scores_as_reported(run, make())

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
