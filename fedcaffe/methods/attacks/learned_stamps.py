"""What attacks share that tune the values of the poison layer's stamp, and keep its place."""

from __future__ import annotations

from typing import Iterator, Sequence, Tuple

import numpy as np
from pydantic import Field, model_validator

from fedcaffe.methods.attacks.base import Adversary, AttackContext, Preview
from fedcaffe.methods.network import Network
from fedcaffe.methods.state import MethodState
from layers.loading.settings import InputError
from layers.poisoning.triggers import WHOLE, Stamp, StampTrigger, Trigger


class LearnedStamp(Adversary):
    """Its state has the stamp's `opacity` and `pattern`."""

    needs_pixels = True
    batch_size: int = Field(default=64, gt=0)
    """Images for each step of the trigger."""
    bounds: Tuple[float, float] = (0, 1)
    """The least and the greatest value that the trigger may take."""

    @model_validator(mode="after")
    def _check_bounds(self) -> LearnedStamp:
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError("bounds must be the least value, then the greatest")
        return self

    def check(self, preview: Preview) -> None:
        shape = preview.shape
        if not (
            isinstance(preview.trigger, StampTrigger) and whole(preview.trigger, shape)[0].any()
        ):
            raise InputError(
                f"{self.name} tunes the pixels of a fixed stamp, and the trigger "
                f"'{preview.trigger.name}' has none"
            )

    def trigger(self, state: MethodState) -> Stamp | None:
        return Stamp(state["opacity"], state["pattern"]) if state else None


def whole(trigger: Trigger | None, shape: tuple[int, ...]) -> Stamp:
    """With both arrays in the images' shape."""
    assert isinstance(trigger, StampTrigger)
    arrays = (np.broadcast_to(values, shape) for values in trigger.stamp(shape, WHOLE))
    return Stamp(*(values.astype(np.float32) for values in arrays))


def drawn(stamp: Stamp, images: np.ndarray) -> np.ndarray:
    keep, add = stamp.terms(images.shape[1:])
    return np.asarray(images * keep + add)


def slopes(
    network: Network, models: Sequence[np.ndarray], stamp: Stamp, images: np.ndarray, target: int
) -> list[np.ndarray]:
    """For each model, the gradient at the pattern of the mean cross-entropy towards the target."""
    found = network.patch_gradients(models, drawn(stamp, images), target, stamp.opacity > 0)
    return [np.nan_to_num(at_images.mean(axis=0)) * stamp.opacity for at_images in found]


def shuffled(images: np.ndarray, size: int, context: AttackContext) -> Iterator[np.ndarray]:
    order = context.random.permutation(len(images))
    return (images[order[start : start + size]] for start in range(0, len(order), size))
