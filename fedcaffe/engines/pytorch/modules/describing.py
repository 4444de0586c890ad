"""Turns a user's module into an `Architecture`."""

from __future__ import annotations

from functools import partial
from typing import Any, Mapping

import cloudpickle
import torch
from torch import Tensor, nn

from fedcaffe.engines.pytorch import devices
from fedcaffe.engines.pytorch.modules import survey
from fedcaffe.engines.pytorch.modules.equivalents import Untraceable
from fedcaffe.engines.pytorch.modules.recipe import Recipe, owners
from fedcaffe.engines.pytorch.modules.running import Tap
from fedcaffe.engines.pytorch.modules.survey import Step, Trial
from fedcaffe.engines.pytorch.modules.tracing import traced
from fedcaffe.nets.architecture import IMAGES, Architecture, Body, Stored, value_named
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import MODULE, Node, Param
from fedcaffe.nets.spec import BlobSpec, require
from fedcaffe.nets.weights import Entry, LayerBlobs, Layout
from layers.plugins import load_callable, raised
from layers.settings import InputError


def describe(
    name: str, arguments: Mapping[str, Any], image_shape: Shape, seed: int
) -> Architecture:
    doing = "making it"
    try:
        maker = cloudpickle.dumps(partial(load_callable(name), **arguments))
        recipe = Recipe(name, maker, seed, image_shape)
        with devices.own_defaults():
            module = recipe.made()
            doing = f"on images of shape {image_shape}, it"
            return _described(module, recipe)
    except InputError as error:
        raise InputError(f"model {name}: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"model {name}: {doing} {raised(error)}") from error


def _described(module: nn.Module, recipe: Recipe) -> Architecture:
    images = recipe.sample()
    for name, tensor in module.state_dict().items():
        require(isinstance(tensor, Tensor), f"its state dict has '{name}', which is no tensor")
        is_other = tensor.is_floating_point() and tensor.dtype != torch.float32
        require(not is_other, f"{name} is {tensor.dtype}; call .float() on the module")
    for name, parameter in module.named_parameters():
        problem = f"{name} has a gradient hook, which would not be called; do that in forward"
        require(not parameter._backward_hooks, problem)
    trials = {mode: survey.try_out(module, images, mode) for mode in (True, False)}
    tensors = survey.federated(module, trials[True].moved)
    layout = _layout(module, tensors, trials)
    try:
        train, test = (
            traced(module, images, mode, trial, trial.moved & tensors.keys())
            for mode, trial in trials.items()
        )
        why_not_traced = None
    except Untraceable as reason:
        train, test = (_as_it_is(module, recipe, layout, *each) for each in trials.items())
        why_not_traced = str(reason)
    params = {}
    for key, entry in layout.entries.items():
        initial = tensors[key].detach().float().numpy().copy()
        params[key] = Param(BlobSpec(entry.shape, initial), entry.lr_mult, entry.decay_mult)
    stored = _stored(module, layout)
    return Architecture(recipe.name, (train, test), params, layout, stored, why_not_traced)


def _layout(
    module: nn.Module, tensors: Mapping[str, Tensor], trials: Mapping[bool, Trial]
) -> Layout:
    """Submodules come in the order in which they run, so that the classifier is last."""
    keys_of: dict[str, list[str]] = {}
    for name, key in owners(module).items():
        if key in tensors:
            keys_of.setdefault(name.rpartition(".")[0], []).append(key)
    turns = {step.name: turn for turn, step in enumerate(trials[False].steps)}
    layers, holders = {}, {}
    for path in sorted(keys_of, key=lambda path: turns.get(path, -1)):
        # A bias may be registered before its weight, as after weight normalisation.
        keys = sorted(keys_of[path], key=lambda key: tensors[key].ndim < 2)
        kind = type(module.get_submodule(path)).__name__
        layers[path or "model"] = LayerBlobs(kind, tuple(keys), None)
        holders.update({key: path or "model" for key in keys if key not in holders})
    entries, size, parameters, fixed = {}, 0, 0, []
    for key in sorted(holders, key=lambda key: not isinstance(tensors[key], nn.Parameter)):
        tensor = tensors[key]
        span = slice(size, size := size + tensor.numel())
        role = "variance" if key.endswith("running_var") else "mean"
        if isinstance(tensor, nn.Parameter):
            role, parameters = "parameter", size
        learns = float(tensor.requires_grad)
        entries[key] = Entry(holders[key], role, tuple(tensor.shape), span, learns, learns)
        is_frozen = role == "parameter" and not learns
        fixed += [span] * (is_frozen or _is_constant(key, role, trials[True]))
    return Layout(entries, layers, parameters, size, tuple(fixed))


def _is_constant(key: str, role: str, trial: Trial) -> bool:
    """A buffer whose module ran in training, and left it alone."""
    ran = key.rpartition(".")[0] in {step.name for step in trial.steps}
    return role != "parameter" and ran and key not in trial.moved


def _stored(module: nn.Module, layout: Layout) -> dict[str, Stored]:
    first_names, stored = owners(module), {}
    for name, tensor in module.state_dict().items():
        key, values = first_names.get(name, name), tensor.numpy()
        stored[name] = Stored(values.dtype, key if key in layout.entries else values.copy())
    return stored


def _as_it_is(
    module: nn.Module, recipe: Recipe, layout: Layout, training: bool, trial: Trial
) -> Body:
    taps, logits = {}, value_named("logits")
    leaves = [step for step in trial.steps if survey.is_leaf(step.module)]
    if classifiers := [step for step in leaves if _has_matrix(step, layout) and step.taken]:
        taps["features@0"] = Tap(classifiers[-1].name, True, classifiers[-1].taken or ())
    if not training and (maps := list(filter(_gives_maps, leaves))):
        taps[value_named("maps")] = Tap(maps[-1].name, False, maps[-1].given or ())
    attrs = {
        "recipe": recipe,
        "training": training,
        "taps": tuple(taps.values()),
        "doubles_one_row": training and survey.refuses_one_row(module, recipe.sample()),
    }
    node = Node("model", MODULE, (IMAGES,), (logits, *taps), attrs, tuple(layout.entries))
    shapes = {value: tap.shape for value, tap in taps.items()}
    shapes[logits] = tuple(trial.logits.shape[1:])
    shapes[value_named("inside")] = (trial.activations(),)  # For the estimate of memory.
    return Body((node,), shapes, logits)


def _has_matrix(step: Step, layout: Layout) -> bool:
    layer = layout.layers.get(step.name or "model")
    return layer is not None and len(layout.entries[layer.keys[0]].shape) >= 2


def _gives_maps(step: Step) -> bool:
    is_map = step.given is not None and len(step.given) == 3 and min(step.given[1:]) > 1
    return is_map and not any(kind in type(step.module).__name__ for kind in ("Pool", "Dropout"))
