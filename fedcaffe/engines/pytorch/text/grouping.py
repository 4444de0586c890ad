"""Splits a batch into groups of rows of like length, so that little is spent on padding."""

from __future__ import annotations

import numpy as np

MOST_TOKENS = 1024
"""A group has no more, padding included, unless it is one row."""
_MOST_LOGITS, _MOST_LOGITS_ON_GPU = 2**24, 2**27
_CALL_IN_TOKENS = 96
"""What one more call of a module costs. It is a constant, as the groups decide the rounding."""


def most_tokens(logits_a_token: int) -> int:
    return min(MOST_TOKENS, _MOST_LOGITS // max(logits_a_token, 1))


def like_lengths(lengths: np.ndarray, most: int) -> list[np.ndarray]:
    """The cheapest groups, as indices. Each costs a call, and its rows at their padded length."""
    order = np.argsort(lengths, kind="stable")
    costs, starts = np.zeros(len(order) + 1), np.zeros(len(order) + 1, int)
    for end, longest in enumerate(lengths[order].tolist(), 1):
        firsts = np.arange(max(end - max(most // longest, 1), 0), end)
        totals = costs[firsts] + _CALL_IN_TOKENS + (end - firsts) * longest
        costs[end], starts[end] = totals.min(), firsts[totals.argmin()]
    groups, end = [], len(order)
    while end:
        groups.append(order[starts[end] : end])
        end = starts[end]
    return groups


def in_order_of_length(lengths: np.ndarray, logits_a_token: int) -> list[np.ndarray]:
    """As few groups as a GPU's memory allows."""
    rows = max(_MOST_LOGITS_ON_GPU // max(logits_a_token * int(lengths.max()), 1), 1)
    return np.split(np.argsort(lengths, kind="stable"), range(rows, len(lengths), rows))
