"""Where decoded data, compiled kernels and the record of trusted code are kept."""

import os
from pathlib import Path

import pooch


def cache_folder() -> Path:
    return Path(os.environ.get("FEDCAFFE_CACHE") or pooch.os_cache("fedcaffe")).absolute()
