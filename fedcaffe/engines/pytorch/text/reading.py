"""Calls a module on rows of tokens, and takes its logits where there are labels."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedcaffe.engines.pytorch.modules.outputs import Reading, described
from fedcaffe.nets.spec import require
from layers.text.rows import OWN, PAD, Tokens, all_labels, ids_of, lengths_of

IGNORED = -100
"""The label of a position that has none, as PyTorch's losses know it."""


class Feed(NamedTuple):
    """A batch as a module is given it."""

    tokens: Tensor
    mask: Tensor
    """True at the tokens, and False at the padding."""
    labels: Tensor
    """One for each row, or for each position."""


@dataclass(frozen=True, kw_only=True)
class TokenReading(Reading):
    tokens: Tokens
    is_elastic: bool = False
    """Whether a row's logits are the same with any padding, and beside any other rows."""

    def feed(self, module: nn.Module, rows: np.ndarray, own: np.ndarray) -> Feed:
        """`own` has each row's own label."""
        width = int(lengths_of(rows).max()) if self.is_elastic else rows.shape[-1]
        ids, labels = ids_of(rows)[:, :width], all_labels(rows, own)[:, :width]
        labels = np.where(labels == PAD, IGNORED, labels) if self.tokens.by_position else own
        on_device = partial(torch.as_tensor, device=next(module.parameters()).device)
        tokens = on_device(np.where(ids == PAD, self.tokens.padding, ids), dtype=torch.int64)
        return Feed(tokens, on_device(ids != PAD), on_device(labels, dtype=torch.int64))

    def logits(self, module: nn.Module, images: Tensor) -> Tensor:
        """A row for each input, at its own label."""
        rows = images.numpy()
        feed = self.feed(module, rows, np.zeros(len(rows), np.int64))
        if not self.tokens.by_position:
            return self.labelled(module, feed)
        is_own = torch.as_tensor(rows[:, 1, : feed.mask.shape[1]] == OWN, device=feed.mask.device)
        return self.labelled(module, feed._replace(labels=torch.where(is_own, 0, IGNORED)))

    def labelled(self, module: nn.Module, feed: Feed) -> Tensor:
        """A row of logits for each label of the batch, in the order of rows and then positions."""
        takes = inspect.signature(module.forward).parameters
        offered = {"mask": feed.mask, "attention_mask": feed.mask.long()}
        if self.tokens.by_position:
            offered["wanted"] = feed.labels != IGNORED
        given = {name: values for name, values in offered.items() if name in takes}
        logits = self.called(partial(module, feed.tokens, **given))
        if not self.tokens.by_position or "wanted" in given:
            return logits
        fits = isinstance(logits, Tensor) and logits.ndim == 3
        require(
            fits and logits.shape[:2] == feed.tokens.shape,
            f"each position has a label, so it must give logits of shape (rows, positions, "
            f"classes), not {described(logits)}",
        )
        return logits[offered["wanted"]]
