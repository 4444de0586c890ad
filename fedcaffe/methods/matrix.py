"""Arithmetic on a participants x parameters matrix, a cache-sized block of columns at a time.

The torch engine registers its own version of each `singledispatch` function, for a matrix that is
still on its device. Results are NumPy arrays either way.
"""

from __future__ import annotations

from functools import lru_cache, singledispatch
from typing import Any, Callable, Iterator

import numpy as np

Matrix = Any
"""A NumPy array, or a tensor."""

_BLOCK_VALUES = 2**17
_MAX_NETWORK_ROWS = 24


def column_blocks(matrix: np.ndarray) -> Iterator[slice]:
    width = max(_BLOCK_VALUES // max(len(matrix), 1), 256)
    return (slice(start, start + width) for start in range(0, matrix.shape[1], width))


@singledispatch
def on_host(values: Matrix) -> np.ndarray:
    return np.asarray(values)


@singledispatch
def finite_rows(matrix: Matrix) -> np.ndarray:
    return np.array([np.isfinite(row).all() for row in matrix], bool)


@singledispatch
def scale_rows(matrix: Matrix, factors: np.ndarray) -> None:
    matrix *= factors.astype(np.float32)[:, None]


@singledispatch
def gram(matrix: Matrix) -> np.ndarray:
    """All inner products, in float64: distances are differences of them, and may be tiny."""
    products = np.zeros((len(matrix), len(matrix)))
    for columns in column_blocks(matrix):
        block = matrix[:, columns].astype(np.float64)
        products += block @ block.T
    return products


@singledispatch
def norms(matrix: Matrix, centre: np.ndarray | None = None) -> np.ndarray:
    """Each row's Euclidean distance from `centre`, or from zero."""
    squares = np.zeros(len(matrix))
    for columns in column_blocks(matrix):
        block = matrix[:, columns].astype(np.float64)
        if centre is not None:
            block -= centre[columns].astype(np.float64)
        squares += (block[:, None] @ block[:, :, None])[:, 0, 0]  # BLAS, unlike einsum.
    return np.sqrt(squares)


@singledispatch
def products_with(matrix: Matrix, vector: np.ndarray) -> np.ndarray:
    blocks = (matrix[:, part] @ vector[part].astype(np.float64) for part in column_blocks(matrix))
    return sum(blocks, np.zeros(len(matrix)))


def squared_distances(products: np.ndarray) -> np.ndarray:
    squares = np.diag(products)
    return np.maximum(squares[:, None] + squares - 2 * products, 0)


def cosines(products: np.ndarray) -> np.ndarray:
    """Cosine similarities; 0 wherever a zero vector is involved."""
    lengths = np.sqrt(np.diag(products))
    return np.clip(ratio(products, np.outer(lengths, lengths)), -1, 1)


def ratio(above: np.ndarray | float, below: np.ndarray | float, if_zero: float = 0) -> np.ndarray:
    return np.where(below == 0, if_zero, above / np.where(below == 0, 1, below))


def clip_factors(lengths: np.ndarray, bound: float) -> np.ndarray:
    """min(1, bound / length)."""
    return np.minimum(1, ratio(bound, lengths, if_zero=1))


def combine(weights: np.ndarray, matrix: Matrix) -> np.ndarray:
    return weighted_sum(matrix, weights)


@singledispatch
def weighted_sum(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    return weights.astype(np.float32) @ matrix


@lru_cache(maxsize=None)
def _comparators(count: int) -> list[tuple[int, int]]:
    """Batcher's odd-even merge sort, as pairs of rows to put in order."""
    pairs = []
    run = 1
    while run < count:
        gap = run
        while gap:
            for start in range(gap % run, count - gap, 2 * gap):
                for low in range(start, min(start + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        pairs.append((low, low + gap))
            gap //= 2
        run *= 2
    return pairs


def sort_columns(block: np.ndarray) -> np.ndarray:
    if len(block) > _MAX_NETWORK_ROWS:
        columns = np.array(block.T, order="C")
        columns.sort()
        return columns.T
    # Sorting a few values costs mostly overhead; a network sorts every column at once.
    rows, spare = list(block.copy()), np.empty_like(block[0])
    for low, high in _comparators(len(block)):
        np.minimum(rows[low], rows[high], out=spare)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    return np.stack(rows)


def reduce_columns(matrix: np.ndarray, reduce: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    result = np.empty(matrix.shape[1], np.float32)
    for columns in column_blocks(matrix):
        result[columns] = reduce(matrix[:, columns])
    return result


def trimmed(block: np.ndarray, cut: int) -> np.ndarray:
    return sort_columns(block)[cut : len(block) - cut]


@singledispatch
def trimmed_means(matrix: Matrix, cut: int) -> np.ndarray:
    """Each column's mean, without its `cut` largest and smallest values."""
    return reduce_columns(matrix, lambda block: trimmed(block, cut).mean(axis=0))


@singledispatch
def sign_sums(matrix: Matrix) -> np.ndarray:
    return reduce_columns(matrix, lambda block: np.sign(block).sum(0))
