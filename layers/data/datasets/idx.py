"""The IDX files of MNIST, Fashion-MNIST and EMNIST, gzipped or not."""

from __future__ import annotations

import gzip
import struct
import zlib
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from layers.data.datasets.arrays import Found, Size, SplitArrays, claimed_bytes
from layers.loading.settings import InputError

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_CHUNK = 2**24


def find(folder: Path, names: Sequence[str] = FILES) -> Found | None:
    files = []
    for name in names:
        # Some unpackers restore the name stored in the archive, which has a dot.
        spellings = [name, f"{name}.gz", name.replace("-idx", ".idx")]
        present = [folder / spelling for spelling in spellings if (folder / spelling).is_file()]
        if not present:
            return None
        files.append(present[0])

    def decode(resize: Size) -> SplitArrays:
        train, train_labels, test, test_labels = map(read_idx, files, (3, 1, 3, 1))
        return SplitArrays(train[:, None], train_labels, test[:, None], test_labels)

    return Found(folder, files, decode)


def find_emnist(split: str, folder: Path) -> Found | None:
    """Its images are stored transposed, and its letters are numbered from 1."""
    found = find(folder, [f"emnist-{split}-{name.replace('t10k', 'test')}" for name in FILES])
    if found is None:
        return None
    decode_as_stored, first = found.decode, int(split == "letters")

    def decode(resize: Size) -> SplitArrays:
        stored = decode_as_stored(resize)
        assert isinstance(stored, SplitArrays)
        train, test = (
            (images.swapaxes(2, 3), labels.astype(np.int64) - first)
            for images, labels in (stored[:2], stored[2:4])
        )
        return SplitArrays(*train, *test)

    return found._replace(decode=decode)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as stream:
            header = stream.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                kind = "images" if dimensions == 3 else "labels"
                raise InputError(f"{path}: not an IDX file of {kind}; are two files swapped?")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size = claimed_bytes(path, shape)
            # In chunks, so that memory follows the content and not the header's claim.
            content = bytearray()
            while len(content) <= size and (chunk := stream.read(_CHUNK)):
                content += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: truncated or damaged ({error})") from error
    if len(content) != size or not size:
        raise InputError(f"{path}: truncated or damaged (its content does not fill shape {shape})")
    return np.frombuffer(content, np.uint8).reshape(shape)
