"""What our CPU kernels keep: their cache on disk, and their buffers."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fedcaffe.engines.pytorch.kernels import buffers
from tests.support import ROOT, Case, python

POOL = """
import torch
from fedcaffe.engines.pytorch.kernels import compiler
from fedcaffe.engines.pytorch.kernels.pooling import Pool, Pooling

compile_anew = compiler._compiled
compiler._compiled = lambda module: print("compiled") or compile_anew(module)
pooling = Pooling(Pool(16, (2, 2), (2, 2), False))
print(pooling.forward([torch.arange(64.0).view(1, 16, 2, 2)], ()).sum().item())
"""
POOL_SUM = f"{float(sum(range(3, 64, 4)))}\n"


class Cache(Case):
    def pooled(self, cache):
        result = python("-c", POOL, env={"FEDCAFFE_CACHE": cache})
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    @pytest.mark.slow
    def test_workers_that_start_together_leave_one_whole_file_and_a_damaged_one_is_replaced(self):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "FEDCAFFE_CACHE": "cache"}
        command, options = [sys.executable, "-c", POOL], {"stdout": subprocess.PIPE, "text": True}
        for worker in [subprocess.Popen(command, env=environment, **options) for _ in range(3)]:
            self.assertTrue(worker.communicate()[0].endswith(POOL_SUM))
        (file,) = Path("cache/kernels").iterdir()
        self.assertEqual(self.pooled("cache"), POOL_SUM)
        whole = file.read_bytes()
        file.write_bytes(whole[:-100])
        self.assertEqual(self.pooled("cache"), f"compiled\n{POOL_SUM}")
        self.assertEqual(file.read_bytes(), whole)

    @pytest.mark.slow
    def test_a_cache_that_cannot_be_written_only_costs_time(self):
        self.write("file", "")
        self.assertEqual(self.pooled("file/cache"), f"compiled\n{POOL_SUM}")


class Buffers(Case):
    def test_memory_is_lent_again_only_when_every_view_of_it_is_gone(self):
        buffers.release()
        images = buffers.empty_images(2, 16, 4, 4)
        address, view = images.data_ptr(), images.detach()[1].numpy()[3:]
        del images
        gc.collect()
        other = buffers.empty(512)
        self.assertNotEqual(other.data_ptr(), address)
        del view
        self.assertEqual(buffers.empty(300).data_ptr(), address)
        self.assertEqual(address % 64, 0)
