"""Kernel calls that are noted once, on memory that stays, and then made again as one call."""

from __future__ import annotations

import struct
from typing import Callable

import torch
from torch import Tensor

from fedcaffe.engines.pytorch.kernels import buffers
from fedcaffe.engines.pytorch.kernels.compiler import Call, Kernel, recorder
from fedcaffe.engines.pytorch.kernels.emitter import Code, Value

_HEAD = struct.Struct("=QQ")
"""A call's kernel, and the floats from here to the next call. Its arguments follow."""
_HEAD_FLOATS = _HEAD.size // 4


class Recording:
    """The kernels that `work` calls. None of them runs until `run`.

    Buffers come from the arena, and one is lent again once `work` has dropped it. Recordings that
    share an arena overwrite each other's buffers, so results belong in tensors from elsewhere.
    """

    def __init__(self, work: Callable[[], None], arena: buffers.Arena) -> None:
        self._arena, self._table, self._count = arena, bytearray(), 0
        self._kept: list[Tensor] = []
        token = recorder.set(self._note)
        try:
            with buffers.taken_from(arena):
                work()
        finally:
            recorder.reset(token)
        table = torch.frombuffer(self._table, dtype=torch.float32)
        self._whole = _in_turn.bound(table, self._count)

    def run(self) -> None:
        self._whole.function(self._whole.arguments)

    def _note(self, call: Call) -> None:
        self._table += _HEAD.pack(call.address, _HEAD_FLOATS + len(call.arguments) // 4)
        self._table += call.arguments
        self._count += 1
        self._kept += [tensor for tensor in call.tensors if not self._arena.holds(tensor)]


@Kernel
def _in_turn(code: Code, table: Value, count: Value) -> None:
    place = code.variable(table)
    for _ in code.loop(count):
        place.get().call(place.get() + _HEAD_FLOATS)
        place.set(place.get() + (place.get() + _HEAD_FLOATS // 2).load_integer())
