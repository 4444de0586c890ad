"""Imports torchvision, whose compiled operators do not load beside every build of PyTorch."""

import importlib

import torch

try:
    torchvision = importlib.import_module("torchvision")
except RuntimeError:  # Its models and readers use neither of these.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    torchvision = importlib.import_module("torchvision")
