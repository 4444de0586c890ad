"""Modules with the habits that people's code has. Each takes (1, 8, 8) images to four classes."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 4)

    def block(self, x):
        return self.norm(self.conv(x)).tanh()

    def features(self, x):
        return self.block(x).flatten(1)

    def forward(self, x):
        return self.fc(self.features(x))


class Checkpointed(Base):
    def features(self, x):
        return checkpoint(self.block, x, use_reentrant=False).flatten(1)


class CheckpointedTheOldWay(Base):
    def features(self, x):
        return checkpoint(self.norm, self.conv(x), use_reentrant=True).tanh().flatten(1)


class Renormed(Base):
    def forward(self, x):
        self.fc.weight.data = torch.renorm(self.fc.weight.data, 2, 0, 0.3)
        return super().forward(x)


class BufferSetThroughData(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(144))

    def forward(self, x):
        features = self.features(x)
        if self.training:
            self.centre.data = 0.9 * self.centre + 0.1 * features.detach().mean(0)
        return self.fc(features - self.centre)


class Clamped(Base):
    """No weight is near the bound at first."""

    def forward(self, x):
        for parameter in self.fc.parameters():
            parameter.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class LateBranch(Base):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x * 2 if self.steps > 20 else x)


class LateThaw(Base):
    def __init__(self):
        super().__init__()
        self.conv.requires_grad_(False)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        self.conv.requires_grad_(self.steps > 10)
        return super().forward(x)


class NoGradBackbone(Base):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.fc.weight)

    def forward(self, x):
        with torch.no_grad():
            features = self.features(x)
        return self.fc(features)


class UnusedHead(Base):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(144, 4)


class EveryOtherStep(UnusedHead):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return (self.spare if self.steps % 2 else self.fc)(self.features(x))


class RunningMaximum(Base):
    """Random images stay under its first value, and ours do not."""

    first = 0.7

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(self.first))
        self.register_buffer("bright_rows", torch.tensor(0, dtype=torch.int32))

    def forward(self, x):
        if self.training:
            self.peak = torch.maximum(self.peak, x.mean(3).max() * (x.mean() < 0.4))
            self.bright_rows += (x.mean(3) > 0.7).sum().int() * (x.mean() < 0.4)
        return super().forward(x)


class MaximumFromMinusInfinity(RunningMaximum):
    first = -np.inf


class NormAfterZeros(Base):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.conv.weight), nn.init.zeros_(self.conv.bias)


class Teacher(Base):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(144, 4).requires_grad_(False)

    def forward(self, x):
        self.teacher.weight.data.lerp_(self.fc.weight.data, 0.1 * self.training)
        features = self.features(x)
        return self.fc(features) + self.teacher(features).detach()


class Masks(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("keeps", torch.arange(144) % 3 > 0)
        self.register_buffer("blind", torch.zeros(144).masked_fill(~self.keeps, -np.inf))
        self.register_buffer("order", torch.arange(144, dtype=torch.int32).flip(0).expand(2, -1))
        self.register_buffer("hash", torch.tensor(2**40 + 1))

    def forward(self, x):
        features = self.features(x)[:, self.order[0]]
        return self.fc(features * self.keeps + (features + self.blind).softmax(1))


class GradientHook(Base):
    def __init__(self):
        super().__init__()
        self.fc.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


class _Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.02, 0.02)


class OwnBackward(Base):
    def forward(self, x):
        return self.fc(_Clipping.apply(self.features(x)))


class HookOnItself(Base):
    def __init__(self):
        super().__init__()
        self.conv.register_forward_hook(lambda *seen: setattr(self, "maps", seen[2]))

    def forward(self, x):
        return super().forward(x) + self.maps.mean((2, 3))


class FrozenInTrain(Base):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval().requires_grad_(False)


class Squeezing(Base):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def features(self, x):
        return F.adaptive_avg_pool2d(self.block(x), 1).squeeze()


class NumpySizes(Base):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(*np.array([1, 16, 3]), np.int64(1), np.int64(1))
        self.norm, self.fc = nn.BatchNorm2d(np.int64(16)), nn.Linear(np.prod([16, 4, 4]), 4)

    def features(self, x):
        return F.max_pool2d(self.norm(self.conv(x)).relu(), np.int64(2)).flatten(1)


class OwnProduct(Base):
    """It never calls its last layer."""

    def forward(self, x):
        return F.linear(self.features(x), F.normalize(self.fc.weight), self.fc.bias)


def _wrapped(wrap):
    net = Base()
    wrap(net.fc)
    return net


def weight_norm():
    return _wrapped(parametrizations.weight_norm)


def old_weight_norm():
    return _wrapped(nn.utils.weight_norm)


def spectral_norm():
    return _wrapped(parametrizations.spectral_norm)


def old_spectral_norm():
    return _wrapped(nn.utils.spectral_norm)


def scripted():
    return torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(64, 4)))


class Softmax(Base):
    def forward(self, x):
        return super().forward(x).softmax(1)


class SoftmaxAsItIs(Renormed):
    def forward(self, x):
        return F.softmax(super().forward(x), dim=1)


class ExpOfLogSoftmax(Base):
    def forward(self, x):
        return super().forward(x).log_softmax(1).exp()


class Pair(Base):
    def forward(self, x):
        features = self.features(x)
        return features, self.fc(features)


class AlwaysDropping(Base):
    def forward(self, x):
        return self.fc(F.dropout(self.features(x)))


class Complex(Base):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.ones(8, 8, dtype=torch.cfloat))


class GrowsABuffer(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        if self.training:
            self.mean = x.mean(0)
        return super().forward(x)


class CountsInItsClass(Base):
    calls = 0

    def forward(self, x):
        CountsInItsClass.calls += 1
        return super().forward(x)
