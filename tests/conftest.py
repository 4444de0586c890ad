"""The same suite runs in a Python with real Caffe and in one with PyTorch."""

import atexit
import os
import shutil
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from fedcaffe.engines.availability import has, real_caffe

if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers inherit it, and compile each kernel once.
    os.environ["FEDCAFFE_CACHE"] = tempfile.mkdtemp(prefix="fedcaffe-tests-")
    os.mkdir(os.path.join(os.environ["FEDCAFFE_CACHE"], "kernels"))
    atexit.register(shutil.rmtree, os.environ["FEDCAFFE_CACHE"], ignore_errors=True)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

REQUIRE_CAFFE = bool(os.environ.get("FEDCAFFE_REQUIRE_CAFFE"))
if REQUIRE_CAFFE and sys.executable == os.environ.get("CAFFE_PYTHON") and not real_caffe():
    raise ImportError(f"real Caffe does not import in {sys.executable}")

collect_ignore = [
    *([] if real_caffe() else ["engines/real_caffe"]),
    *([] if has("torch") and not real_caffe() else ["engines/pytorch", "engines/agreement"]),
    *([] if os.environ.get("FEDCAFFE_TEST_GPU") else ["gpu"]),
]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if REQUIRE_CAFFE and report.skipped and "Caffe" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"a Caffe test was skipped: {report.longrepr}"
