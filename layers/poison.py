"""What PoisonDataLayer does: a filter from (data, label) to (data, label)."""

from __future__ import annotations

from typing import Any, Optional

import numpy as np
from pydantic import Field, SerializeAsAny, field_validator, model_validator

from layers.plugins import Call, calling, choose, is_built_in
from layers.settings import InputError, Settings
from layers.triggers import (
    TRIGGERS,
    WHOLE,
    FromFile,
    ImageShape,
    Pixels,
    Stamp,
    StampTrigger,
    Trigger,
)


class PoisonSettings(Settings):
    trigger: SerializeAsAny[Trigger] = Pixels(name="pixels")
    """What is drawn on a poisoned image."""
    target: int = Field(ge=0)
    """The label that a poisoned image gets."""
    per_batch: int = Field(default=20, ge=0)
    """How many images at the start of a training batch are poisoned. In testing, all are."""
    part: Optional[int] = WHOLE
    """The part drawn until the driver switches it: an index, -1 for the union, null for none."""
    format1: bool = False
    """Draw as run folders of format 1 did: without transparency, or checks on a plug-in."""

    @field_validator("trigger", mode="before")
    @classmethod
    def _choose_trigger(cls, given: Any) -> Any:
        return choose(given, Trigger, TRIGGERS)

    @model_validator(mode="after")
    def _check_part(self) -> PoisonSettings:
        if self.format1 and isinstance(self.trigger, FromFile):
            self.trigger.keep_format1()
        with calling(self.trigger, "part_count") as call:
            count = self.trigger.part_count
        is_count = isinstance(count, (int, np.integer)) and count > 0
        call.require(is_count, f"must be 1 or more, not {count!r:.40}")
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
        # A subclass that draws in a way of its own is more than its stamp.
        only_stamps = settings.format1 or type(settings.trigger).draw is StampTrigger.draw
        self.has_fixed_stamps = only_stamps and isinstance(settings.trigger, StampTrigger)
        self._terms: dict[tuple[ImageShape, int], tuple[np.ndarray, np.ndarray]] = {}

    def terms(self, shape: ImageShape, part: int) -> tuple[np.ndarray, np.ndarray] | None:
        """(keep, add) with triggered = image * keep + add, if the trigger has that form."""
        trigger, known = self.settings.trigger, self._terms.get((shape, part))
        if not (self.has_fixed_stamps and isinstance(trigger, StampTrigger)):
            return None
        if known and (is_built_in(trigger) or self.settings.format1):
            return known
        with calling(trigger, "stamp") as call:
            stamp = trigger.stamp(shape, part)
            terms = (stamp if self.settings.format1 else _checked(stamp, shape, call)).terms(shape)
        call.require(
            known is None or all(map(np.array_equal, known, terms)),
            "must return the same stamp every time, as engines keep it; for a trigger that "
            "changes, subclass Trigger and define draw",
        )
        return self._terms.setdefault((shape, part), terms)

    def check(self, shape: ImageShape) -> None:
        """Refuse a trigger that does not fit images of this shape."""
        if len(shape) != 3:
            raise InputError(f"a trigger needs images of shape (C, H, W), not {shape}")
        self.draw(np.zeros((1, *shape), np.float32), WHOLE)
        self.terms(shape, WHOLE)  # A second time, to see that it stays the same.

    def draw(self, images: np.ndarray, part: int) -> np.ndarray:
        terms = self.terms(images.shape[1:], part)
        if terms is not None:
            return images * terms[0] + terms[1]
        with calling(self.settings.trigger, "draw") as call:
            returned = self.settings.trigger.draw(images.copy(), part)
        drawn = call.numbers(_unmasked(returned), "the images", images.shape).astype(np.float32)
        spoilt = np.isfinite(images).all() and not np.isfinite(drawn).all()
        call.require(self.settings.format1 or not spoilt, "must return finite pixels, not NaN")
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


def _checked(returned: Any, shape: ImageShape, call: Call) -> Stamp:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    call.require(is_pair, "must return a Stamp(opacity, pattern)")
    for name, given in zip(Stamp._fields, returned):
        values = call.numbers(_unmasked(given), f"its {name}")
        sizes = zip(values.shape[::-1], shape[::-1])
        fits = values.ndim <= len(shape) and all(own in (1, size) for own, size in sizes)
        call.require(fits, f"must return a {name} that broadcasts to {shape}, not {values.shape}")
        call.require(np.isfinite(values).all(), f"must return a finite {name}")
    opacity = np.asarray(returned[0])
    call.require(0 <= opacity.min() <= opacity.max() <= 1, "must return an opacity from 0 to 1")
    return returned if isinstance(returned, Stamp) else Stamp(*returned)


def _unmasked(values: Any) -> Any:
    """A mask will do for pixels, as zeros and ones."""
    return values.astype(np.float32) if getattr(values, "dtype", None) == np.bool_ else values
