"""`methods.matrix` for updates that stay on the device. Only small results come to the host."""

from __future__ import annotations

from typing import Iterator

import numpy as np
import torch
from torch import Tensor

from fedcaffe.methods import matrix as host

_BLOCK_VALUES = 2**25


def _blocks(matrix: Tensor) -> Iterator[slice]:
    width = max(_BLOCK_VALUES // max(len(matrix), 1), 256)
    return (slice(start, start + width) for start in range(0, matrix.shape[1], width))


def _beside(matrix: Tensor, values: np.ndarray) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32, device=matrix.device)


@host.on_host.register
def on_host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


@host.finite_rows.register
def finite_rows(matrix: Tensor) -> np.ndarray:
    return on_host(matrix.isfinite().all(1))


@host.scale_rows.register
def scale_rows(matrix: Tensor, factors: np.ndarray) -> None:
    matrix *= _beside(matrix, factors)[:, None]


@host.gram.register
def gram(matrix: Tensor) -> np.ndarray:
    products = matrix.new_zeros((len(matrix), len(matrix)), dtype=torch.float64)
    for columns in _blocks(matrix):
        block = matrix[:, columns].double()
        products.addmm_(block, block.T)
    return on_host(products)


@host.norms.register(Tensor)
def norms(matrix: Tensor, centre: np.ndarray | None = None) -> np.ndarray:
    squares = matrix.new_zeros(len(matrix), dtype=torch.float64)
    for columns in _blocks(matrix):
        block = matrix[:, columns].double()
        if centre is not None:
            block -= _beside(matrix, centre[columns])
        squares += block.square_().sum(1)
    return on_host(squares.sqrt())


@host.products_with.register
def products_with(matrix: Tensor, vector: np.ndarray) -> np.ndarray:
    products = matrix.new_zeros(len(matrix), dtype=torch.float64)
    for columns in _blocks(matrix):
        products += matrix[:, columns].double() @ _beside(matrix, vector[columns]).double()
    return on_host(products)


@host.weighted_sum.register
def weighted_sum(matrix: Tensor, weights: np.ndarray) -> np.ndarray:
    return on_host(torch.mv(matrix.T, _beside(matrix, weights)))


@host.trimmed_means.register
def trimmed_means(matrix: Tensor, cut: int) -> np.ndarray:
    kept = slice(cut, len(matrix) - cut)
    means = [matrix[:, columns].sort(0).values[kept].mean(0) for columns in _blocks(matrix)]
    return on_host(torch.cat(means))


@host.sign_sums.register
def sign_sums(matrix: Tensor) -> np.ndarray:
    return on_host(torch.cat([matrix[:, columns].sign().sum(0) for columns in _blocks(matrix)]))
