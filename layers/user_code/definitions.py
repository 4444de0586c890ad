"""Finds the text of a class or a function that a script or a notebook's cell has defined."""

from __future__ import annotations

import ast
import inspect
import linecache
import symtable
import sys
import textwrap
from contextlib import suppress
from types import FunctionType
from typing import Any, Iterator

from layers.loading.settings import InputError


def functions_of(defined: Any) -> list[FunctionType]:
    """The function itself, or the methods that are written in a class's body."""
    if not isinstance(defined, type):
        return [inspect.unwrap(defined)]
    members = [getattr(each, "fget", each) for each in vars(defined).values()]
    members = [getattr(each, "__func__", each) for each in members]
    functions = [inspect.unwrap(each) for each in members if isinstance(each, FunctionType)]
    return [each for each in functions if each.__module__ == defined.__module__]


def text_of(defined: Any) -> str:
    """Its `class` or `def` statement, with any decorators."""
    codes = [function.__code__ for function in functions_of(defined)]
    files = [code.co_filename for code in codes[:1]]
    if not files:  # The script, or the latest cell that has such a class.
        script = getattr(sys.modules.get(defined.__module__), "__file__", None)
        files = [script] if script else [name for name in linecache.cache if _is_cell(name)][::-1]
    for file in files:
        lines = linecache.getlines(file)
        for first, last in reversed(sorted(_places(defined.__name__, lines))):
            if not codes or first <= codes[0].co_firstlineno <= last:
                return textwrap.dedent("".join(lines[first - 1 : last])).rstrip() + "\n"
    raise InputError(
        f"the source of {defined.__name__} cannot be found, and a run must store it; define it in "
        "a file or in a notebook's cell"
    )


def _is_cell(name: str) -> bool:
    """Whether linecache holds this text for code that has no file. It then has no file's time."""
    entry: Any = linecache.cache[name]
    return len(entry) > 1 and entry[1] is None


def _places(name: str, lines: list[str]) -> Iterator[tuple[int, int]]:
    """The first and the last line of each statement that defines this name."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and node.name == name:
                first = min(each.lineno for each in [node, *node.decorator_list])
                yield first, node.end_lineno or first


def values_used_by(defined: Any, text: str) -> dict[str, Any]:
    """By name, what its text takes from around it."""
    functions = functions_of(defined)
    home = getattr(sys.modules.get(defined.__module__), "__dict__", {})
    around = dict(functions[0].__globals__ if functions else home)
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        with suppress(ValueError):  # A variable that has no value yet.
            around.update({name: cell.cell_contents for name, cell in cells})
    around[defined.__name__] = defined
    around.update({base.__name__: base for base in getattr(defined, "__bases__", ())})
    names = sorted(set(_outer_names(symtable.symtable(text, defined.__name__, "exec"))))
    return {name: around[name] for name in names if name in around}


def _outer_names(scope: symtable.SymbolTable) -> Iterator[str]:
    for symbol in scope.get_symbols():
        # A class's body may read an outer name, and then set its own of the same name.
        may_be_outer = symbol.is_global() or scope.get_type() != "function"
        if symbol.is_referenced() and may_be_outer:
            yield symbol.get_name()
    for inner in scope.get_children():
        yield from _outer_names(inner)
