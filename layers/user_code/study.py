"""Keeps one study's own modules apart from the caller's, and from every other study's."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Sequence

from layers.user_code.finder import Finder, StoredCode
from layers.user_code.installed import holds_libraries, users_loaded_modules
from layers.user_code.reads import listening

_active: list[UserCode] = []


def active_code() -> UserCode | None:
    return _active[-1] if _active else None


class UserCode:
    """Inside `with code:`, a user's modules are this study's own, each imported once and anew.

    Afterwards the caller has the modules that it had before.
    """

    def __init__(self, folders: Sequence[Path], stored: StoredCode | None = None) -> None:
        self.folders, self.stored = tuple(folders), stored
        self.finder = Finder(folders, stored)
        self.functions: dict[str, Callable[..., Any]] = {}
        """Data functions that were handed over. They are called as they are, in this process."""
        self.is_needed = False
        """Whether the study has named any code but ours. Until then, nothing is set aside."""
        self._modules: dict[str, ModuleType] = {}
        self._exits: list[ExitStack] = []
        self._outermost = 0

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the same sources, and imports them for itself."""
        return {**vars(self), "functions": {}, "_modules": {}, "_exits": []}

    def __enter__(self) -> UserCode:
        self._exits.append(ExitStack())
        if active_code() is not self:
            _active.append(self)
            self._outermost = len(self._exits) - 1
            self._exits[-1].callback(_active.pop)
            if self.is_needed:
                self._swap_in()
        return self

    def __exit__(self, *failure: object) -> None:
        self._exits.pop().close()

    def admit(self, name: str) -> None:
        """Prepare to load `module:member`, or refuse it if a run folder asks for unknown code."""
        self.need()
        self.finder.sources_of([name.partition(":")[0]])
        self.finder.require_trusted(name.encode(), name)

    def need(self) -> None:
        if not self.is_needed:
            self.is_needed = True
            self._swap_in()

    def _swap_in(self) -> None:
        others, path = _taken_out(), list(sys.path)
        finders = list(sys.meta_path)
        is_within_a_study = any(isinstance(finder, Finder) for finder in finders)
        self.finder.callers = {} if is_within_a_study else others
        sys.modules.update(self._modules)
        own: Any = self.finder
        sys.meta_path[:] = [own, *(each for each in finders if not isinstance(each, Finder))]
        importlib.invalidate_caches()
        leaving = self._exits[self._outermost]
        leaving.enter_context(listening(self._hear))
        leaving.callback(self._swap_out, others, path, finders)

    def _swap_out(self, others: dict[str, ModuleType], path: list[str], finders: list[Any]) -> None:
        sys.meta_path.remove(self.finder)
        sys.meta_path[:0] = [finder for finder in finders if isinstance(finder, Finder)]
        self._modules = _taken_out()
        sys.modules.update(others)
        # What a module adds to the path is for its own study. A library's additions stay.
        added = [entry for entry in sys.path if entry not in path and not holds_libraries(entry)]
        self.finder.added_places[:0] = map(os.path.abspath, added)
        sys.path[:] = [entry for entry in sys.path if entry not in added]

    def _hear(self, path: str, writes: bool) -> None:
        """Note a file that is opened, if the study's own code is what opens it."""
        own = {source.path for source in self.finder.sources.values()}
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename not in own:
            frame = frame.f_back
        if frame:
            self.finder.reads.note(path, writes)


def _taken_out() -> dict[str, ModuleType]:
    modules = users_loaded_modules()
    for name in modules:
        del sys.modules[name]
    return modules
