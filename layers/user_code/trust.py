"""Remembers the code that this user has run, so that a run folder's never runs unasked."""

from __future__ import annotations

import hashlib
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator

from layers.cache_folder import cache_folder
from layers.loading.settings import InputError

_granted = [False]
_known: set[Path] = set()
"""The marks that this process has made or been given, whether or not they could be written."""


@contextmanager
def trusting(is_granted: bool) -> Iterator[None]:
    """Apply `--trust-code` to all that is opened in this block."""
    _granted.append(is_granted or _granted[-1])
    try:
        yield
    finally:
        _granted.pop()


def is_granted() -> bool:
    return _granted[-1]


def _folder() -> Path:
    # Several users may share one cache, and none may answer for another.
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return cache_folder() / f"trusted-{user}"


def _mark_of(code: bytes) -> Path:
    return _folder() / hashlib.sha256(code).hexdigest()


def remember(code: bytes) -> None:
    """Note a file's content, or a name to import, as something that this user has chosen to run."""
    mark = _mark_of(code)
    _known.add(mark)
    with suppress(OSError):  # Without a cache, the user is asked again next time.
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()


def vouchers() -> frozenset[str]:
    """What this process trusts, for `accept` in another that works for it."""
    return frozenset(mark.name for mark in _known if mark.parent == _folder())


def accept(vouched: Iterable[str]) -> None:
    _known.update(_folder() / name for name in vouched)


def require_trusted(code: bytes, what: str, run: Path, is_granted: bool) -> None:
    mark = _mark_of(code)
    is_own = mark.is_file() and (not hasattr(os, "getuid") or mark.stat().st_uid == os.getuid())
    if not (is_own or is_granted or mark in _known):
        raise InputError(
            f"{run}: would run {what}, which is not among the code that you have run before. If "
            "you trust it, add --trust-code (in Python, trust_code=True); report and export run "
            "none of it"
        )
    remember(code)
