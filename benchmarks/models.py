"""The presets' nets as ordinary PyTorch modules, named as the DBA code's checkpoints name them."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn


class MnistNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5)
        self.fc1, self.fc2 = nn.Linear(800, 500), nn.Linear(500, 10)

    def forward(self, x: Tensor) -> Tensor:
        for convolution in (self.conv1, self.conv2):
            x = F.max_pool2d(convolution(x).relu_(), 2)
        return self.fc2(self.fc1(x.flatten(1)).relu_())


def loan_net() -> nn.Module:
    hidden = [
        nn.Linear(91, 46),
        nn.Dropout(),
        nn.ReLU(),
        nn.Linear(46, 23),
        nn.Dropout(),
        nn.ReLU(),
    ]
    return nn.Sequential(*hidden, nn.Linear(23, 9))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, side_name: str) -> None:
        super().__init__()
        stride, self.side_name = width // inputs, side_name
        self.conv1, self.bn1 = _convolution(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _convolution(width, width, 3), nn.BatchNorm2d(width)
        side = [_convolution(inputs, width, 1, stride), nn.BatchNorm2d(width)]
        self.add_module(side_name, nn.Sequential(*side) if stride > 1 else nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        main = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (main + getattr(self, self.side_name)(x)).relu_()


def resnet18(tiny: bool) -> nn.Module:
    width, side = (64, "downsample") if tiny else (32, "shortcut")
    net = nn.Sequential()
    net.conv1 = _convolution(3, width, *((7, 2) if tiny else (3, 1)))
    net.bn1, net.relu = nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    net.pool = nn.MaxPool2d(3, 2, 1) if tiny else nn.Identity()
    for stage in range(4):
        inputs, outputs = width << max(stage - 1, 0), width << stage
        blocks = nn.Sequential(_Block(inputs, outputs, side), _Block(outputs, outputs, side))
        net.add_module(f"layer{stage + 1}", blocks)
    net.average = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net.add_module("fc" if tiny else "linear", nn.Linear(8 * width, 200 if tiny else 10))
    return net
