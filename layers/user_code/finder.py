"""Finds a study's own modules, and loads each from the bytes that it first found."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from layers.draws import following
from layers.user_code import installed, syntax, trust
from layers.user_code.patches import require_unpatched
from layers.user_code.reads import Reads, listening

_REGISTERED_TWICE = re.compile("already|duplicate|twice|multiple times|single", re.IGNORECASE)
_last_run: dict[tuple[bytes, ...], ModuleType] = {}


class Source(NamedTuple):
    """A module's file, as it was when the study first needed it."""

    path: str
    content: bytes
    origin: str
    """Where the user wrote it. The files that it looks for beside itself are there."""


class StoredCode(NamedTuple):
    """The modules in a run folder, by their paths in it."""

    folder: Path
    sources: Mapping[str, Source]

    @classmethod
    def of(cls, folder: Path, origins: Mapping[str, str]) -> StoredCode:
        sources = {}
        for file in filter(Path.is_file, folder.rglob("*.py")):
            name = file.relative_to(folder).as_posix()
            origin = origins.get(name, "")
            origin = origin if os.path.isdir(os.path.dirname(origin)) else str(file)
            sources[name] = Source(str(file), file.read_bytes(), origin)
        return cls(folder, sources)


class Finder:
    """Looks among libraries, a run's stored modules, `folders`, and the rest of `sys.path`."""

    def __init__(self, folders: Sequence[Path], stored: StoredCode | None) -> None:
        self._folders, self._stored = [str(folder) for folder in folders], stored
        self._own_places = [*self._folders, *installed.split_path()[1]]
        self._is_trusted = trust.is_granted()
        self.sources: dict[str, Source] = {}
        """By module name, those that have been found."""
        self.reads = Reads()
        self.added_places: list[str] = []
        """What its modules have added to `sys.path`."""
        self.callers: Mapping[str, ModuleType] = {}
        """The modules that the calling program has imported for itself."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "callers": {}}

    def require_trusted(self, code: bytes, what: str) -> None:
        """Refuse what a run folder asks to run, unless the user has run it or says to."""
        if self._stored:
            trust.require_trusted(code, what, self._stored.folder, self._is_trusted)
        else:
            trust.remember(code)

    def sources_of(self, names: Iterable[str]) -> dict[str, Source]:
        """The named modules that are the user's, and all of those that they import, by path."""
        found: dict[str, Source] = {}
        waiting = list(names)
        while waiting:
            for spec in self._specs_on_the_way_to(waiting.pop()):
                is_package = spec.submodule_search_locations is not None
                path = _relative_path(spec.name, is_package)
                if isinstance(spec.loader, _Loader) and path not in found:
                    found[path] = self.sources[spec.name]
                    waiting += syntax.imported_names(found[path].content, path.split("/")[:-1])
        return dict(sorted(found.items()))

    def _specs_on_the_way_to(self, name: str) -> Iterable[ModuleSpec]:
        parts, search = name.split("."), None
        for depth in range(1, len(parts) + 1):
            spec = self.find_spec(".".join(parts[:depth]), search)
            if spec is None:
                return
            yield spec
            if (search := spec.submodule_search_locations) is None:
                return

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if not top or top in (*installed.OURS, "__main__") or installed.is_library(top):
            return None
        if spec := self._stored_spec(name):
            return spec
        spec = _spec_in(name, list(self._places() if path is None else path))
        spec = spec or self._spec_from_elsewhere(name, path)
        if spec is None or not str(spec.origin).endswith(".py"):
            return spec
        if name not in self.sources:
            file = str(spec.origin)
            with listening(None):
                self._keep(name, Source(file, Path(file).read_bytes(), file))
        return self._spec(name, spec.submodule_search_locations)

    def _places(self) -> list[str]:
        stored = self._stored.sources.items() if self._stored else ()
        origins = [_root_of(source.origin, path.count("/")) for path, source in stored]
        places = [*self._folders, *self.added_places, *installed.split_path()[1], *origins]
        # Of a run folder's files, only the stored modules can be imported.
        return [place for place in places if not os.path.isfile(os.path.join(place, "run.json"))]

    def _spec_from_elsewhere(self, name: str, path: Any) -> ModuleSpec | None:
        """Of a package that `pip install -e` points at, or a file that the caller has loaded."""
        finders: list[Any] = [each for each in sys.meta_path if "editable" in repr(each).lower()]
        specs = [finder.find_spec(name, path) for finder in finders]
        if file := getattr(self.callers.get(name), "__file__", None):
            specs.append(spec_from_file_location(name, file) if os.path.isfile(file) else None)
        return next(filter(None, specs), None)

    def _stored_spec(self, name: str) -> ModuleSpec | None:
        stored = self._stored.sources if self._stored else {}
        for is_package in (True, False):
            if source := stored.get(_relative_path(name, is_package)):
                if name not in self.sources:
                    self._keep(name, source)
                return self._spec(name, [os.path.dirname(source.origin)] if is_package else None)
        folder = name.replace(".", "/") + "/"
        if not any(path.startswith(folder) for path in stored):
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [os.path.join(each, folder) for each in self._places()]
        return spec

    def _keep(self, name: str, source: Source) -> None:
        is_stored = self._stored is not None and source in self._stored.sources.values()
        depth = name.count(".") + source.path.endswith("__init__.py")
        if not is_stored and _root_of(source.path, depth) in self._own_places:
            trust.remember(source.content)
        else:
            self.require_trusted(source.content, source.path)
        self.sources[name] = source
        beside = [Path(), Path(source.origin).parent]
        self.reads.note_named(syntax.texts_to_read(source.content), beside)

    def _spec(self, name: str, search: Sequence[str] | None) -> ModuleSpec:
        spec = ModuleSpec(name, _Loader(name, self), origin=self.sources[name].origin)
        spec.has_location = True
        spec.submodule_search_locations = None if search is None else list(search)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, finder: Finder) -> None:
        self._finder, self._source = finder, finder.sources[name]
        super().__init__(name, self._source.origin)

    def get_code(self, fullname: str) -> CodeType:
        """Compile the source itself: cached bytecode may be stale, or somebody else's."""
        return compile(self._source.content, self._source.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        finder = self._finder
        require_unpatched(finder.callers.get(self.name), self._source.path, self._source.content)
        finder.reads.note_module(self._source.path, self._source.content)
        code = tuple(source.content for source in finder.sources_of([self.name]).values())
        _load_torch_for(self._source)
        try:
            with following(0):
                super().exec_module(module)
        except Exception as error:
            # Some libraries let a module register a name only once in a process.
            earlier = _last_run.get(code) or finder.callers.get(self.name)
            if earlier is None or not _REGISTERED_TWICE.search(str(error)):
                raise
            vars(module).update(vars(earlier))
        _last_run[code] = module


def _relative_path(name: str, is_package: bool) -> str:
    return name.replace(".", "/") + ("/__init__.py" if is_package else ".py")


def _root_of(file: str, depth: int) -> str:
    """The folder that holds the top package of a file which is so many packages deep."""
    return os.path.normpath(os.path.join(os.path.dirname(file), *[os.pardir] * depth))


def _spec_in(name: str, places: Sequence[str]) -> ModuleSpec | None:
    """As Python's own finder, but a folder without `__init__.py` keeps to these places."""
    folders = []
    for finder in filter(None, map(pkgutil.get_importer, places)):
        spec = finder.find_spec(name)
        if spec and spec.loader:
            return spec
        folders += list(spec.submodule_search_locations or ()) if spec else []
    is_a_librarys = "." not in name and PathFinder.find_spec(name, installed.split_path()[0])
    if not folders or is_a_librarys:
        return None
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    return spec


def _load_torch_for(source: Source) -> None:
    """PyTorch's generator can only be seeded if it is loaded before the code that draws from it."""
    names = syntax.imported_names(source.content, [])
    if any(name.partition(".")[0] == "torch" for name in names) and find_spec("torch"):
        import_module("torch")
