"""Random draws that depend on what they are for, never on what was drawn before."""

import random
import sys
import zlib
from contextlib import ExitStack, contextmanager
from typing import Iterator

import numpy as np

MAX_SEED = 2**32 - 1


def keyed_random(seed: int, purpose: str, *keys: int) -> np.random.RandomState:
    # RandomState's streams are frozen; Generator's change between NumPy releases.
    words = [seed, zlib.crc32(purpose.encode()), *(key % 2**32 for key in keys)]
    return np.random.RandomState(words)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The global generators, PyTorch's too if it is loaded. They are then left as they were."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            restore.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield
