"""The settings that come with the name of an `attack.method`.

They count as if written where the method is named: over the files below, and beneath what is
given beside the name, or above it.
"""

from __future__ import annotations

import json
import math
from functools import reduce
from typing import Any, Dict, Mapping, Sequence

from fedcaffe.config import feed
from fedcaffe.config.from_python import plain
from fedcaffe.config.overrides import flattened, laid_over, nested
from fedcaffe.methods.attacks.adversaries import ADVERSARIES
from fedcaffe.methods.attacks.base import Adversary
from fedcaffe.nets.prototxt import NetFile
from layers.data.batches import DataSettings
from layers.loading.plugins import load_class
from layers.loading.settings import InputError

Level = Dict[str, Any]
"""The settings of one file, or the overrides."""

_POISON = "layers.poison."
_BATCH = 64


def merged(levels: Sequence[Level]) -> Level:
    return reduce(laid_over, levels, {})


def with_method_defaults(levels: Sequence[Level], net: NetFile) -> tuple[Level, list[str]]:
    """The levels, lowest first, merged, and a notice of what the method has set."""
    given = merged(levels)
    name, place = _where_named(levels)
    # Beside another method's name, the switch was about that one.
    general = [level for level in levels if _name_in(level) in (None, name)]
    is_wanted = _attack(merged(general)).get("defaults", True) is not False
    method = _class_named(name)
    if method is None or not is_wanted:
        return given, []
    defaults = dict(method.defaults)
    if _attack(given).get("shots", "single") == "single":
        defaults.update(method.single_shot_defaults)
    defaults = _fitted(plain(defaults), net, given)
    values = merged([*levels[:place], nested(defaults), *levels[place:]])
    above = flattened(merged(levels[place:]))
    kept = [key for key in defaults if not any(f"{own}.".startswith(f"{key}.") for own in above)]
    listed = ", ".join(f"{key}={json.dumps(defaults[key])}" for key in kept)
    return values, [f"attack.method {name} sets {listed}"] * bool(kept)


def _attack(level: Level) -> Mapping[str, Any]:
    attack = level.get("attack")
    return attack if isinstance(attack, dict) else {}


def _name_in(level: Level) -> Any:
    method = _attack(level).get("method")
    return method.get("name") if isinstance(method, dict) else method


def _where_named(levels: Sequence[Level]) -> tuple[str, int]:
    """The method's name, and the level since which it has been that."""
    name, place = "", 0
    for index, level in enumerate(levels):
        named = _name_in(level)
        if isinstance(named, str) and named != name:
            name, place = named, index
    return name, place


def _class_named(name: str) -> type[Adversary] | None:
    """The class, or None for a bad name, which validation reports with its place."""
    if ":" not in name:
        return ADVERSARIES.get(name)
    try:
        found = load_class(*name.split(":", 1))
    except InputError:
        return None
    return found if issubclass(found, Adversary) else None


def _fitted(defaults: Mapping[str, Any], net: NetFile, given: Level) -> dict[str, Any]:
    """With the name of this net's poison layer, and for its batch size."""
    layers = (layer for layer in net.message.layer if feed.is_ours(layer, feed.POISON))
    name = next((layer.name for layer in layers if feed.trains(layer)), None)
    fitted = {}
    for key, value in defaults.items():
        if key == f"{_POISON}per_batch":
            value = math.ceil(value * _batch_size(net, given) / _BATCH)
        if not key.startswith(_POISON):
            fitted[key] = value
        elif name is not None:  # Without a poison layer, a later check refuses the attackers.
            fitted[f"layers.{name}.{key[len(_POISON) :]}"] = value
    return fitted


def _batch_size(net: NetFile, given: Level) -> int:
    size: Any = DataSettings().batch_size
    for index, layer in enumerate(net.message.layer):
        if feed.is_ours(layer, feed.DATA) and feed.trains(layer):
            size = feed.read_param_str(layer, net.where(index)).get("batch_size", size)
            size = flattened(given).get(f"layers.{layer.name}.batch_size", size)
    return int(size) if str(size).isdecimal() else _BATCH
