#!/usr/bin/env python3
"""Install the locked build of real Caffe into a folder, with py-rattler in place of conda."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, install

LOCK = Path(__file__).resolve().parent.parent / "requirements" / "caffe-conda.txt"


async def install_locked(prefix: str) -> None:
    locked = [line.split() for line in LOCK.read_text().splitlines() if not line.startswith("#")]
    specs = [f"{name} =={version} {build}" for name, version, build, _ in locked]
    found = await Gateway().query(["conda-forge"], ["linux-64", "noarch"], specs, recursive=False)
    by_checksum = {(r.sha256 or b"").hex(): r for records in found for r in records}
    missing = [name for name, _, _, checksum in locked if checksum not in by_checksum]
    if missing:
        sys.exit(f"conda-forge does not serve the locked build of {', '.join(missing)}")
    await install([by_checksum[checksum] for *_, checksum in locked], prefix, show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: install_caffe.py FOLDER")
    asyncio.run(install_locked(sys.argv[1]))
    # With rattler loaded, Python may crash as it shuts down, which would fail a whole install.
    os._exit(0)
