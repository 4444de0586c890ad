"""Random draws that depend on what they are for, never on what was drawn before."""

import random
import sys
import zlib
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, Iterator

import numpy as np

MAX_SEED = 2**32 - 1


def keyed_random(seed: int, purpose: str, *keys: int) -> np.random.RandomState:
    # RandomState's streams are frozen; Generator's change between NumPy releases.
    words = [seed, zlib.crc32(purpose.encode()), *(key % 2**32 for key in keys)]
    return np.random.RandomState(words)


def keyed_seed(seed: int, purpose: str, *keys: int) -> int:
    return int(keyed_random(seed, purpose, *keys).randint(2**31))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and switch autograd on. Afterwards all is as the caller had it.

    PyTorch is included only if it is loaded.
    """
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
            restore.enter_context(torch.random.fork_rng(devices=gpus))
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            restore.enter_context(torch.inference_mode(False))
            restore.enter_context(torch.enable_grad())
        yield


@contextmanager
def following(seed: int) -> Iterator[None]:
    """As `seeded`, and a NumPy generator that is made without a seed follows this one too."""
    bit_generator: Any = import_module("numpy.random.bit_generator")
    entropy = bit_generator.randbits
    bit_generator.randbits = random.Random(seed).getrandbits
    try:
        with seeded(seed):
            yield
    finally:
        bit_generator.randbits = entropy
