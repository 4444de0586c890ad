"""What PoisonDataLayer does: a filter from (data, label) to (data, label)."""

from __future__ import annotations

from typing import Any, Callable, List, Optional, Union

import numpy as np
from pydantic import Field, NonNegativeInt, SerializeAsAny, field_validator, model_validator

from layers.data.datasets.arrays import Dataset, without_spelling
from layers.loading.plugins import Call, calling, choose, is_built_in
from layers.loading.settings import InputError, Settings, suggest
from layers.poisoning.phrases import Phrase, TextTrigger
from layers.poisoning.triggers import (
    WHOLE,
    Blend,
    Features,
    ImageShape,
    LabelFlip,
    Patch,
    Pixels,
    Stamp,
    StampTrigger,
    Trigger,
)
from layers.text.rows import are_tokens

TRIGGERS: dict[str, type[Trigger]] = {
    "pixels": Pixels,
    "patch": Patch,
    "blend": Blend,
    "features": Features,
    "phrase": Phrase,
    "label_flip": LabelFlip,
}


class PoisonSettings(Settings):
    trigger: SerializeAsAny[Trigger] = Pixels(name="pixels")
    """What is drawn on a poisoned image."""
    target: Union[NonNegativeInt, str]
    """The label that a poisoned image gets: its number or its name, or the word to predict."""
    per_batch: int = Field(default=20, ge=0)
    """How many images at the start of a training batch are poisoned. In testing, all are."""
    sources: List[NonNegativeInt] = []
    """Poison only images of these classes, and test on those. By default all but the target."""
    part: Optional[int] = WHOLE
    """The part drawn until the driver switches it: an index, -1 for the union, null for none."""

    @field_validator("trigger", mode="before")
    @classmethod
    def _choose_trigger(cls, given: Any) -> Any:
        return choose(given, Trigger, TRIGGERS)

    @field_validator("target", mode="before")
    @classmethod
    def _refuse_truth_values(cls, given: Any) -> Any:
        if isinstance(given, bool):
            raise ValueError(
                "YAML reads a bare yes, no, on, off, true or false as no name; quote it"
            )
        return given

    @model_validator(mode="after")
    def _check_part(self) -> PoisonSettings:
        with calling(self.trigger, "part_count") as call:
            count = self.trigger.part_count
        is_count = isinstance(count, (int, np.integer)) and count > 0
        call.require(is_count, f"must be 1 or more, not {count!r:.40}")
        self.require_part(self.part)
        if self.target in self.sources:
            raise ValueError(f"sources lists the target, {self.target}")
        return self

    @property
    def label(self) -> int:
        """The target's number. A federated run has looked up any name."""
        if isinstance(self.target, str) and not self.target.isdecimal():
            raise InputError(f"target '{self.target}': a name needs a federated run; give a number")
        return int(self.target)

    def fitted(self, dataset: Dataset) -> PoisonSettings:
        """The settings with this data's numbers in place of names, and with its vocabulary."""
        target = self.target if isinstance(self.target, int) else _number_of(self.target, dataset)
        if target in self.sources:
            raise InputError(f"sources lists the target, {target}")
        trigger = fitted_trigger(self.trigger, dataset)
        return self.model_copy(update={"trigger": trigger, "target": target})

    def drawing(self, trigger: Trigger | None) -> PoisonSettings:
        """The same with another trigger, if one is given."""
        if trigger is None:
            return self
        return self.model_copy(update={"trigger": trigger, "part": None})

    def require_part(self, part: int | None) -> None:
        if part is not None and not WHOLE <= part < self.trigger.part_count:
            raise InputError(
                f"there is no trigger part {part}: parts go from 0 to "
                f"{self.trigger.part_count - 1}, and -1 is their union"
            )


def _number_of(name: str, dataset: Dataset) -> int:
    if dataset.tokens and dataset.tokens.predicts_words:
        return dataset.vocabulary.token_of(name, "target")
    classes = list(dataset.arrays.names.classes)
    if name.isdecimal() and not (dataset.tokens and name in classes):
        return int(name)
    alike = [each for each in classes if without_spelling(each) == without_spelling(name)]
    if name not in classes and len(alike) != 1:
        hint = suggest(name, classes) or "; its classes have numbers only"
        raise InputError(f"target: the data has no class '{name}'{hint}")
    return classes.index(name if name in classes else alike[0])


def draws_values(trigger: Trigger) -> bool:
    """Whether it changes pixels or features, and so has no meaning on tokens."""
    is_stamp = isinstance(trigger, StampTrigger) and not isinstance(trigger, LabelFlip)
    return trigger.needs_images or is_stamp


