"""Refuses a module that the calling program has changed in memory, since a run imports it anew."""

from __future__ import annotations

from types import ModuleType
from weakref import WeakKeyDictionary

from layers.loading.settings import InputError
from layers.user_code import syntax

_first_seen: WeakKeyDictionary[ModuleType, bytes] = WeakKeyDictionary()


def require_unpatched(callers: ModuleType | None, path: str, content: bytes) -> None:
    """Compare the constants of the caller's own import of a file with what the file says."""
    if callers is None or getattr(callers, "__file__", None) != path:
        return
    if _first_seen.setdefault(callers, content) != content:
        return  # The file has been edited since, and the edit is what the user means.
    for name, written in syntax.constants(content).items():
        is_to_be_filled = isinstance(written, (list, dict, set)) and not written
        held = getattr(callers, name, written)
        if not is_to_be_filled and repr(held) != repr(written):
            raise InputError(
                f"{callers.__name__}.{name} is {held!r:.40} in this program and {written!r:.40} in "
                f"{path}, which is what would run and be stored. Make it a setting or an "
                "argument; or, after an edit, reload the module"
            )
