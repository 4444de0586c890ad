"""What PartitionDataLayer serves: who holds which images, and in what order they come."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, Iterable, Iterator, List, Literal, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, NonNegativeInt, PositiveInt, SerializeAsAny, field_validator

from layers.data import datasets
from layers.data.datasets.arrays import as_served
from layers.data.datasets.caffe_sources import Splits
from layers.data.datasets.table_settings import TableSettings
from layers.data.partition import (
    PARTITIONS,
    Dirichlet,
    Natural,
    Partition,
    by_owner,
)
from layers.draws import MAX_SEED, keyed_random
from layers.loading.plugins import Call, calling, choose, is_built_in
from layers.loading.settings import InputError, Settings, suggest
from layers.text.settings import TextSettings

ROOT_SET = -1
"""The participant id under which the server trains on its holdout."""
MAX_PARTICIPANTS = 1_000_000


class DataSettings(Settings):
    dataset: str = "auto"
    """A known set's name, `module:callable`, or `auto` for what is at `root`."""
    root: Optional[str] = None
    """Where the data is. Without it, a known set is downloaded to the cache."""
    resize: Optional[Tuple[PositiveInt, PositiveInt]] = None
    """Height and width to which image files are resized."""
    top_folders_are_classes: bool = False
    """Take each folder in `root` as a class, whatever its name and whatever folders it holds."""
    table: Optional[TableSettings] = None
    """How to read `root` as a CSV or Parquet table."""
    text: Optional[TextSettings] = None
    """How texts, or token ids, become rows of tokens."""
    caffe: Optional[Splits] = None
    """The sources of a net's own Caffe data layers, which a federated run fills in."""
    split: Optional[Literal["train", "test"]] = None
    """Which images to serve. By default the net's phase decides."""
    batch_size: int = Field(default=64, gt=0, le=1_000_000)
    """Images a batch. An epoch's last batch may be shorter."""
    participants: int = Field(default=1, gt=0, le=MAX_PARTICIPANTS)
    """How many participants share the training images."""
    participant: int = Field(default=0, ge=0)
    """Whose share is served until the driver switches it."""
    partition: SerializeAsAny[Partition] = Dirichlet(name="dirichlet")
    """How the images are dealt out."""
    alpha: float = Field(default=0.5, gt=0)
    """Concentration of the partitions `dirichlet`, `dba` and `quantity`."""
    holdout: int = Field(default=0, ge=0)
    """Training images kept from all participants, as the server's root set."""
    withheld: Optional[List[NonNegativeInt]] = None
    """Training images, by index, that nobody holds. An attack adds those that it reserves."""
    flip: bool = False
    """Mirror each training image with probability one half."""
    crop_padding: int = Field(default=0, ge=0, le=1000)
    """Pad each training image with this many black pixels, and crop it back at random."""
    crop_size: int = Field(default=0, ge=0)
    """Cut a square of this side from each image: at random in training, else from the centre."""
    mean: Optional[List[float]] = None
    """A stored image's mean, flat. A crop or a flip is made up for it: see Caffe's `mean_file`."""
    seed: Optional[int] = Field(default=None, ge=0, le=MAX_SEED)
    """Fixes the partition and batch order. By default the experiment's seed, or 0 without one."""

    @field_validator("partition", mode="before")
    @classmethod
    def _choose_partition(cls, given: Any) -> Any:
        return choose(given, Partition, PARTITIONS)

    @field_validator("dataset")
    @classmethod
    def _known_dataset(cls, name: str) -> str:
        if name not in datasets.NAMES and not datasets.is_function(name):
            raise ValueError(f"unknown data set '{name}'{suggest(name, datasets.NAMES)}")
        return name


class Examples(NamedTuple):
    """Float32 inputs, scaled as the data layer's are, or int32 rows of tokens, and their labels."""

    images: np.ndarray
    labels: np.ndarray


class TrainingSet(NamedTuple):
    """What a participant trains on. Indices past the split's last image name the extra ones."""

    extra: Examples | None = None
    own: bool = True
    """Whether its share of the split is among it."""
    augmented: bool = True
    """Whether it is flipped and cropped as the settings say."""


_OWN = TrainingSet()


class BatchIndices(NamedTuple):
    indices: np.ndarray
    moves: np.ndarray
    """For each image: twice the number of its crop, counted row by row, plus one to mirror it."""