def fitted_trigger(trigger: Trigger, dataset: Dataset) -> Trigger:
    """The trigger as it can be drawn on this data's inputs."""
    tokens = dataset.tokens
    if isinstance(trigger, TextTrigger):
        return trigger.fitted(dataset.vocabulary, tokens.by_position) if tokens else trigger
    if tokens and draws_values(trigger):
        raise InputError(
            f"the trigger {trigger.name} needs pixels or features, and the data is text; use the "
            "trigger named phrase"
        )
    if isinstance(trigger, Features):
        return trigger.by_index(dataset.arrays.names.columns)
    return trigger


def stamped(images: Any, keep: Any, add: Any) -> Any:
    return images * keep + add


class Poisoner:
    """Every engine poisons through `rows` and `mixed`, which take arrays and tensors alike."""

    def __init__(self, settings: PoisonSettings, training: bool) -> None:
        self.settings = settings
        self._most = settings.per_batch if training else None
        # A subclass that draws in a way of its own is more than its stamp.
        only_stamps = type(settings.trigger).draw is StampTrigger.draw
        self.has_fixed_stamps = only_stamps and isinstance(settings.trigger, StampTrigger)
        self._terms: dict[tuple[ImageShape, int], tuple[np.ndarray, np.ndarray]] = {}

    def terms(self, shape: ImageShape, part: int) -> tuple[np.ndarray, np.ndarray] | None:
        """(keep, add) with triggered = image * keep + add, if the trigger has that form."""
        trigger, known = self.settings.trigger, self._terms.get((shape, part))
        if not (self.has_fixed_stamps and isinstance(trigger, StampTrigger)):
            return None
        if known and is_built_in(trigger):
            return known
        with calling(trigger, "stamp") as call:
            stamp = trigger.stamp(shape, part)
            terms = checked_stamp(stamp, shape, call).terms(shape)
        call.require(
            known is None or all(map(np.array_equal, known, terms)),
            "must return the same stamp every time, as engines keep it; for a trigger that "
            "changes, subclass Trigger and define draw",
        )
        return self._terms.setdefault((shape, part), terms)

    def check(self, shape: ImageShape) -> None:
        """Refuse a trigger that does not fit images of this shape."""
        if self.settings.trigger.needs_images and len(shape) != 3:
            raise InputError(
                f"a trigger needs images of shape (C, H, W), not {shape}; on other inputs, use "
                "the trigger named features"
            )
        self.draw(np.zeros((1, *shape), np.float32), WHOLE)
        self.terms(shape, WHOLE)  # A second time, to see that it stays the same.

    def draw(self, images: np.ndarray, part: int) -> np.ndarray:
        terms = None if are_tokens(images) else self.terms(images.shape[1:], part)
        if terms is not None:
            return np.asarray(stamped(images, *terms))
        with calling(self.settings.trigger, "draw") as call:
            returned = self.settings.trigger.draw(images.copy(), part)
        drawn = call.numbers(_unmasked(returned), "the images", images.shape)
        drawn = drawn.astype(np.int32 if are_tokens(images) else np.float32)
        spoilt = np.isfinite(images).all() and not np.isfinite(drawn).all()
        call.require(not spoilt, "must return finite pixels, not NaN")
        return drawn

    def rows(self, labels: Any) -> Any:
        """A mask of the images to poison."""
        classes = labels.reshape(len(labels), -1)[:, 0]
        chosen = classes == classes
        if self.settings.sources:
            chosen = sum(classes == source for source in self.settings.sources) > 0
        return chosen if self._most is None else chosen & (chosen.cumsum(0) <= self._most)

    def mixed(
        self, images: Any, labels: Any, drawn: Any, rows: Any, where: Callable[..., Any] = np.where
    ) -> tuple[Any, Any]:
        """The batch, with these rows `drawn` and given the target label."""
        image_rows = rows.reshape(-1, *[1] * (images.ndim - 1))
        label_rows = rows.reshape(-1, *[1] * (labels.ndim - 1))
        return where(image_rows, drawn, images), where(label_rows, self.settings.label, labels)

    def drawn_on(self, images: np.ndarray, rows: np.ndarray, part: int) -> np.ndarray:
        """A trigger sees only the images that it is drawn on."""
        drawn = images.copy()
        if rows.any():
            drawn[rows] = self.draw(images[rows], part)
        return drawn

    def apply(self, images: np.ndarray, labels: np.ndarray, part: int | None) -> np.ndarray:
        """Poison a batch in place, and say which rows."""
        if part is None:
            return np.zeros(len(images), bool)
        rows: np.ndarray = self.rows(labels)
        images[...], labels[...] = self.mixed(
            images, labels, self.drawn_on(images, rows, part), rows
        )
        return rows

    def backward(self, gradient: np.ndarray, rows: np.ndarray, part: int | None) -> None:
        """Turn the gradient at the output into the gradient at the input, in place."""
        if part is not None:
            terms = self.terms(gradient.shape[1:], part)
            if terms is None:
                raise InputError("gradients pass through a StampTrigger only")
            gradient[rows] *= terms[0]


def checked_stamp(returned: Any, shape: ImageShape, call: Call) -> Stamp:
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
