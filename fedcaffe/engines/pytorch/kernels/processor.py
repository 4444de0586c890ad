"""The processor that kernels are compiled for."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import llvmlite.binding as llvm
import torch

LINE = 16
"""Floats in a cache line."""


class Processor(NamedTuple):
    name: str
    features: str
    width: int
    """Floats in a vector register."""
    registers: int

    @property
    def panel(self) -> int:
        """Columns of the block of a matrix product that stays in registers."""
        return 2 * self.width

    @property
    def rows(self) -> int:
        """Rows of that block."""
        return 8 if self.registers == 32 else 6

    def rounded(self, columns: int) -> int:
        """Up to whole vectors."""
        return -(-columns // self.width) * self.width


@lru_cache(maxsize=None)
def processor() -> Processor:
    """This one. It follows PyTorch where ATEN_CPU_CAPABILITY rules out AVX-512."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    if features.get("avx512f"):
        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            return Processor(name, features.flatten(), 16, 32)
        return Processor("x86-64-v3", "", 8, 16)
    width = 8 if features.get("avx") else 4
    return Processor(name, features.flatten(), width, 16 if "sse2" in features else 32)
