"""Turns a plug-in's PyTorch tensors into arrays that a checkpoint can hold, and back."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any, Mapping

import numpy as np


def tensor_form(value: Any) -> dict[str, Any] | None:
    """What `as_tensor` needs to know, if the value is a tensor or a list of tensors."""
    torch = sys.modules.get("torch")
    is_list = isinstance(value, (list, tuple))
    items = value if is_list else [value]
    if not (torch and len(items) and all(isinstance(item, torch.Tensor) for item in items)):
        return None
    first = items[0]
    return {
        "dtype": str(first.dtype).rpartition(".")[2],
        "device": str(first.device),
        "requires_grad": first.requires_grad and first.is_leaf,
        "is_list": is_list,
    }


def as_array(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [as_array(item) for item in value]
    tensor = value.detach().cpu()
    # NumPy has no bfloat16, and float32 holds it exactly.
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy().copy()


def as_tensor(values: np.ndarray, form: Mapping[str, Any]) -> Any:
    if form["is_list"]:
        return [as_tensor(row, {**form, "is_list": False}) for row in values]
    torch = import_module("torch")
    kind = {"dtype": getattr(torch, form["dtype"]), "device": form["device"]}
    return torch.tensor(values, **kind).requires_grad_(form["requires_grad"])
