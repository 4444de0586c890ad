"""Downloads and unpacks a known data set."""

from __future__ import annotations

import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

import pooch
from filelock import FileLock
from requests import RequestException

from layers.data.datasets.known import Known
from layers.loading.settings import InputError

_PAUSES = (0, 1, 2)
"""Seconds before each try of the addresses."""
_ARCHIVES = (".tar.gz", ".zip")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download.lock"):
            yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot store the data set there: {error}. Make room, or name another "
            "folder with --data or FEDCAFFE_CACHE"
        ) from error


def fetch(known: Known, folder: Path, is_cache: bool) -> None:
    """A damaged file is replaced in the cache, and refused in a folder of the user's."""
    with _writing(folder):
        for name, checksum in known.downloads.items():
            if (folder / name).is_file() and not is_cache:
                _require_published(folder / name, checksum)
            elif not _is_published(folder / name, checksum):
                _download(known, name, checksum, folder)
            if name.endswith(_ARCHIVES):
                _unpack(folder / name, known.unpacks_apart, replace=False)


def repair(known: Known, folder: Path) -> bool:
    """Restore what was downloaded into the cache, and say whether anything may have changed."""
    changed = False
    with _writing(folder):
        for name, checksum in known.downloads.items():
            if (folder / name).is_file() and not _is_published(folder / name, checksum):
                _download(known, name, checksum, folder)
                changed = True
            if (folder / name).is_file() and name.endswith(_ARCHIVES):
                _unpack(folder / name, known.unpacks_apart, replace=True)
                changed = True
    return changed


def _is_published(file: Path, checksum: str) -> bool:
    return file.is_file() and pooch.file_hash(str(file), "md5") == checksum


def _require_published(file: Path, checksum: str) -> None:
    if not _is_published(file, checksum):
        raise InputError(f"{file}: differs from the published file (MD5 {checksum})")


def _download(known: Known, name: str, checksum: str, folder: Path) -> None:
    for pause in _PAUSES:
        time.sleep(pause)
        for address in known.addresses:
            try:
                pooch.retrieve(address + name, f"md5:{checksum}", name, folder, progressbar=True)
            except (RequestException, ValueError) as error:  # Other OSErrors are the disk's.
                failure = error
                continue
            # It was a private temporary file, and others may share the folder.
            (folder / name).chmod(folder.stat().st_mode & 0o666)
            return
    is_network = isinstance(failure, RequestException)
    cause = type(failure).__name__ if is_network else "its checksum is wrong"
    there = f"{folder / name} is cut off or damaged, and we " * (folder / name).exists()
    raise InputError(
        f"{there}could not download {name} ({cause}). {known.instructions(folder)}, "
        "or give --data the folder that has the data set"
    ) from failure


def _unpack(archive: Path, apart: bool, replace: bool) -> None:
    # Beside the archive, then renamed, so that half a data set is never found.
    with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".") as scratch:
        shutil.unpack_archive(str(archive), Path(scratch, archive.stem) if apart else scratch)
        for entry in list(Path(scratch).iterdir()):
            target = archive.parent / entry.name
            if replace and target.exists():
                target.rename(Path(scratch, f"{entry.name}.old"))
            if not target.exists():
                entry.rename(target)
