"""Keeps the modules that plug-ins build on importable where the first release had them."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NOW_IN = {"attacks": "methods", "defences": "methods", "matrix": "methods", "weights": "nets"}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        folder = _NOW_IN.get(inner.partition(".")[0])
        if package != "fedcaffe" or folder is None:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, loader_state=f"fedcaffe.{folder}.{inner}")

    def create_module(self, spec: ModuleSpec) -> None:
        """A blank one will do, as it is replaced."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
