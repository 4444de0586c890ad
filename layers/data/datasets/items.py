"""The other shapes in which a function may give its data: a `DataLoader`, and items as dicts."""

from __future__ import annotations

import itertools
from typing import Any, Mapping

from layers.loading.settings import InputError

_INPUTS = ("image", "images", "img", "pixel_values", "input", "inputs", "x", "features", "data")
LABELS = ("label", "labels", "target", "targets", "y", "class")
OWNERS = ("owner", "owners", "writer_id", "client_id", "user_id")


def in_order(fields: Mapping[Any, Any]) -> tuple[Any, ...]:
    """A dict's input, label and any owner, known by their usual names."""
    labels, inputs, owners = (
        [key for key in fields if str(key).lower() in names] for names in (LABELS, _INPUTS, OWNERS)
    )
    inputs = inputs or [key for key in fields if key not in labels + owners]
    if len(inputs) != 1 or len(labels) != 1 or len(owners) > 1:
        raise InputError(
            f"its keys {list(fields)} do not say which is the input and which the label; name "
            "them 'input' and 'label', or give pairs"
        )
    return tuple(fields[key] for key in inputs + labels + owners)


def items_of(given: Any) -> Any:
    """The items that a PyTorch `DataLoader` serves, each once. Anything else stays as it is."""
    if not all(hasattr(given, name) for name in ("dataset", "batch_sampler", "collate_fn")):
        return given
    return _Served(given)


class _Served:
    """Without the loader's order and batches, which the data layer decides."""

    def __init__(self, loader: Any) -> None:
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._items = loader.dataset
        if _is_streamed(loader):
            self._items = list(loader.dataset)
            self._indices = list(range(len(self._items)))
            return
        is_plain = loader.batch_size is not None or not self._is_batched
        batches = [loader.sampler] if is_plain else loader.batch_sampler
        self._indices = sorted(map(int, itertools.chain.from_iterable(batches)))
        if len(set(self._indices)) < len(self._indices):
            raise InputError("its DataLoader's sampler draws some items twice; give the Dataset")

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, row: int) -> Any:
        item = self._items[self._indices[row]]
        if self._collate.__module__.startswith("torch."):
            return item
        if not self._is_batched:
            return self._collate(item)
        batch = self._collate([item])  # The user's own may transform the items.
        return tuple(
            field[0] for field in (in_order(batch) if isinstance(batch, Mapping) else batch)
        )


def _is_streamed(loader: Any) -> bool:
    return any(base.__name__ == "IterableDataset" for base in type(loader.dataset).__mro__)
