"""What NormalizeLayer does: (input - mean) / std, by channel or by feature."""

from __future__ import annotations

import math
from typing import Any, List, Optional

import numpy as np
from pydantic import PositiveFloat, field_validator, model_validator

from layers.data.datasets.arrays import as_served
from layers.loading.settings import InputError, Settings

_PIECE_VALUES = 2**22


class Normalize(Settings):
    mean: Optional[List[float]] = None
    """One number, or one for each channel or each value. By default the training data's."""
    std: Optional[List[PositiveFloat]] = None
    """The standard deviation, in the same way."""

    @model_validator(mode="before")
    @classmethod
    def _from_auto(cls, given: Any) -> Any:
        return {} if given == "auto" else given

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, (int, float)) else given

    def completed(self, inputs: np.ndarray) -> Normalize:
        """With the statistics of `inputs` for what is not given. A constant keeps its scale."""
        if self.mean and self.std:
            return self
        mean = _mean_of(inputs, 0, 1)
        std = np.sqrt(_mean_of(inputs, mean, 2))
        std[std <= 1e-7 * np.abs(mean)] = 1
        found = [[float(f"{value:.7g}") for value in values] for values in (mean, std)]
        return Normalize(mean=self.mean or found[0], std=self.std or found[1])

    def terms(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """The mean and the deviation, shaped for one input."""
        terms = []
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values or ()) == math.prod(shape):
                terms.append(np.array(values, np.float32).reshape(shape))
                continue
            if len(values or ()) not in (1, shape[0]):
                raise InputError(
                    f"normalize: {name} needs one number, or {shape[0]} for inputs of shape "
                    f"{shape}, not {len(values or ())}"
                )
            terms.append(np.array(values, np.float32).reshape(-1, *[1] * (len(shape) - 1)))
        return terms


def _mean_of(inputs: np.ndarray, origin: Any, power: int) -> np.ndarray:
    """Of (input - origin) ** power, for each index of axis 1."""
    total = np.zeros(inputs.shape[1])
    for piece in np.array_split(inputs, min(inputs.size // _PIECE_VALUES + 1, len(inputs))):
        rows = np.moveaxis(as_served(piece), 1, -1).reshape(-1, len(total))
        total += ((rows.astype(np.float64) - origin) ** power).sum(axis=0)
    return total / (inputs.size // len(total))
