"""Writes a class from a notebook or a script out as a module, with all that it uses.

From then on it is a file of the user's like any other: workers import it, and a run stores it.
"""

from __future__ import annotations

import ast
import base64
import hashlib
import inspect
import re
import sys
import tempfile
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from layers.loading import python_objects
from layers.loading.settings import InputError
from layers.user_code.definitions import functions_of, text_of, values_used_by

_PLAIN = (bool, int, float, str, bytes, type(None))
_scratch: list[tempfile.TemporaryDirectory[str]] = []


def folders() -> list[Path]:
    """Where this process has written such modules."""
    return [Path(each.name) for each in _scratch]


def import_name(given: Any) -> str | None:
    """`module:member`, if importing that gives it."""
    module_name, member = getattr(given, "__module__", ""), getattr(given, "__name__", "")
    if module_name == "__main__" or not isinstance(member, str):
        return None
    module = sys.modules.get(module_name)
    has_file = getattr(module, "__spec__", None) or getattr(module, "__file__", None)
    return (
        f"{module_name}:{member}" if has_file and getattr(module, member, None) is given else None
    )


def written_out(kind: type) -> str:
    """The `module:Class` of a new module. The same source always gets the same name."""
    module = _Module()
    module.add(kind.__name__, kind)
    text = module.text()
    name = f"notebook_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    module.require_faithful(name)
    if not _scratch:
        _scratch.append(tempfile.TemporaryDirectory(prefix="fedcaffe-"))
    (folders()[0] / f"{name}.py").write_bytes(text.encode())
    return f"{name}:{kind.__name__}"


class _Module:
    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._statements: list[str] = []
        self._defined: list[Any] = []

    def text(self) -> str:
        return "\n\n".join(["".join(sorted(self._imports)), *self._statements]).lstrip()

    def add(self, name: str, value: Any) -> None:
        """Give a name its value, after everything that the value needs."""
        if name in self._values:
            if self._values[name] is not value:
                raise InputError(
                    f"two different things in your code are both named {name}; run their cells "
                    "again, or rename one"
                )
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            alias = "" if name == value.__name__ else f" as {name}"
            self._imports.add(f"import {value.__name__}{alias}\n")
        elif place := import_name(value):
            module, _, member = place.partition(":")
            alias = "" if name == member else f" as {name}"
            self._imports.add(f"from {module} import {member}{alias}\n")
        elif not _has_statement(value):
            self._statements.append(f"{name} = {self._expression(name, value)}\n")
        elif name != value.__name__:
            self.add(value.__name__, value)
            self._statements.append(f"{name} = {value.__name__}\n")
        else:
            self._define(value)

    def _define(self, defined: Any) -> None:
        text = text_of(defined)
        for name, value in values_used_by(defined, text).items():
            self.add(name, value)
            if isinstance(value, ModuleType):
                self._add_submodules(name, value, text)
        self._statements.append(text)
        self._defined.append(defined)

    def _add_submodules(self, name: str, module: ModuleType, text: str) -> None:
        """As `import scipy.stats` has made `scipy.stats` usable."""
        for path in re.findall(rf"\b{name}((?:\.\w+)+)", text):
            dotted = module.__name__
            for part in path.split(".")[1:]:
                dotted += f".{part}"
                if dotted in sys.modules and name == module.__name__:
                    self._imports.add(f"import {dotted}\n")

    def _expression(self, name: str, value: Any) -> str:
        if _is_literal(value):
            return repr(value)
        try:
            content = base64.b64encode(python_objects.dumps(value)).decode()
        except Exception as error:
            raise InputError(
                f"your code uses {name}, which cannot be copied ({error!r})"
            ) from error
        self._imports.update(["import base64\n", "import pickle\n"])
        return f'pickle.loads(base64.b64decode("{content}"))  # {type(value).__name__}'

    def require_faithful(self, module_name: str) -> None:
        """Refuse a definition that is no longer what its text gives."""
        module = sys.modules[module_name] = ModuleType(module_name)
        try:
            exec(compile(self.text(), f"<{module_name}>", "exec", dont_inherit=True), vars(module))
        except Exception as error:
            problem = f"{self._defined[-1].__name__} cannot be defined apart from its program"
            raise InputError(f"{problem} ({error!r}); give such a value as an option") from error
        finally:
            del sys.modules[module_name]
        for defined in self._defined:
            if _traits(defined) != _traits(getattr(module, defined.__name__)):
                raise InputError(
                    f"{defined.__name__} has changed since it was defined, or its source has; "
                    "define it again, and give options as arguments"
                )


def _has_statement(value: Any) -> bool:
    if isinstance(value, type):
        return True
    is_function = callable(value) and isinstance(inspect.unwrap(value), FunctionType)
    return is_function and not inspect.ismethod(value) and value.__name__ != "<lambda>"


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    if type(value) is dict:
        return all(map(_is_literal, value.items()))
    if type(value) is float and repr(value) in ("nan", "inf", "-inf"):
        return False
    return type(value) in _PLAIN and ast.literal_eval(repr(value)) == value


def _traits(defined: Any) -> list[Any]:
    """What shows whether two definitions do the same: their names, numbers and defaults."""
    traits: list[Any] = []
    for function in functions_of(defined):
        code = function.__code__
        numbers = {each for each in code.co_consts if isinstance(each, (int, float))}
        defaults = list(filter(_is_literal, function.__defaults__ or ()))
        traits.append((function.__name__, {*code.co_names, *code.co_freevars}, numbers, defaults))
    if isinstance(defined, type):
        fields = getattr(defined, "model_fields", {})
        values = {**vars(defined), **{key: field.default for key, field in fields.items()}}
        traits.append({k: v for k, v in values.items() if k[0] != "_" and _is_literal(v)})
    return traits
