"""The torch engine's device paths, on a real GPU."""

import os

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from fedcaffe.engines.pytorch import devices  # noqa: E402
from tests.engines.pytorch import test_device_paths as paths  # noqa: E402
from tests.support import Case, final_weights  # noqa: E402

GPU = int(os.environ["FEDCAFFE_TEST_GPU"])


class SideBySide(paths.SideBySide):
    device = torch.device("cuda", GPU)


class UpdatesOnTheDevice(paths.UpdatesOnTheDevice):
    gpus = [GPU]


class Runs(Case):
    def test_workers_and_a_resume_change_no_bit(self):
        self.project(body=paths.small_resnet(), side=16)
        whole = self.train({"defence": "bulyan", "cohort": 7}, gpu=GPU)
        self.train(
            {"defence": "bulyan", "cohort": 7},
            gpu=GPU,
            rounds=2,
            out="run",
            workers=2,
        )
        resumed = self.train(solver=None, gpu=GPU, rounds=4, out="run", resume=True)
        np.testing.assert_array_equal(final_weights(resumed), final_weights(whole))

    def test_the_memory_cap_is_shared_and_put_back(self):
        with devices.selected(GPU, sharers=3):
            self.assertAlmostEqual(torch.cuda.get_per_process_memory_fraction(GPU), 0.3)
        self.project()
        self.train(gpu=GPU)
        self.assertEqual(torch.cuda.get_per_process_memory_fraction(GPU), 1)

    def test_float32_holds_when_the_program_has_asked_for_tf32_the_old_way(self):
        self.addCleanup(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")
        square = torch.randn(512, 512, device=torch.device("cuda", GPU))
        with devices.arithmetic(square.device, "float32"):
            product = square @ square
        self.assert_close(product.cpu(), (square.double() @ square.double()).cpu(), 1e-5)
        self.assertTrue(torch.backends.cuda.matmul.allow_tf32)
