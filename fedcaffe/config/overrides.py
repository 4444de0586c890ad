"""Lays settings over each other, and over prototxt messages."""

from __future__ import annotations

import json
from typing import Any, Collection, Iterable, Mapping

from google.protobuf import json_format

from fedcaffe.nets.schema import Message, is_repeated
from layers.loading.settings import InputError, suggest
from layers.loading.yaml_text import MAX_NESTING, parse_yaml

_DEFAULT_NAMES = {
    "defence": "mean",
    "sending": "plain",
    "training": "distance",
    "trigger": "pixels",
    "partition": "dirichlet",
    "method": "configured",
    "server_optimizer": "sgd",
    "rate_schedule": "constant",
    "client": "sgd",
    "repair": "fine_tune",
    "model": None,
}
_NAMED_AFTER_ITS_OPTIONS = ("model",)
"""Choices whose bare name keeps the options that came before it."""
_IN_ORDER = ("defence",)
"""Lists of choices that an option without its entry's number must not replace."""
_RIVALS = {"attack": ("attackers", "share")}
"""By setting, the keys in it of which each takes the place of the others."""
_WHOLE_OPTIONS = {"pixels": "parts"}
"""By a choice's name, the option that takes the place of all its others."""
# Each of these settings would hide a change to those listed beside it.
_OVERRIDING = {
    "attack.per_round": ("attack.share", "attack.attackers"),
    "attack.rounds": ("attack.shots", "attack.start", "attack.interval"),
    "cohort_ids": ("cohort",),
}


def parse_assignments(assignments: Iterable[str], flag: str = "--set") -> dict[str, Any]:
    """`dotted.key=value` flags as a mapping. Values are YAML."""
    parsed = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"{flag} {assignment}: expected dotted.key=value")
        parsed[key.strip()] = parse_yaml(value, f"{flag} {key}")
    return parsed


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """The words from which `parse_assignments` gives these settings again."""
    words = []
    for key, value in settings.items():
        words += ["--set", f"{key}={json.dumps(value, default=str)}"]
    return words


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested mappings."""
    result: dict[str, Any] = {}
    for key, value in dotted.items():
        steps = str(key).split(".")
        if len(steps) > MAX_NESTING:
            raise InputError(f"{key:.60}: nested more than {MAX_NESTING} deep")
        for step in reversed(steps):
            value = {step: value}
        result = merge(result, value, partial=True)
    return result


def merge(base: Mapping[str, Any], over: Mapping[str, Any], partial: bool = False) -> Any:
    """Lay settings over others. A new `name` drops the old one's options.

    A `partial` base may still be waiting for its names.
    """
    merged = dict(base)
    for key, new in over.items():
        old: Any = merged.get(key)
        if key in _NAMED_AFTER_ITS_OPTIONS and isinstance(new, str):
            new = {"name": new}
        if not isinstance(new, dict):
            merged[key] = new
        elif key in _DEFAULT_NAMES and isinstance(old, list) and _are_numbers(new):
            merged[key] = _with_entries(key, old, new)
        else:
            inherited = _inherited(key, old, new, partial)
            merged[key] = merge(inherited, new, partial) if isinstance(inherited, dict) else new
    return merged


def _are_numbers(keys: Collection[Any]) -> bool:
    return bool(keys) and all(str(key).isdecimal() for key in keys)


def _inherited(key: str, old: Any, new: Mapping[str, Any], partial: bool) -> Any:
    """What is left of a setting's old value, beneath a new mapping."""
    if key in _DEFAULT_NAMES:
        old = _inherited_options(key, old, new, partial)
    rivals = _RIVALS.get(key, ())
    if isinstance(old, dict) and any(new.get(name) is not None for name in rivals):
        return {name: value for name, value in old.items() if name not in rivals}
    return old


def _inherited_options(key: str, old: Any, new: Mapping[str, Any], partial: bool) -> Any:
    """A choice's old name and options, unless the new mapping makes another choice."""
    if isinstance(old, list) and len(old) > 1 and "name" not in new and key in _IN_ORDER:
        raise InputError(f"{key} is a list; say which entry, as in {key}.0.{next(iter(new), '')}")
    old = old[0] if isinstance(old, list) and len(old) == 1 else old
    old = {"name": old} if isinstance(old, str) else old
    if not isinstance(old, dict):
        return None
    name = old.get("name", None if partial else _DEFAULT_NAMES[key])
    is_renamed = name is not None and new.get("name", name) != name
    starts_afresh = name in _WHOLE_OPTIONS and new.get(_WHOLE_OPTIONS[name])
    return None if is_renamed or starts_afresh else old


def _with_entries(key: str, listed: list[Any], changes: Mapping[str, Any]) -> list[Any]:
    """A list of choices, with changes to the entries of these numbers."""
    entries = list(listed)
    for number, change in changes.items():
        if int(number) >= len(entries):
            raise InputError(f"{key}.{number}: the list has entries 0 to {len(entries) - 1}")
        entries[int(number)] = merge({key: entries[int(number)]}, {key: change})[key]
    return entries


def laid_over(base: Mapping[str, Any], level: Mapping[str, Any], partial: bool = False) -> Any:
    """Merge a later level of settings, so that nothing which it inherits makes one of them idle."""
    inherited, given = flattened(base), flattened(level)
    freed: dict[str, Any] = {}
    for key, hidden in _OVERRIDING.items():
        if inherited.get(key) and key not in given and any(map(given.get, hidden)):
            freed[key] = None
    if "attack.per_round" in freed:
        freed["attack.per_round"] = _per_round_under(given, inherited["attack.per_round"])
    return merge(merge(base, nested(freed), partial), level, partial)


def _per_round_under(given: Mapping[str, Any], inherited: Any) -> str | None:
    """What becomes of an inherited `attack.per_round`, where a later level says who attacks."""
    if given.get("attack.share"):
        return "share"
    attackers = given["attack.attackers"]
    count = len(attackers) if isinstance(attackers, list) else attackers
    if isinstance(count, int) and isinstance(inherited, int) and count > inherited:
        raise InputError(
            f"attack.attackers gives {count} attackers, of whom an inherited attack.per_round "
            f"would let {inherited} strike; set attack.per_round beside it, to null for all"
        )
    return None


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def set_fields(message: Message, values: Any, where: str) -> None:
    if not isinstance(values, dict):
        raise InputError(f"{where}: expected 'key: value' pairs, not {values!r:.60}")
    fields = message.DESCRIPTOR.fields_by_name
    for key, value in values.items():
        if key not in fields:
            raise InputError(f"{where}: unknown key '{key}'{suggest(key, fields)}")
        if fields[key].message_type and not is_repeated(message, key) and value is not None:
            set_fields(getattr(message, key), value, f"{where}.{key}")
            continue
        if is_repeated(message, key) and not isinstance(value, (list, type(None))):
            value = [value]
        try:
            json_format.ParseDict({key: value}, message)
        except (json_format.ParseError, TypeError) as error:
            raise InputError(f"{where}.{key}: cannot be {value!r:.60}") from error
