"""Our Krum, median and trimmed mean against Flower's, on updates of ResNet-18's size."""

from __future__ import annotations

import time
import tracemalloc
from functools import partial
from typing import Any, Callable, Iterator

import numpy as np

from fedcaffe import Context
from fedcaffe.methods.defences import DEFENCES

PARAMETERS = 11_279_112
"""The Tiny-ImageNet ResNet-18's."""
TENSORS = 62


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def rows() -> Iterator[list[Any]]:
    from flwr.server.strategy import aggregate as flower

    unused: Any = None
    context = Context(
        **{**dict.fromkeys(Context.__dataclass_fields__, unused), "compared": slice(None)}
    )
    for count in (10, 100):
        updates = np.random.default_rng(0).random((count, PARAMETERS), np.float32)
        results: Any = [(np.array_split(row, TENSORS), 1) for row in updates]
        assumed: Any = {"assumed_attackers": count // 10}
        peers: dict[str, Callable[[], Any]] = {
            "krum": partial(flower.aggregate_krum, results, count // 10, 0),
            "median": partial(flower.aggregate_median, results),
            "trimmed_mean": partial(flower.aggregate_trimmed_avg, results, 0.1),
        }
        for name, peer in peers.items():
            defence = DEFENCES[name](**({} if name == "median" else assumed))
            call = partial(defence.aggregate, updates, context, {})
            tracemalloc.start()
            call()
            memory = 1 + tracemalloc.get_traced_memory()[1] / updates.nbytes
            tracemalloc.stop()
            ours, theirs = _seconds(call), _seconds(peer)
            yield [name, count, ours, theirs, theirs / ours, memory]
