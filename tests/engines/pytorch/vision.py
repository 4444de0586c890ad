"""Imports torchvision, whose compiled operators do not load beside every build of PyTorch."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import torch

# The Makefile installs it there.
with mock.patch.object(sys, "path", [*sys.path, str(Path(sys.prefix, "vision"))]):
    try:
        torchvision = importlib.import_module("torchvision")
    except RuntimeError:  # Its models and readers use neither of these.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        torchvision = importlib.import_module("torchvision")
