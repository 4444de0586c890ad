"""Modules as users write them, for images of 8 by 8 pixels and four classes."""

import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


def stack(*middle):
    """The `middle` layers see eight maps of 6 by 6."""
    return nn.Sequential(nn.Conv2d(1, 8, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(288, 4))


def plain(width=8):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 4))


def batch_norm():
    return stack(nn.BatchNorm2d(8))


def counting_batch_norm():
    return stack(nn.BatchNorm2d(8, momentum=None))


def group_norm():
    return stack(nn.GroupNorm(2, 8))


def layer_norm():
    return stack(nn.LayerNorm([8, 6, 6]))


def dropout():
    return stack(nn.Dropout(0.5))


def channel_dropout():
    return stack(nn.Dropout2d(0.5))


def batch_norm_on_features():
    layers = nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4)
    return nn.Sequential(*layers)


def frozen():
    net = stack()
    net[0].requires_grad_(False)
    return net


def tied():
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), first, nn.Tanh(), second, nn.Tanh(), nn.Linear(64, 4))


def lazy():
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.Tanh(), nn.Flatten(), nn.LazyLinear(4))


def pretrained(file):
    net = batch_norm()
    net.load_state_dict(torch.load(file))
    return net


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier, self.conv = nn.Linear(72, 4), nn.Conv2d(1, 4, 3, padding="same")

    def forward(self, x):
        y = torch.tanh(self.conv(x))
        y = F.avg_pool2d(torch.cat([y, y + y], dim=1), 3, 2)
        return F.log_softmax(self.classifier(y.view(y.size(0), -1)), dim=1)


class Buffers(nn.Module):
    """It has a table of integers, a constant, and a counter."""

    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.randperm(64))
        self.register_buffer("centre", torch.tensor(0.5))
        self.register_buffer("steps", torch.tensor(0))
        self.fc = nn.Linear(64, 4)

    def forward(self, x):
        if self.training:
            self.steps += 1
        return self.fc(x.flatten(1)[:, self.order] - self.centre)


class WithLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack()

    def forward(self, x):
        return SimpleNamespace(logits=self.body(x), hidden=None)


class InPlace(nn.Module):
    """A trace has no sign that the ReLU also changes what the sum reads."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 8), nn.Linear(8, 4)

    def forward(self, x):
        y = self.first(x.flatten(1))
        return self.last(F.relu(y, inplace=True) + y)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(3.0))
        self.body = plain()

    def forward(self, x):
        if self.training:
            self.seen.mul_(0.5)
        return self.body(x)


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Reversing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.last(_Reverse.apply(self.first(x.flatten(1))))


def smooth():
    """No kink can turn rounding into another step."""
    features = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.AvgPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 4))


def smooth_with_a_hook():
    net = smooth()
    net[2].register_forward_hook(lambda *arguments: None)
    return net


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = plain()

    def forward(self, x):
        return self.body(x.tanh() if self.training and random.random() < 0.5 else x)


class Tiring(nn.Module):
    """It raises once its weights have moved."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 4)
        nn.init.zeros_(self.fc.bias)

    def forward(self, x):
        if self.fc.bias.any():
            raise ValueError("worn out")
        return self.fc(x.flatten(1))


def too_few_classes():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))


def for_other_images():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 4))


def gives_maps():
    return nn.Conv2d(1, 4, 3)


def gives_a_pair():
    return nn.Sequential(nn.Flatten(), nn.LSTM(64, 4))


def in_double():
    return plain().double()


def all_frozen():
    return plain().requires_grad_(False)


def no_module():
    return "a model"
