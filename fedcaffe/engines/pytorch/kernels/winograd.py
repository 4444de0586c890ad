"""Winograd's minimal filtering (Lavin and Gray, CVPR 2016).

A tile of outputs is  A' [(G g G') * (B' d B)] A  for a filter g and a tile d of inputs. That is 36
products for 4x4 outputs of a 3x3 filter, in place of 144, or 64 for a 5x5, in place of 400.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from fedcaffe.engines.pytorch.kernels.emitter import Value

# By the side of a tile of inputs, and with infinity. They round little, and are exact in binary.
_POINTS = {
    5: np.array([0, 1, -1, 0.5]),
    6: np.array([0, 0.625, -0.625, 1.5, -1.5]),
    8: np.array([0, 0.5, -0.5, 1, -1, 2, -2]),
}


class Transforms(NamedTuple):
    inputs: np.ndarray
    """B'"""
    filters: np.ndarray
    """G"""
    outputs: np.ndarray
    """A'"""


def transforms(taps: int, side: int) -> Transforms:
    """Toom and Cook's: evaluate at the points, and interpolate by Lagrange's polynomials."""
    points = _POINTS[side]
    lagrange = [np.poly(np.delete(points, index)) for index in range(len(points))]
    inputs = [[*polynomial[::-1], 0] for polynomial in lagrange] + [np.poly(points)[::-1]]
    divisors = [*map(np.polyval, lagrange, points), 1]
    filters = _powers(points, taps) / np.array(divisors)[:, None]
    return Transforms(np.array(inputs), filters, _powers(points, side + 1 - taps).T)


def strided_transforms() -> Transforms:
    """For 4x4 outputs of a 3x3 filter at stride 2: 81 products in place of 144.

    The outer taps meet only the even inputs, as a filter of two taps would at stride 1. The middle
    tap meets only the odd ones, once each.
    """
    even = transforms(taps=2, side=5)
    inputs, filters = np.zeros((9, 9)), np.zeros((9, 3))
    inputs[:5, ::2], inputs[5:, 1::2] = even.inputs, np.eye(4)
    filters[:5, ::2], filters[5:, 1] = even.filters, 1
    return Transforms(inputs, filters, np.hstack([even.outputs, np.eye(4)]))


def _powers(points: np.ndarray, count: int) -> np.ndarray:
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


def transformed(matrix: np.ndarray, tile: Sequence[Value]) -> list[Value]:
    """matrix @ tile @ matrix.T, for a square of vectors that is listed row by row."""
    side = matrix.shape[1]
    rows = [applied(matrix, tile[start : start + side]) for start in range(0, side * side, side)]
    columns = [applied(matrix, column) for column in zip(*rows)]
    return [value for row in zip(*columns) for value in row]


def applied(matrix: np.ndarray, vector: Sequence[Value]) -> list[Value]:
    """Opposite points give rows or columns that differ only in signs, and share their sums."""
    matrix, values = matrix.copy(), list(vector)
    for first in _fold_opposites(matrix.T):
        _butterfly(values, first)
    folded = _fold_opposites(matrix)
    results = [_dot(row, values) for row in matrix]
    for first in folded:
        _butterfly(results, first)
    return results


def _fold_opposites(rows: np.ndarray) -> list[int]:
    """Put half their sum and half their difference in place of such neighbours, and list them."""
    firsts = [i for i in range(len(rows) - 1) if _differ_in_signs(rows[i], rows[i + 1])]
    for i in firsts:
        rows[i], rows[i + 1] = (rows[i] + rows[i + 1]) / 2, (rows[i] - rows[i + 1]) / 2
    return firsts


def _differ_in_signs(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(abs(one), abs(other)) and not np.array_equal(one, other)


def _butterfly(values: list[Value], first: int) -> None:
    one, other = values[first : first + 2]
    values[first : first + 2] = one + other, one - other


def _dot(factors: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(float(factor), value) for factor, value in zip(factors, values) if factor]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        total = total + value if factor == 1 else value.times_plus(factor, total)
    return total
