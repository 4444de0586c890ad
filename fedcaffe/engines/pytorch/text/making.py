"""Finds what makes a module for tokens, and tells it the sizes that the data decides."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Callable, Mapping

from torch import nn

from fedcaffe.engines.pytorch.text.adapters import Adapters
from fedcaffe.engines.pytorch.text.lstm import WordLSTM
from fedcaffe.nets.text_models import TEXT_MODELS
from layers.text.rows import Tokens

_MODULES: dict[str, Callable[[Any, Tokens], nn.Module]] = {
    "lstm": WordLSTM,
    "huggingface": Adapters,
}


def built_in(name: str, tokens: Tokens) -> Callable[..., nn.Module]:
    return lambda **options: _MODULES[name](TEXT_MODELS[name](name=name, **options), tokens)


def with_sizes(maker: Any, arguments: Mapping[str, Any], tokens: Tokens) -> Any:
    """A user's callable, with the data's `vocabulary` and `classes` if it takes and lacks them."""
    if isinstance(maker, nn.Module):
        return maker
    takes = inspect.signature(maker).parameters
    sizes = {"vocabulary": tokens.vocabulary, "classes": tokens.classes}
    required = (
        name for name in sizes if name in takes and takes[name].default is takes[name].empty
    )
    return partial(maker, **{name: sizes[name] for name in required if name not in arguments})
