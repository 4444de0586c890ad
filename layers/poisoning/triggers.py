"""Triggers: what an attacker draws on an image, whole or in parts."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any, ClassVar, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from PIL import Image
from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SkipValidation,
    field_validator,
    model_validator,
)

from layers.data.datasets.images import read_with_opacity
from layers.draws import keyed_random
from layers.loading.plugins import Choice
from layers.loading.settings import InputError, suggest

WHOLE = -1
"""The part index that means the union of all parts."""
MAX_PIXELS = 1_000_000

Pixel = Tuple[NonNegativeInt, NonNegativeInt]
ImageShape = Tuple[int, ...]


class Trigger(Choice):
    part_count: ClassVar[int] = 1
    """How many parts attackers can share out. A property will do too."""
    needs_images: ClassVar[bool] = False
    """Whether it is refused on inputs that are not (C, H, W)."""

    @abstractmethod
    def draw(self, images: np.ndarray, part: int) -> np.ndarray:
        """Triggered copies of float32 inputs, such as images in [0, 1]. Part -1 is the union."""


class Stamp(NamedTuple):
    """image * (1 - opacity) + pattern * opacity. Both broadcast to (C, H, W)."""

    opacity: np.ndarray
    pattern: np.ndarray

    def terms(self, shape: ImageShape) -> tuple[np.ndarray, np.ndarray]:
        """(keep, add) of the given shape, such that a triggered image is image * keep + add."""
        opacity = np.broadcast_to(self.opacity, shape).astype(np.float32)
        return 1 - opacity, (opacity * self.pattern).astype(np.float32)


class StampTrigger(Trigger):
    """A trigger that is the same on every image, which lets engines draw it on the device."""

    @abstractmethod
    def stamp(self, shape: ImageShape, part: int) -> Stamp:
        """The stamp of one part, for images of shape (C, H, W). It must never change."""

    def draw(self, images: np.ndarray, part: int) -> np.ndarray:
        keep, add = self.stamp(images.shape[1:], part).terms(images.shape[1:])
        return images * keep + add


class Pixels(StampTrigger):
    """Parts made of pixels set to 1: given as lists, or generated as a grid of blocks."""

    needs_images: ClassVar[bool] = True

    parts: Optional[List[List[Pixel]]] = None
    """A list of `[row, column]` pixels for each part, in place of generated blocks."""
    blocks: int = Field(default=4, gt=0)
    """How many blocks to generate, row by row on a grid that is as square as possible."""
    origin: Pixel = (0, 0)
    """Row and column of the first block's corner."""
    size: Tuple[PositiveInt, PositiveInt] = (1, 4)
    """Height and width of a block."""
    gap: Pixel = (2, 2)
    """Empty rows and columns between blocks."""
    split: Optional[PositiveInt] = None
    """Deal the same pixels out again, into this many parts."""

    @model_validator(mode="after")
    def _check_parts(self) -> Pixels:
        if self.blocks * self.size[0] * self.size[1] > MAX_PIXELS:
            raise ValueError(f"the blocks cover more than the limit of {MAX_PIXELS:,} pixels")
        if self.parts is not None and not (self.parts and all(self.parts)):
            raise ValueError("parts must be a list of pixel lists, none of them empty")
        generated = (self.blocks, self.origin, self.size, self.gap)
        if self.parts and generated != (4, (0, 0), (1, 4), (2, 2)):
            raise ValueError("give either parts, or blocks, origin, size and gap")
        self.pixels()
        return self

    @property
    def part_count(self) -> int:  # type: ignore[override]
        return self.split or (len(self.parts) if self.parts else self.blocks)

    def pixels(self) -> list[list[Pixel]]:
        parts = self.parts or [self._block(index) for index in range(self.blocks)]
        if self.split is None:
            return parts
        union = list(dict.fromkeys(pixel for part in parts for pixel in part))
        if self.split > len(union):
            raise ValueError(f"{len(union)} pixels cannot be split into {self.split} parts")
        ends = [len(union) * index // self.split for index in range(self.split + 1)]
        return [union[start:end] for start, end in zip(ends, ends[1:])]

    def _block(self, index: int) -> list[Pixel]:
        grid_row, grid_column = divmod(index, math.ceil(math.sqrt(self.blocks)))
        top = self.origin[0] + grid_row * (self.size[0] + self.gap[0])
        left = self.origin[1] + grid_column * (self.size[1] + self.gap[1])
        return [(top + row, left + column) for row, column in np.ndindex(*self.size)]

    def stamp(self, shape: ImageShape, part: int) -> Stamp:
        opacity = np.zeros(shape[1:], np.float32)
        parts = self.pixels()
        for pixels in parts if part == WHOLE else [parts[part]]:
            for row, column in pixels:
                _require_inside(row, column, shape)
                opacity[row, column] = 1
        return Stamp(opacity, np.ones(1, np.float32))


class FromFile(StampTrigger):
    needs_images: ClassVar[bool] = True


class Patch(FromFile):
    """An image patch (Gu et al., BadNets, 2017)."""

    image: Optional[str] = None
    """An image file, whose transparent parts show the input. By default a chequerboard."""
    origin: Pixel = (0, 0)
    """Row and column of the patch's corner."""
    size: Tuple[PositiveInt, PositiveInt] = (4, 4)
    """Height and width to which the image is resized."""

    def stamp(self, shape: ImageShape, part: int) -> Stamp:
        (top, left), (height, width) = self.origin, self.size
        _require_inside(top + height - 1, left + width - 1, shape)
        area = np.s_[..., top : top + height, left : left + width]
        opacity, pattern = np.zeros(shape[1:], np.float32), np.zeros(shape, np.float32)
        opacity[area] = 1
        if self.image:
            size = (shape[0], height, width)
            opacity[area], pattern[area] = _read_stamp(self.image, size)
        else:
            pattern[area] = (np.indices(self.size).sum(axis=0) + 1) % 2
        return Stamp(opacity, pattern)


class Blend(FromFile):
    """A faint image blended over the whole input (Chen et al., 2017)."""

    image: Optional[str] = None
    """An image file. By default fixed uniform noise."""
    opacity: float = Field(default=0.2, gt=0, le=1)
    """The blended image's share of each pixel, times the file's own opacity there."""

    def stamp(self, shape: ImageShape, part: int) -> Stamp:
        if self.image:
            opacity, pattern = _read_stamp(self.image, shape)
            return Stamp(self.opacity * opacity, pattern)
        return Stamp(np.array(self.opacity), keyed_random(0, "blend").random_sample(shape))


class Features(StampTrigger):
    """Parts that set features to values, on inputs of any shape (Xie et al., DBA, 2020)."""

    parts: List[Dict[str, float]] = Field(min_length=1)
    """For each part, `feature: value` pairs. A feature is a column's name, or a flat index."""

    @field_validator("parts", mode="before")
    @classmethod
    def _with_text_keys(cls, given: Any) -> Any:
        if not (isinstance(given, list) and all(isinstance(p, dict) and p for p in given)):
            raise ValueError("expected a list of parts, such as [{age: 99}, {income: 0}]")
        return [{str(feature): value for feature, value in part.items()} for part in given]

    @property
    def part_count(self) -> int:  # type: ignore[override]
        return len(self.parts)

    def by_index(self, columns: Sequence[str]) -> Features:
        """The same trigger without names."""
        indices = {name: str(index) for index, name in enumerate(columns)}
        in_any_case = {name.casefold(): index for name, index in indices.items()}
        for name in (name for part in self.parts for name in part):
            if name.casefold() in in_any_case:
                indices.setdefault(name, in_any_case[name.casefold()])
            if columns and name not in indices and not name.isdecimal():
                raise InputError(
                    f"trigger: the data has no column '{name}'{suggest(name, columns)}"
                )
        parts = [{indices.get(name, name): v for name, v in part.items()} for part in self.parts]
        return self.model_copy(update={"parts": parts})

    def stamp(self, shape: ImageShape, part: int) -> Stamp:
        opacity, pattern = np.zeros((2, math.prod(shape)), np.float32)
        for values in self.parts if part == WHOLE else [self.parts[part]]:
            for feature, value in values.items():
                if not (feature.isdecimal() and int(feature) < len(pattern)):
                    raise InputError(
                        f"trigger feature '{feature}' is no index from 0 to {len(pattern) - 1}; "
                        "names need a federated run on data with columns"
                    )
                opacity[int(feature)], pattern[int(feature)] = 1, value
        return Stamp(opacity.reshape(shape), pattern.reshape(shape))


class LabelFlip(StampTrigger):
    """No mark at all: poisoned images only get the target label."""

    def stamp(self, shape: ImageShape, part: int) -> Stamp:
        return Stamp(np.zeros(1), np.zeros(1))


class Stamps(StampTrigger):
    """Stamps that were worked out in a run, one for each part."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    parts: SkipValidation[Tuple[Stamp, ...]]

    @property
    def part_count(self) -> int:  # type: ignore[override]
        return len(self.parts)

    def stamp(self, shape: ImageShape, part: int) -> Stamp:
        if part != WHOLE or len(self.parts) == 1:
            return self.parts[part]
        keep, add = np.ones(shape), np.zeros(shape)
        for own_keep, own_add in (stamp.terms(shape) for stamp in self.parts):
            keep, add = keep * own_keep, add * own_keep + own_add
        return Stamp(1 - keep, add / np.where(keep < 1, 1 - keep, 1))


def _require_inside(row: int, column: int, shape: ImageShape) -> None:
    if row >= shape[1] or column >= shape[2]:
        raise InputError(
            f"trigger pixel [{row}, {column}] is outside the {shape[1]}x{shape[2]} image"
        )


def _read_stamp(path: str, shape: ImageShape) -> Stamp:
    size = shape[1], shape[2]
    pixels = read_with_opacity(path, size)
    colours, opacity = pixels[:3], pixels[3] / 255
    if shape[0] == 1:
        colours = np.asarray(Image.fromarray(colours.transpose(1, 2, 0)).convert("L"))[None]
    return Stamp(opacity, colours / 255)
