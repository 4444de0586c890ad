"""Makes a user's module, the same in every process, and fresh copies of it."""

from __future__ import annotations

import copy
import io
import pickle
from functools import cached_property
from typing import Any, Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedcaffe.engines.pytorch.modules.outputs import Reading
from fedcaffe.engines.pytorch.text import making
from fedcaffe.engines.pytorch.text.reading import TokenReading
from fedcaffe.nets.architecture import ModuleRequest
from fedcaffe.nets.spec import require
from fedcaffe.nets.text_models import TEXT_MODELS
from layers.draws import following
from layers.loading import python_objects
from layers.loading.plugins import load_callable
from layers.text.rows import sample_rows

SAMPLE_ROWS = 4


class Recipe(NamedTuple):
    request: ModuleRequest
    maker: bytes
    """The pickled callable or module, if it was handed over and cannot be imported."""

    def made(self) -> nn.Module:
        maker, arguments = self._maker(), self.request.arguments
        is_ready = isinstance(maker, nn.Module)
        require(not (is_ready and arguments), "it is made already, and takes no arguments")
        with following(self.request.seed):
            module = maker if is_ready else maker(**copy.deepcopy(arguments))
            kind = type(module).__name__
            require(isinstance(module, nn.Module), f"it gave a {kind}, not an nn.Module")
            module.cpu()
            if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
                module.eval()
                self.reading().logits(module, self.sample())
        for tensor in module.state_dict(keep_vars=True).values():
            if isinstance(tensor, Tensor) and not tensor.is_sparse and 0 in tensor.stride():
                tensor.data = tensor.data.contiguous()  # An expanded tensor cannot be loaded into.
        return module

    def _maker(self) -> Any:
        name, tokens = self.request.name, self.request.tokens
        if tokens and name in TEXT_MODELS:
            return making.built_in(name, tokens)
        maker = pickle.loads(self.maker) if self.maker else load_callable(name)
        return making.with_sizes(maker, self.request.arguments, tokens) if tokens else maker

    def reading(self) -> Reading:
        output, tokens = self.request.output, self.request.tokens
        return TokenReading(output, tokens=tokens) if tokens else Reading(output)

    def sample(self, number: int = 0) -> Tensor:
        random, shape = np.random.RandomState(number), self.request.image_shape
        if tokens := self.request.tokens:
            return torch.from_numpy(sample_rows(random, SAMPLE_ROWS, shape, tokens))
        return torch.from_numpy(random.random_sample((SAMPLE_ROWS, *shape)).astype("f4"))


class Copies:
    """Gives the module as it was made, however the last copy has been used."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, first = recipe, recipe.made()
        self.classes = list({type(part): None for part in first.modules()})
        # Unpickling is quicker than making it again, which may read files or draw every weight.
        self._saved = _saved(first)
        self._first_parameters = [] if self._saved else list(first.parameters())

    def fresh(self) -> nn.Module:
        if self._saved:
            module: nn.Module = torch.load(io.BytesIO(self._saved), weights_only=False)
            return module
        module = self.recipe.made()
        is_shared = set(map(id, module.parameters())) & set(map(id, self._first_parameters))
        return copy.deepcopy(module) if is_shared else module


class WorkingCopy:
    """The one copy that a worker trains or tests at a time, as a module may be large."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.module: nn.Module = nn.Identity()

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkingCopy, (self._recipe,)

    @cached_property
    def copies(self) -> Copies:
        return Copies(self._recipe)

    def renew(self, device: torch.device) -> None:
        self.module = nn.Identity()  # First, so that the two are never in memory together.
        self.module = self.copies.fresh().to(device)


def has_gradient_hooks(module: nn.Module) -> bool:
    hooks = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return any(getattr(each, name, None) for each in module.parameters() for name in hooks)


def _saved(module: nn.Module) -> bytes | None:
    """The module pickled, or None if a pickle cannot hold all of it."""
    if has_gradient_hooks(module):
        return None
    stream = io.BytesIO()
    pickling: Any = python_objects
    try:
        torch.save(module, stream, pickle_module=pickling, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    except Exception:  # As with TorchScript, a parametrization or an open file.
        return None
    return stream.getvalue()


def load_state(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Load these entries, and keep the module's own for the rest."""
    state = module.state_dict()  # It carries the versions that some layers' loaders ask for.
    state.update(values)
    module.load_state_dict(state)


def owners(module: nn.Module) -> dict[str, str]:
    """Each name of a parameter or buffer, with the first name of that same tensor."""
    parameters = module.named_parameters(remove_duplicate=False)
    first: dict[int, str] = {}
    named = [*parameters, *module.named_buffers(remove_duplicate=False)]
    return {name: first.setdefault(id(tensor), name) for name, tensor in named}


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, each under its first name."""
    return dict([*module.named_parameters(), *module.named_buffers()])
