"""Tells installed libraries from a user's own modules."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import lru_cache
from importlib.machinery import ExtensionFileLoader, PathFinder
from pathlib import Path
from types import ModuleType

OURS = ("fedcaffe", "layers", "caffe")
_STANDARD = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib")})
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


@lru_cache(maxsize=None)
def holds_libraries(folder: str) -> bool:
    """Whether an installer filled this entry of `sys.path`, as `pip --target` or Nix may have."""
    path = Path(folder)
    is_standard = any(folder == root or folder.startswith(root + os.sep) for root in _STANDARD)
    if is_standard or path.suffix in (".zip", ".egg") or set(path.parts) & set(_PACKAGE_FOLDERS):
        return True
    return any(path.glob("*.dist-info"))


def split_path() -> tuple[list[str], list[str]]:
    """The entries of `sys.path` that hold libraries, and the user's own."""
    folders = [os.path.abspath(entry) for entry in sys.path]
    libraries = [folder for folder in folders if holds_libraries(folder)]
    return libraries, [folder for folder in folders if folder not in libraries]


def is_library_file(path: str) -> bool:
    return os.path.abspath(path).startswith(tuple(folder + os.sep for folder in split_path()[0]))


def is_library(top: str) -> bool:
    """Whether Python itself would import a library under this name, or has done so."""
    if top in sys.modules:
        return not is_users(top) or top not in users_loaded_modules()
    spec = PathFinder.find_spec(top)
    is_found = spec is not None and spec.origin is not None and is_library_file(spec.origin)
    return is_found or top in sys.builtin_module_names


def is_users(module_name: str | None) -> bool:
    """Whether a loaded module, or one that can no longer be found, is the user's own."""
    top = (module_name or "builtins").partition(".")[0]
    if top in OURS:
        return False
    module = sys.modules.get(top)
    return module is None or top == "__main__" or _is_outside_libraries(module)


def _is_outside_libraries(module: ModuleType) -> bool:
    # Not getattr, which makes a lazy module load.
    spec = getattr(module, "__dict__", {}).get("__spec__")
    places = [] if spec is None else list(spec.submodule_search_locations or ())
    if spec is not None and spec.has_location and not places:
        places = [spec.origin]
    return bool(places) and not any(holds_libraries(os.path.dirname(each)) for each in places)


def users_loaded_modules() -> dict[str, ModuleType]:
    """Those that can be imported anew. Compiled code cannot, so its whole package stays."""
    loaded = dict(sys.modules)
    tops = {name for name in loaded if "." not in name and loaded[name] is not None}
    tops = {name for name in tops - {"__main__"} if is_users(name)}
    found = {name: module for name, module in loaded.items() if name.partition(".")[0] in tops}
    loaders = {name: getattr(module, "__loader__", None) for name, module in found.items()}
    compiled = [name for name in found if isinstance(loaders[name], ExtensionFileLoader)]
    staying = {name.partition(".")[0] for name in compiled}
    return {name: found[name] for name in found if name.partition(".")[0] not in staying}
