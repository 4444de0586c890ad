"""Decides which of a module's tensors go into the weight vector, and in what order."""

from __future__ import annotations

from functools import reduce
from types import FunctionType
from typing import Iterator, Mapping

import torch
from torch import Tensor, float32, nn

from fedcaffe.engines.pytorch.modules.recipe import owners
from fedcaffe.engines.pytorch.modules.survey import Trial
from fedcaffe.nets.architecture import INTEGERS, Stored
from fedcaffe.nets.graph import Param
from fedcaffe.nets.spec import BlobSpec, require
from fedcaffe.nets.weights import Entry, LayerBlobs, Layout
from layers.user_code.installed import is_users

_EXACT_IN_FLOAT32 = 2**24
_WAYS_TO_MOVE = {"requires_grad", "requires_grad_", "data"}
"""A module whose code has these names may change a frozen parameter after any number of steps."""


def require_federable(module: nn.Module) -> None:
    state = module.state_dict()
    for name, tensor in state.items():
        require(isinstance(tensor, Tensor), f"its state dict has '{name}', which is no tensor")
        is_other = tensor.is_floating_point() and tensor.dtype != float32
        require(not is_other, f"{name} is {tensor.dtype}; call .float() on the module")
        require(not tensor.is_sparse, f"{name} is sparse; register it with persistent=False")
    for name, parameter in module.named_parameters():
        way_on = "hold torch.view_as_real of it, and call torch.view_as_complex in forward"
        require(not parameter.is_complex(), f"{name} is complex; {way_on}")
        if parameter.requires_grad:
            require(name in state, f"{name} is trained, and its state dict leaves it out")
            require(parameter.isfinite().all(), f"{name} is trained, and is not finite")


def layout_of(module: nn.Module, training: Trial, testing: Trial) -> Layout:
    """Submodules come in the order in which they run, and parameters before buffers."""
    _require_same_entries(module, training, testing)
    tensors = _federated(module, training.moved)
    still = [
        key
        for key, tensor in tensors.items()
        if not (tensor.is_floating_point() or key in training.moved)
    ]
    layers = _layers(module, {key: tensors[key] for key in tensors if key not in still}, testing)
    if still:
        layers[INTEGERS] = LayerBlobs("Buffers", tuple(still), None)
    holders: dict[str, str] = {}
    for path, layer in layers.items():
        holders.update({key: path for key in layer.keys if key not in holders})
    entries, size, parameters = {}, 0, 0
    for key in sorted(holders, key=lambda key: not _is_parameter(tensors[key])):
        tensor = tensors[key]
        span = slice(size, size := size + tensor.numel())
        role = "variance" if key.endswith("running_var") else "mean"
        if _is_parameter(tensor):
            role, parameters = "parameter", size
        learns = float(role == "parameter" and tensor.requires_grad)
        entries[key] = Entry(holders[key], role, tuple(tensor.shape), span, learns, learns)
    return Layout(entries, layers, parameters, size)


def frozen_parameters(module: nn.Module, training: Trial) -> set[str]:
    """The parameters that need no gradient, and that the module shows no sign of changing."""
    if _WAYS_TO_MOVE & set(_names_used_in_passes(module)):
        return set()
    after = dict(training.module.named_parameters())
    return {
        name
        for name, parameter in module.named_parameters()
        if _is_parameter(parameter) and not (parameter.requires_grad or after[name].requires_grad)
        if torch.equal(parameter, after[name])
    }


def _names_used_in_passes(module: nn.Module) -> Iterator[str]:
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    for kind in (kind for kind in kinds if is_users(kind.__module__)):
        for name, method in vars(kind).items():
            if isinstance(method, FunctionType) and name not in ("__init__", "train"):
                yield from method.__code__.co_names


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_floating_point()


def _require_same_entries(module: nn.Module, training: Trial, testing: Trial) -> None:
    """Refuse an entry that training creates or resizes. One that testing makes too is a cache."""
    before, trained, tested = (
        {name: tensor.shape for name, tensor in each.state_dict().items()}
        for each in (module, training.module, testing.module)
    )
    for name, shape in trained.items():
        is_cache = name not in before and name in tested
        require(
            is_cache or before.get(name) == shape,
            f"its '{name}' gets its shape only in forward, so it cannot be federated; give it "
            "that shape in __init__, or register it with persistent=False",
        )


def _federated(module: nn.Module, moved: set[str]) -> dict[str, Tensor]:
    """The tensors that go into the weight vector, each under its first name."""
    first_names, chosen = owners(module), {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if first_names.get(name) != name or is_idle_counter(module, name):
            continue
        if tensor.is_floating_point() or _is_small_integer(tensor):
            chosen[name] = tensor
        else:
            require(name not in moved, f"it changes '{name}', which float32 cannot hold")
    return chosen


def _is_small_integer(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool((tensor.double().abs() <= _EXACT_IN_FLOAT32).all())


def is_idle_counter(module: nn.Module, name: str) -> bool:
    """BatchNorm reads its count of batches only where it has no momentum."""
    *path, field = name.split(".")
    if field != "num_batches_tracked":
        return False
    return getattr(reduce(getattr, path, module), "momentum", None) is not None


def _layers(
    module: nn.Module, tensors: Mapping[str, Tensor], trial: Trial
) -> dict[str, LayerBlobs]:
    keys_of: dict[str, list[str]] = {}
    for name, key in owners(module).items():
        if key in tensors:
            keys_of.setdefault(name.rpartition(".")[0], []).append(key)
    turns = {step.name: turn for turn, step in enumerate(trial.steps)}
    layers, submodules = {}, dict(module.named_modules(remove_duplicate=False))
    for path in sorted(keys_of, key=lambda path: turns.get(path, -1)):
        # A bias may be registered before its weight, as after weight normalisation.
        keys = sorted(keys_of[path], key=lambda key: tensors[key].ndim < 2)
        kind = type(submodules[path]).__name__
        layers[path or "model"] = LayerBlobs(kind, tuple(keys), None)
    return layers


def params_of(layout: Layout, stored: Mapping[str, Stored]) -> dict[str, Param]:
    """The layout's tensors as a graph has them, each starting as the module was made."""
    params = {}
    for key, entry in layout.entries.items():
        initial = BlobSpec(entry.shape, stored[key].encoded(stored[key].first))
        params[key] = Param(initial, entry.lr_mult, entry.decay_mult)
    return params


def stored_of(module: nn.Module, layout: Layout) -> dict[str, Stored]:
    first_names, stored = owners(module), {}
    for name, tensor in module.state_dict().items():
        key = first_names.get(name, name)
        stored[name] = Stored(key if key in layout.entries else None, tensor.numpy())
    return stored
