"""Runs the worker's copy of a module on rows of tokens."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcaffe.engines.pytorch.modules.classifier import PRODUCTS
from fedcaffe.engines.pytorch.modules.outputs import Call, Calls
from fedcaffe.engines.pytorch.modules.running import Runner
from fedcaffe.engines.pytorch.text import grouping
from fedcaffe.engines.pytorch.text.reading import IGNORED, Feed, TokenReading
from fedcaffe.nets.graph import MODULE
from fedcaffe.nets.workload import PhaseNet
from layers.text.rows import lengths_of, with_own_label_alone

FEATURES = "features@0"


class Tapped(NamedTuple):
    """A row for each input, at its own label."""

    logits: Tensor
    features: Tensor | None


class Passes:
    def __init__(self, side: PhaseNet, device: torch.device) -> None:
        (node,) = (node for node in side.graph.nodes if node.type == MODULE)
        self.runner = Runner(node, device, ())
        reading = self.runner.conduct.reading
        assert isinstance(reading, TokenReading)
        self.reading, self._side, self._device = reading, side, device

    def groups(self, rows: np.ndarray) -> list[np.ndarray]:
        """The rows of each call. On a GPU a call costs more than padding does."""
        tokens = self.reading.tokens
        if not self.reading.is_elastic:
            return [np.arange(len(rows))]
        logits_a_token, lengths = tokens.classes * tokens.by_position, lengths_of(rows)
        if self._device.type == "cpu":
            return grouping.like_lengths(lengths, grouping.most_tokens(logits_a_token))
        return grouping.in_order_of_length(lengths, logits_a_token)

    def feed(self, rows: np.ndarray, labels: np.ndarray) -> Feed:
        return self.reading.feed(self.runner.module, rows, labels)

    def labelled(self, feed: Feed) -> Tensor:
        with self.runner.blamed():
            return self.reading.labelled(self.runner.module, feed).float()

    def tapped(self, rows: np.ndarray, with_features: bool) -> Tapped:
        groups, rows = self.groups(rows), with_own_label_alone(rows)
        logits, features = [], []
        for group in groups:
            feed = self.feed(rows[group], np.zeros(len(group), np.int64))
            if not with_features:
                logits.append(self.labelled(feed))
                continue
            with Calls(PRODUCTS) as products:
                logits.append(self.labelled(feed))
            features.append(features_in(last_product(products.calls, logits[-1]), feed))
        back = np.argsort(np.concatenate(groups))
        return Tapped(torch.cat(logits)[back], torch.cat(features)[back] if features else None)

    def values_of(self, tapped: Tapped) -> dict[str, Tensor | None]:
        """By the graph's names for them."""
        return {self._side.logits: tapped.logits, FEATURES: tapped.features}


def last_product(calls: list[Call], logits: Tensor) -> Call | None:
    """The last matrix product that gives as many values as there are classes."""
    products = (call for call in reversed(calls) if call.function in PRODUCTS)
    return next((call for call in products if call.result.shape[-1:] == logits.shape[-1:]), None)


def features_in(product: Call | None, feed: Feed) -> Tensor:
    """What that product takes, at each row's own label. The feed has no other labels."""
    assert product is not None
    features: Tensor = product.first.float()
    if features.shape[:-1] != feed.tokens.shape:
        return features.reshape(len(feed.tokens), -1)
    if feed.labels.ndim == 2:
        return features[feed.labels != IGNORED]
    return features[torch.arange(len(features), device=features.device), feed.mask.sum(dim=1) - 1]
