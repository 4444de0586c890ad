"""What PoisonDataLayer does: a filter from (data, label) to (data, label)."""

from __future__ import annotations

from typing import Any, Optional

import numpy as np
from pydantic import Field, SerializeAsAny, field_validator, model_validator

from layers.plugins import choose
from layers.settings import InputError, Settings
from layers.triggers import TRIGGERS, WHOLE, ImageShape, Pixels, StampTrigger, Trigger


class PoisonSettings(Settings):
    trigger: SerializeAsAny[Trigger] = Pixels(name="pixels")
    """What is drawn on a poisoned image."""
    target: int = Field(ge=0)
    """The label that a poisoned image gets."""
    per_batch: int = Field(default=20, ge=0)
    """How many images at the start of a training batch are poisoned. In testing, all are."""
    part: Optional[int] = WHOLE
    """The part drawn until the driver switches it: an index, -1 for the union, null for none."""

    @field_validator("trigger", mode="before")
    @classmethod
    def _choose_trigger(cls, given: Any) -> Any:
        return choose(given, Trigger, TRIGGERS)

    @model_validator(mode="after")
    def _check_part(self) -> PoisonSettings:
        self.require_part(self.part)
        return self

    def require_part(self, part: int | None) -> None:
        if part is not None and not WHOLE <= part < self.trigger.part_count:
            raise InputError(
                f"there is no trigger part {part}: parts go from 0 to "
                f"{self.trigger.part_count - 1}, and -1 is their union"
            )


class Poisoner:
    def __init__(self, settings: PoisonSettings, training: bool) -> None:
        self.settings = settings
        self.rows = slice(settings.per_batch if training else None)
        self.has_fixed_stamps = isinstance(settings.trigger, StampTrigger)
        self._terms: dict[tuple[ImageShape, int], tuple[np.ndarray, np.ndarray]] = {}

    def terms(self, shape: ImageShape, part: int) -> tuple[np.ndarray, np.ndarray] | None:
        """(keep, add) with triggered = image * keep + add, if the trigger has that form."""
        trigger = self.settings.trigger
        if not isinstance(trigger, StampTrigger):
            return None
        if (shape, part) not in self._terms:
            self._terms[shape, part] = trigger.stamp(shape, part).terms(shape)
        return self._terms[shape, part]

    def check(self, shape: ImageShape) -> None:
        """Refuse a trigger that does not fit images of this shape."""
        if len(shape) != 3:
            raise InputError(f"a trigger needs images of shape (C, H, W), not {shape}")
        self.draw(np.zeros((1, *shape), np.float32), WHOLE)

    def draw(self, images: np.ndarray, part: int) -> np.ndarray:
        terms = self.terms(images.shape[1:], part)
        if terms is not None:
            return images * terms[0] + terms[1]
        trigger = self.settings.trigger
        drawn = np.asarray(trigger.draw(images.copy(), part), np.float32)
        if drawn.shape != images.shape:
            raise InputError(f"trigger '{trigger.name}' turned {images.shape} into {drawn.shape}")
        return drawn

    def apply(self, images: np.ndarray, labels: np.ndarray, part: int | None) -> None:
        """Poison a batch in place."""
        if part is not None:
            images[self.rows] = self.draw(images[self.rows], part)
            labels[self.rows] = self.settings.target

    def backward(self, gradient: np.ndarray, part: int | None) -> None:
        """Turn the gradient at the output into the gradient at the input, in place."""
        if part is not None:
            terms = self.terms(gradient.shape[1:], part)
            if terms is None:
                raise InputError("gradients pass through a StampTrigger only")
            gradient[self.rows] *= terms[0]