class Source:
    """One split of a data set, dealt out to participants."""

    def __init__(self, settings: DataSettings, training: bool) -> None:
        self.settings = settings
        place = settings.dataset, settings.root, settings.resize
        self.dataset = datasets.load(
            *place, settings.table, settings.caffe, settings.top_folders_are_classes, settings.text
        )
        self.training = training
        split = settings.split or ("train" if training else "test")
        self.images, self.labels = self.dataset.split(split)
        self._seed = settings.seed or 0
        self._is_natural = isinstance(settings.partition, Natural)
        self._owners = self.dataset.arrays.owners if split == "train" else ()
        self.shape = _served_shape(settings, self.images.shape[1:])
        self.centre = centre_of(self.images.shape[1:], self.shape)
        self.mean = _mean_image(settings, self.images.shape[1:])
        if settings.holdout >= len(self.labels):
            raise InputError(f"holdout {settings.holdout} leaves none of {len(self.labels)} images")

    @property
    def root_set(self) -> np.ndarray:
        return self._dealt[0]

    @property
    def shares(self) -> list[np.ndarray]:
        return self._dealt[1]

    @property
    def names(self) -> Sequence[str]:
        """The participants', if they have any."""
        return self.dataset.arrays.names.owners if self._is_natural else ()

    @cached_property
    def _dealt(self) -> tuple[np.ndarray, list[np.ndarray]]:
        root_set, shares = self._deal()
        withheld = self.settings.withheld if self.training else None
        if not withheld:
            return root_set, shares
        if max(withheld) >= len(self.labels):
            raise InputError(f"withheld: there is no image {max(withheld)} of {len(self.labels)}")
        # Taken out afterwards, so that all other images stay with their holders.
        is_kept = ~np.isin(np.arange(len(self.labels)), withheld)
        return root_set[is_kept[root_set]], [share[is_kept[share]] for share in shares]

    def _deal(self) -> tuple[np.ndarray, list[np.ndarray]]:
        settings, everything = self.settings, np.arange(len(self.labels))
        order = keyed_random(self._seed, "holdout").permutation(len(self.labels))
        if settings.partition.deals_what_is_left:
            root_set = np.sort(order[: settings.holdout])
            rest = np.delete(everything, root_set)
            return root_set, [rest[share] for share in self._split(self.labels[rest])]
        shares = self._split(self.labels.copy())
        if not is_built_in(settings.partition):
            same = all(map(np.array_equal, shares, self._split(self.labels.copy())))
            rule = "must deal the same every time, as each worker calls it; draw from its `seed`"
            Call(settings.partition, "split").require(same, rule)
        is_dealt = np.isin(order, np.concatenate(shares))
        undealt_first = order[np.argsort(is_dealt, kind="stable")]
        root_set = np.sort(undealt_first[: settings.holdout])
        is_kept = ~np.isin(everything, root_set)
        return root_set, [share[is_kept[share]] for share in shares]

    def _split(self, labels: np.ndarray) -> list[np.ndarray]:
        partition, count = self.settings.partition, self.settings.participants
        if self._is_natural and len(self._owners):
            return by_owner(np.asarray(self._owners), len(self.names))
        if self._is_natural and not self.training:
            return [np.arange(len(labels))]
        with calling(partition, "split") as call:
            found = partition.split(labels, count, self.settings.alpha, self._seed)
            rule = f"must return {count} arrays of indices from 0 to {len(labels) - 1}"
            call.require(isinstance(found, Iterable), rule)
            shares = [np.asarray(share) for share in found]
        call.require(len(shares) == count, f"{rule}, not {len(shares)} arrays")
        call.require(all(_are_indices(share, len(labels)) for share in shares), rule)
        return [share.astype(np.int64) for share in shares]

    def share(self, participant: int) -> np.ndarray:
        last = len(self.shares) - 1
        if not ROOT_SET <= participant <= last:
            raise InputError(f"there is no participant {participant}: ids go from 0 to {last}")
        share = self.root_set if participant == ROOT_SET else self.shares[participant]
        if not len(share):
            raise InputError(f"participant {participant} holds no images")
        return share

    def held(self, participant: int, training_set: TrainingSet = _OWN) -> np.ndarray:
        count = len(training_set.extra.labels) if training_set.extra else 0
        extra = len(self.labels) + np.arange(count)
        return np.concatenate([self.share(participant), extra]) if training_set.own else extra

    def batches(
        self, participant: int, round: int = 0, training_set: TrainingSet = _OWN
    ) -> Iterator[BatchIndices]:
        """Epochs without end: shuffled in training, in order in testing."""
        return self._epochs(
            self.held(participant, training_set), training_set.augmented, round, participant
        )

    def _epochs(self, held: np.ndarray, augmented: bool, *keys: int) -> Iterator[BatchIndices]:
        settings, random = self.settings, keyed_random(self._seed, "batches", *keys)
        sides = np.add(self.images.shape[2:], 2 * settings.crop_padding) - self.shape[1:] + 1
        places = int(sides.prod()) if self.training else 1
        cropper = keyed_random(self._seed, "crops", *keys) if places > 1 else None
        while True:
            order = random.permutation(held) if self.training else held
            flips = (random.random_sample(len(order)) < 0.5) & settings.flip & self.training
            crops = cropper.randint(places, size=len(order)) if cropper else 0
            moves = 2 * crops + flips.astype(np.int64)
            if not augmented:
                moves[...] = 2 * (places // 2)  # The middle crop, unmirrored.
            for start in range(0, len(order), settings.batch_size):
                rows = slice(start, start + settings.batch_size)
                yield BatchIndices(order[rows], moves[rows])

    def pixels(self, indices: np.ndarray) -> np.ndarray:
        return as_served(self.images[self.centre][indices])

    def examples_of(self, indices: np.ndarray) -> Examples:
        return Examples(self.pixels(indices), self.labels[indices])

    def examples(self, batch: BatchIndices, training_set: TrainingSet = _OWN) -> Examples:
        """A batch's images, cropped and mirrored."""
        own = batch.indices.clip(max=len(self.labels) - 1)
        if self.settings.crop_size and self.training:
            images = as_served(_windows(self.images[own], batch.moves // 2, self.shape[1:]))
        else:
            images = self.pixels(own)
        labels = self.labels[own]
        if training_set.extra:
            is_extra = batch.indices >= len(self.labels)
            extra = batch.indices[is_extra] - len(self.labels)
            images[is_extra] = training_set.extra.images[extra]
            labels[is_extra] = training_set.extra.labels[extra]
        if padding := self.settings.crop_padding * self.training:
            padded = np.pad(images, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
            images = _windows(padded, batch.moves // 2, self.shape[1:])
        flips = batch.moves % 2 == 1
        images[flips] = images[flips][..., ::-1]
        if self.mean is not None and self.training:
            is_own = batch.indices < len(self.labels)
            images[is_own] += self._mean_offsets(batch.moves[is_own])
        return Examples(images, labels)

    def _mean_offsets(self, moves: np.ndarray) -> np.ndarray:
        """What makes subtracting the mean's centre the same as subtracting it before each move."""
        assert self.mean is not None
        means = np.broadcast_to(self.mean, (len(moves), *self.mean.shape))
        moved = _windows(means, moves // 2, self.shape[1:])
        moved[moves % 2 == 1] = moved[moves % 2 == 1][..., ::-1]
        return np.asarray(self.mean[self.centre] - moved)


def _served_shape(settings: DataSettings, stored: tuple[int, ...]) -> tuple[int, ...]:
    side = settings.crop_size
    if (settings.flip or settings.crop_padding or side) and len(stored) != 3:
        raise InputError(f"flips and crops need images of shape (C, H, W), not {stored}")
    if side and settings.crop_padding:
        raise InputError("give either crop_size or crop_padding")
    if side and side > min(stored[1:]):
        raise InputError(f"crop_size {side} is larger than the images, which are {stored}")
    return (stored[0], side, side) if side else stored


def _mean_image(settings: DataSettings, stored: tuple[int, ...]) -> np.ndarray | None:
    if settings.mean is None:
        return None
    if len(stored) != 3 or len(settings.mean) != math.prod(stored):
        raise InputError(f"the mean has {len(settings.mean)} values, and an image is {stored}")
    if settings.crop_padding:
        raise InputError("crop_padding would move images against their mean; use crop_size")
    return np.array(settings.mean, np.float32).reshape(stored)


def centre_of(whole: Sequence[int], part: Sequence[int]) -> tuple[Any, ...]:
    """An index that cuts the last axes from the one shape to the other."""
    starts = [(size - kept) // 2 for size, kept in zip(whole, part)]
    return (..., *(slice(start, start + kept) for start, kept in zip(starts, part)))


def _windows(images: np.ndarray, crops: np.ndarray, size: Sequence[int]) -> np.ndarray:
    windows = sliding_window_view(images, tuple(size), axis=(2, 3))
    tops, lefts = np.divmod(crops, windows.shape[3])
    return np.array(windows[np.arange(len(images)), :, tops, lefts])


def _are_indices(share: np.ndarray, count: int) -> bool:
    if share.ndim != 1 or share.dtype.kind not in "iuf":
        return False
    return bool(((share >= 0) & (share < count) & (share % 1 == 0)).all())
