"""The value that each setting had when it was first released, or that runs before it had.

A stored row's digest leaves out the settings that have these values. So a new option keeps the rows
valid, and a changed default does not. `first_defaults.json` only ever gains entries.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from layers.loading.plugins import is_ours
from layers.loading.settings import Settings

_BY_CLASS = json.loads(Path(__file__).with_suffix(".json").read_bytes())


def first_defaults(kind: type[Settings]) -> dict[str, Any]:
    """A class's first defaults, by option. A user's class has those that it inherits from ours."""
    found = {}
    for base in reversed(_our_base(kind).__mro__):
        found.update(_BY_CLASS.get(base.__name__, {}))
    own = _own_defaults(kind)
    return {key: found[key] for key in kind.model_fields if key in found and key not in own}


def _our_base(kind: type[Settings]) -> type[Settings]:
    return next(base for base in kind.__mro__ if is_ours(base) and issubclass(base, Settings))


def _own_defaults(kind: type[Settings]) -> dict[str, Any]:
    """The defaults that a user's class declares itself. Its source stands for them in a digest."""
    ours = _our_base(kind)
    inherited = {key: field.default for key, field in ours.model_fields.items()}
    fields = {key: field for key, field in kind.model_fields.items() if not field.is_required()}
    return {
        key: to_jsonable_python(field.default, fallback=repr)
        for key, field in fields.items()
        if kind is not ours and (key not in inherited or inherited[key] != field.default)
    }


def changed_values(settings: Settings) -> dict[str, Any]:
    """The settings as plain values, without those that equal their first defaults."""
    kind = type(settings)
    defaults = {"name": "", **first_defaults(kind), **_own_defaults(kind)}
    changed = {}
    for key, dumped in settings.model_dump(mode="json").items():
        value = _changed_inside(getattr(settings, key, None), dumped)
        if key not in defaults or value != defaults[key]:
            changed[key] = value
    return changed


def _changed_inside(value: Any, dumped: Any) -> Any:
    if isinstance(value, Settings):
        return changed_values(value)
    if isinstance(value, list):
        return [_changed_inside(*pair) for pair in zip(value, dumped)]
    return dumped
