"""Deals a data set's images out to participants."""

from __future__ import annotations

from abc import abstractmethod
from random import Random
from typing import ClassVar, Optional

import numpy as np
from pydantic import Field

from layers.draws import MAX_SEED, keyed_random
from layers.loading.plugins import Choice, is_built_in
from layers.loading.settings import InputError


def dirichlet_partition(
    labels: np.ndarray, participants: int, alpha: float, seed: int
) -> list[np.ndarray]:
    """Deal each class out by shares drawn from Dirichlet(alpha, ..., alpha)."""
    _require_participants(participants)
    if not 0 < alpha < np.inf:
        raise InputError(f"alpha must be above 0, not {alpha}")
    labels = np.asarray(labels)
    random = keyed_random(seed, "partition")
    owners = np.zeros(len(labels), np.int64)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        ends = np.rint(np.cumsum(_shares(random, participants, alpha)) * len(members))
        owners[members] = np.searchsorted(ends, np.arange(len(members)), side="right")
    return by_owner(owners, participants)


def by_owner(owners: np.ndarray, participants: int) -> list[np.ndarray]:
    sizes = np.bincount(owners, minlength=participants)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])


def _shares(random: np.random.RandomState, participants: int, alpha: float) -> np.ndarray:
    # In logarithms, by Gamma(a) = Gamma(a + 1) U^(1/a): a tiny alpha underflows to 0/0 otherwise.
    logs = np.log(random.standard_gamma(alpha + 1, participants))
    logs -= random.standard_exponential(participants) / alpha
    shares = np.exp(logs - logs.max())
    return shares / shares.sum()


def equal_partition(count: int, participants: int, seed: int) -> list[np.ndarray]:
    """Shuffle, and cut into parts whose sizes differ by at most one."""
    _require_participants(participants)
    return np.array_split(keyed_random(seed, "partition").permutation(count), participants)


def _require_participants(participants: int) -> None:
    if participants < 1:
        raise InputError(f"participants must be at least 1, not {participants}")


class Partition(Choice):
    """Deals the training images out to participants."""

    ignores_places: ClassVar[bool] = False
    """Whether it deals by label alone, and knows no image by its place in the data set."""

    @property
    def deals_what_is_left(self) -> bool:
        """Whether it is shown only the images outside the holdout. A user's class sees them all."""
        return self.ignores_places and is_built_in(self)

    @abstractmethod
    def split(
        self, labels: np.ndarray, participants: int, alpha: float, seed: int
    ) -> list[np.ndarray]:
        """One array of indices into `labels`, the whole split's, for each participant."""


class Dirichlet(Partition):
    """Each class is dealt by Dirichlet shares; a smaller `alpha` is more uneven."""

    ignores_places: ClassVar[bool] = True

    def split(
        self, labels: np.ndarray, participants: int, alpha: float, seed: int
    ) -> list[np.ndarray]:
        return dirichlet_partition(labels, participants, alpha, seed)


class Equal(Partition):
    """Shuffled parts of one size."""

    ignores_places: ClassVar[bool] = True

    def split(
        self, labels: np.ndarray, participants: int, alpha: float, seed: int
    ) -> list[np.ndarray]:
        return equal_partition(len(labels), participants, seed)


class DBA(Partition):
    """The DBA code's own Dirichlet partition, draw for draw, so that its ids name the same images.

    A participant takes round(its share x the size of class 0) of what is left of each class, so
    some images go to nobody. On MNIST, seed 1 deals 58,569.
    """

    seed: Optional[int] = Field(default=None, ge=0, le=MAX_SEED)
    """Fixes who holds what, and not the batch order. The DBA code's is 1."""

    def split(
        self, labels: np.ndarray, participants: int, alpha: float, seed: int
    ) -> list[np.ndarray]:
        seed = seed if self.seed is None else self.seed
        shuffler, drawer = Random(seed), np.random.RandomState(seed)
        classes = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
        shares: list[list[int]] = [[] for _ in range(participants)]
        for members in classes:
            shuffler.shuffle(members)
            wanted = len(classes[0]) * drawer.dirichlet([alpha] * participants)
            if not np.isfinite(wanted).all():
                raise InputError(f"alpha {alpha} is too small for partition dba; use dirichlet")
            ends = np.cumsum(np.rint(wanted).astype(int))
            for share, start, end in zip(shares, [0, *ends], ends):
                share += members[start:end]
        return [np.array(share, np.int64) for share in shares]


class Quantity(Partition):
    """Shuffled parts whose sizes are Dirichlet shares; a smaller `alpha` is more uneven."""

    ignores_places: ClassVar[bool] = True

    def split(
        self, labels: np.ndarray, participants: int, alpha: float, seed: int
    ) -> list[np.ndarray]:
        return dirichlet_partition(np.zeros(len(labels)), participants, alpha, seed)


class Classes(Partition):
    """Each participant holds a few classes, and a class's holders share it evenly."""

    ignores_places: ClassVar[bool] = True
    per_participant: int = Field(default=2, gt=0)
    """How many classes each holds."""

    def split(
        self, labels: np.ndarray, participants: int, alpha: float, seed: int
    ) -> list[np.ndarray]:
        classes, random = np.unique(labels), keyed_random(seed, "partition")
        least = -(-len(classes) // participants)
        if not least <= self.per_participant <= len(classes):
            raise InputError(
                f"partition classes: per_participant must be from {least} to {len(classes)} for "
                f"{participants} participants, not {self.per_participant}"
            )
        holds = np.zeros((participants, len(classes)), bool)
        counts = np.zeros(len(classes))
        for own in holds:  # Each takes the classes that have the fewest holders so far.
            own[np.argsort(counts + random.random_sample(len(classes)))[: self.per_participant]] = 1
            counts += own
        owners = np.zeros(len(labels), np.int64)
        for label, holders in zip(classes, holds.T):
            members = random.permutation(np.flatnonzero(labels == label))
            owners[members] = np.resize(random.permutation(np.flatnonzero(holders)), len(members))
        return by_owner(owners, participants)


class Natural(Partition):
    """A participant for each owner that the data names, in the order of their names."""

    def split(
        self, labels: np.ndarray, participants: int, alpha: float, seed: int
    ) -> list[np.ndarray]:
        raise InputError(
            "partition natural: these inputs have no owners. Set the data layer's table.owner, "
            "store owner_train in the .npz file, or return owners from the function"
        )


PARTITIONS: dict[str, type[Partition]] = {
    "dirichlet": Dirichlet,
    "equal": Equal,
    "dba": DBA,
    "quantity": Quantity,
    "classes": Classes,
    "natural": Natural,
}
