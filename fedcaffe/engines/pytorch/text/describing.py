"""Turns a module that reads tokens into an `Architecture`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcaffe.engines.pytorch.modules import survey
from fedcaffe.engines.pytorch.modules.federating import (
    frozen_parameters,
    layout_of,
    params_of,
    require_federable,
    stored_of,
)
from fedcaffe.engines.pytorch.modules.identity import identity_of
from fedcaffe.engines.pytorch.modules.outputs import Calls, described
from fedcaffe.engines.pytorch.modules.recipe import Copies, WorkingCopy
from fedcaffe.engines.pytorch.modules.running import Conduct
from fedcaffe.engines.pytorch.text.adapters import Adapters
from fedcaffe.engines.pytorch.text.passes import FEATURES, features_in, last_product
from fedcaffe.engines.pytorch.text.reading import IGNORED, Feed, TokenReading
from fedcaffe.engines.pytorch.text.scoring import OWN_SCORES
from fedcaffe.engines.pytorch.text.training import OWN_LOSS
from fedcaffe.nets.architecture import IMAGES, Architecture, Body, value_named
from fedcaffe.nets.fillers import Shape
from fedcaffe.nets.graph import MODULE, Node
from fedcaffe.nets.spec import require
from fedcaffe.nets.text_models import TEXT_MODELS
from layers.draws import following

_WHOLE_BATCHES = "on whole batches at full length, since padding or other rows change its logits"


def describe_for_tokens(copies: Copies) -> Architecture:
    name, module = copies.recipe.request.name, survey.in_mode(copies, training=True)
    require_federable(module)
    training, testing = survey.try_out(copies, True), survey.try_out(copies, False)
    reading = testing.reading
    assert isinstance(reading, TokenReading)
    needed = reading.tokens.classes
    require(testing.classes >= needed, f"it has {testing.classes} outputs, and the data {needed}")
    probe = _Probe(copies, reading)
    is_random = survey.is_random_in_testing(copies)
    is_elastic = not (training.moved or is_random) and probe.is_elastic()
    require(
        is_random or not reading.tokens.predicts_words or probe.is_causal(),
        "its logits at a position depend on later tokens, so it sees the word that it is to "
        "predict; take a causal model",
    )
    probe.check_own_methods()
    classifier, features = probe.last_layer()
    layout = replace(layout_of(module, training, testing), classifier=classifier)
    resting = tuple(key for key, entry in layout.entries.items() if not entry.lr_mult)
    stored, working = stored_of(module, layout), WorkingCopy(copies.recipe)
    still = frozen_parameters(module, training)
    moving = tuple(key for key in layout.entries if key not in still)

    def body(trial: survey.Trial) -> Body:
        own = replace(reading, gives_probabilities=trial.reading.gives_probabilities)
        own = replace(own, is_elastic=is_elastic)
        conduct = Conduct(working, trial.is_training, own, (), False, stored)
        shapes: dict[str, Shape] = {value_named("logits"): (trial.classes,)}
        shapes.update({FEATURES: features} if features else {})
        options = {"conduct": conduct, "moving": moving}
        node = Node("model", MODULE, (IMAGES,), tuple(shapes), options, moving)
        # For the estimate of memory. Groups of like length have a size of their own.
        inside = 0 if is_elastic else trial.activations()
        return Body((node,), {**shapes, value_named("inside"): (inside,)}, value_named("logits"))

    identity = identity_of(copies)
    architecture = Architecture(
        name=name,
        bodies=(body(training), body(testing)),
        params=params_of(layout, stored),
        layout=replace(layout, resting=resting),
        stored=stored,
        why_not_traced="it reads tokens",
        gives_probabilities=training.reading.gives_probabilities,
        is_random_in_testing=is_random,
        # A built-in one's steps are its settings, and else only those of a library's version.
        identity={**identity, "steps": ""} if name in TEXT_MODELS else identity,
        way="on groups of rows of like length" if is_elastic else _WHOLE_BATCHES,
    )
    if not isinstance(module, Adapters):
        return architecture
    require(is_elastic, "its logits change with the padding after a text, so it cannot be batched")
    return replace(
        architecture, adapter_files=module.base.files, outside_bytes=module.outside_bytes()
    )


class _Probe:
    """Tries a module for testing, at weights where no layer of zeros hides the rest."""

    def __init__(self, copies: Copies, reading: TokenReading) -> None:
        self._module, self._reading = survey.in_mode(copies, training=False), reading
        survey.perturb(self._module, 0)
        self._rows = copies.recipe.sample()
        self._feed = reading.feed(self._module, self._rows.numpy(), np.zeros(len(self._rows), int))

    def is_elastic(self) -> bool:
        trimming = replace(self._reading, is_elastic=True)
        with following(0), torch.no_grad():
            together = self._reading.logits(self._module, self._rows)
            try:
                alone = [trimming.logits(self._module, row[None]) for row in self._rows]
                return _are_close(torch.cat(alone), together)
            except (IndexError, RuntimeError, ValueError):
                return False

    def is_causal(self) -> bool:
        tokens, mask, labels = self._feed
        at_first = torch.full_like(labels, IGNORED)
        at_first[:, 0] = 0
        others = tokens.clone()
        others[:, 1:] = (tokens[:, 1:] + 1) % self._reading.tokens.vocabulary
        others = torch.where(mask, others, tokens)
        with following(0), torch.no_grad():
            feeds = (Feed(each, mask, at_first) for each in (tokens, others))
            return _are_close(*(self._reading.labelled(self._module, feed) for feed in feeds))

    def check_own_methods(self) -> None:
        module, feed = self._module, self._feed
        if hasattr(module, OWN_LOSS):
            with following(0):
                loss = getattr(module, OWN_LOSS)(*feed)
            is_one = isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad
            require(is_one, f"{OWN_LOSS} must give one number to descend on, not {described(loss)}")
        if hasattr(module, OWN_SCORES):
            with following(0), torch.no_grad():
                scores = getattr(module, OWN_SCORES)(*feed)
            shapes = [getattr(each, "shape", None) for each in scores if isinstance(scores, tuple)]
            require(
                shapes == [feed.labels.shape] * 2,
                f"{OWN_SCORES} must give losses and predictions, each in the labels' shape "
                f"{tuple(feed.labels.shape)}, not {described(scores)}",
            )

    def last_layer(self) -> tuple[tuple[str, ...], Shape | None]:
        """The keys of the matrix that gives the logits and of its bias, and the features' shape."""
        with following(0), torch.no_grad(), Calls() as recorded:
            logits = self._reading.labelled(self._module, self._feed)
        product = last_product(recorded.calls, logits)
        if product is None:
            return (), None
        keys = _keys_of(product.arguments, self._module)
        return keys, tuple(features_in(product, self._feed).shape[1:])


def _keys_of(arguments: tuple[Any, ...], module: nn.Module) -> tuple[str, ...]:
    """The parameters among a product's arguments, the matrix first. One may be transposed."""
    parameters = dict(module.named_parameters())
    places = {each.data_ptr() for each in arguments if isinstance(each, Tensor)}
    used = [name for name, each in parameters.items() if each.data_ptr() in places]
    used.sort(key=lambda name: -parameters[name].ndim)
    return tuple(used) if used and parameters[used[0]].ndim == 2 else ()


def _are_close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= 1e-4 * other.norm())
