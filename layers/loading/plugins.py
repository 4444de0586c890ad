"""Choosing a class by name: one of ours, or a user's as `module:Class`."""

from __future__ import annotations

import importlib
import traceback
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from layers.draws import following
from layers.loading import python_objects
from layers.loading.settings import InputError, Settings, suggest
from layers.user_code.installed import OURS
from layers.user_code.study import active_code


class Choice(Settings):
    """Settings that carry behaviour. Fields declared on a subclass are its options."""

    name: str = ""


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("fedcaffe", "layers")


def is_built_in(choice: Choice) -> bool:
    return is_ours(type(choice))


def overrides(choice: Choice, base: type, *methods: str) -> bool:
    """Whether it has its own version of any of them."""
    return any(getattr(type(choice), name) is not getattr(base, name) for name in methods)


class PluginError(InputError, TypeError):
    """A plug-in broke one of its rules."""


class Call:
    """One call of a plug-in's method."""

    def __init__(self, plugin: Choice, method: str) -> None:
        kind = type(plugin)
        self.name = f"{kind.__module__}:{kind.__name__}.{method}"

    def require(self, condition: Any, rule: str) -> None:
        if not condition:
            raise PluginError(f"{self.name} {rule}")

    def numbers(self, returned: Any, what: str, *shapes: tuple[int, ...]) -> np.ndarray:
        """`returned` as an array, if it is real numbers in one of the shapes."""
        try:
            values = np.asarray(returned)
        except (ValueError, TypeError, RuntimeError) as error:
            raise PluginError(f"{self.name} must return {what} as an array ({error})") from error
        found = "None" if returned is None else f"values of type {values.dtype}"
        self.require(values.dtype.kind in "iuf", f"must return {what} as numbers, not {found}")
        if shapes and values.shape not in shapes:
            self.require(False, f"must return {what} of shape {shapes[0]}, not {values.shape}")
        return values


@contextmanager
def calling(plugin: Choice, method: str) -> Iterator[Call]:
    """Name the plug-in in whatever leaves it. Its own exceptions keep their type."""
    call = Call(plugin, method)
    try:
        yield call
    except SystemExit as error:
        problem = f"called sys.exit({error.code!r}), and must return or raise instead"
        raise PluginError(f"{call.name} {problem}") from error
    except Exception as error:
        if not (isinstance(error, InputError) or blame(error)):
            note = f"{call.name} {raised(error)}"
            vars(error)["plugin_note"] = note
            vars(error).setdefault("__notes__", []).append(note)
        raise


def raised(error: BaseException) -> str:
    """With the last place in it that is not inside PyTorch."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [each for each in frames if "-packages/torch/" not in Path(each.filename).as_posix()]
    frame = (outside or frames)[-1]
    return f"raised {error!r} ({frame.filename}, line {frame.lineno})"


def blame(error: BaseException) -> str | None:
    """Which plug-in raised this, if one did."""
    return vars(error).get("plugin_note")


def choose(given: Any, base: type[Choice], built_in: Mapping[str, type[Choice]]) -> Any:
    """Turn `name` or `{name: ..., option: ...}` into an instance. The first built-in is default."""
    if isinstance(given, base):
        return given
    if not isinstance(given, (str, dict)):
        raise ValueError(f"expected a name, or a name with options, not {given!r:.60}")
    options = {"name": given} if isinstance(given, str) else dict(given)
    name = str(options.setdefault("name", next(iter(built_in))))
    if name in built_in:
        return built_in[name].model_validate(options)
    if ":" not in name:
        raise ValueError(f"unknown name '{name}'{suggest(name, built_in)}")
    found = load_class(*name.split(":", 1))
    if not issubclass(found, base):
        raise ValueError(f"{name} must subclass {base.__name__}")
    if found.__abstractmethods__:
        raise ValueError(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}")
    try:
        with following(0):  # Every process must make the same instance.
            return found.model_validate(options)
    except (TypeError, SystemExit) as error:
        problem = (
            f"making {name} raised {error!r}; declare its settings as fields, without __init__"
        )
        raise ValueError(problem) from error


def load_class(module_name: str, class_name: str) -> Any:
    return _member(module_name, class_name, lambda value: isinstance(value, type))


def load_callable(name: str) -> Any:
    """Find a callable. `name` is `module:callable`, or what `python_objects.name_of` gave."""
    module_name, _, member = name.partition(":")
    code = active_code()
    if code and name in code.functions:
        return code.functions[name]
    return (
        python_objects.find(name)
        if python_objects.is_handed(name)
        else _member(module_name, member, callable)
    )


def _member(module_name: str, name: str, suits: Callable[[Any], bool]) -> Any:
    if python_objects.is_handed(module_name):
        raise InputError(f"{name} is no class of the kind that this setting takes")
    code = active_code()
    if code and module_name.partition(".")[0] not in OURS:
        code.admit(f"{module_name}:{name}")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module_name:
            folders = code.folders if code else ()
            nearby = [file.stem for folder in folders for file in folder.glob("*.py")]
            hint = suggest(module_name, ["layers", *nearby])
            raise InputError(f"no module '{module_name}'{hint}") from error
        if isinstance(error, InputError):
            raise
        raise InputError(f"importing '{module_name}' raised {error!r}") from error
    found = getattr(module, name, None)
    if not suits(found):
        others = [other for other, value in vars(module).items() if suits(value)]
        raise InputError(f"'{module_name}' has no '{name}'{suggest(name, others)}")
    return found
