"""What a module's source says, without running it."""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, Iterator

_WRITES = re.compile("save|write|dump|export|^to_")


@lru_cache(maxsize=256)
def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # Importing it says what is wrong.
        return ast.Module([], [])


def imported_names(source: bytes, package: list[str]) -> Iterator[str]:
    """Every dotted name that it may import, also inside its functions."""
    for node in ast.walk(_parsed(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            base = base + (node.module.split(".") if node.module else [])
            yield from (".".join([*base, alias.name]) for alias in node.names)


def texts_to_read(source: bytes) -> set[str]:
    """Its strings, but for those inside a call that writes something."""
    tree = _parsed(source)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    writing = (call for call in calls if _WRITES.search(getattr(call.func, "attr", "")))
    return _texts(tree).difference(*map(_texts, writing))


def _texts(tree: ast.AST) -> set[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def constants(source: bytes) -> dict[str, Any]:
    """The names that it gives a literal value at its top level, and assigns nowhere else."""
    tree, found = _parsed(source), {}
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            with suppress(ValueError, TypeError):
                found[node.targets[0].id] = ast.literal_eval(node.value)
    stores = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", 0), ast.Store))
    assigned = [node.id for node in stores if isinstance(node, ast.Name)]
    return {name: value for name, value in found.items() if assigned.count(name) == 1}
