"""What a user asks to have ranked, and the table that has those methods in it."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from fedcaffe.config.from_python import plain
from fedcaffe.config.overrides import as_flags, flattened, nested
from fedcaffe.launch.sweeps.grid import AXES, Cell, Grid, value_label
from fedcaffe.nets.spec import require
from fedcaffe.ranking.results import Result
from fedcaffe.ranking.standings import Standings
from fedcaffe.ranking.table import RankingTable

# Who attacks, when, and with what aim are the table's to say.
_OWN_SETTINGS = {
    "defence": r"defence\.(?!name$).*|clip|noise|(client|repair)(\..*)?",
    "attack": (
        r"attack\.method\.(?!name$).*"
        r"|attack\.(defaults|whole_trigger|rate|epochs|rate_drops|momentum_drops|extra_data)"
        r"|(attack\.(training|sending)|layers\.[^.]+\.(trigger|per_batch))(\..*)?"
    ),
}


class Joined(NamedTuple):
    """A table with the user's methods in it."""

    table: RankingTable
    own: dict[str, list[str]]
    """Their labels there, by axis. An attack's include that of its floor."""
    options: Mapping[str, Mapping[str, Any]]
    """The settings that each of them was given, by label."""

    @property
    def labels(self) -> list[str]:
        return [label for labels in self.own.values() for label in labels]

    @property
    def axis(self) -> str:
        """That along which their results are kept."""
        return "defence" if self.own["defence"] else "attack"

    def is_asked_for(self, cell: Cell) -> bool:
        chosen = (self.own[axis] for axis in AXES)
        return all(label in own or not own for label, own in zip(cell.labels, chosen))


class Varied(NamedTuple):
    """The part of a table that an ablation runs, under one value."""

    joined: Joined
    defences: list[str]
    """The user's, and the baselines."""
    attacks: list[str]
    controls: list[str]
    """They meet no attack, and show how much there is to learn."""

    def is_asked_for(self, cell: Cell) -> bool:
        defence, attack = cell.labels
        is_unattacked = self.joined.table.attacks[attack].kind == "none"
        is_control = defence in self.controls and is_unattacked
        return is_control or (defence in self.defences and attack in self.attacks)

    def standings(self, results: list[Result]) -> Standings:
        whole = self.joined.table.standings(results, self.joined.own["defence"])
        return whole.only(list(dict.fromkeys(self.defences + self.controls)), self.attacks)


@dataclass(frozen=True)
class Request:
    methods: Mapping[str, Mapping[str, Any]]
    """By axis and then by label, as plain settings."""
    settings: Mapping[str, Any]
    names: Mapping[str, str]
    """What the user calls some of them, by label."""

    @classmethod
    def of(
        cls,
        defence: Any,
        attack: Any,
        name: str | Sequence[str] | None,
        settings: Mapping[str, Any],
    ) -> Request:
        methods = {"defence": labelled(defence), "attack": labelled(attack)}
        names = [name] if isinstance(name, str) else list(name or ())
        named = methods["defence"] or methods["attack"]
        require(
            len(names) in (0, len(named)),
            f"--name is given {len(names)} times; give one for each --defence, or each --attack",
        )
        is_usable = all(each.strip() and each.isprintable() for each in names)
        require(
            is_usable and len(set(names)) == len(names), "--name takes one line, each different"
        )
        request = cls(methods, plain(settings), dict(zip(named, names)))
        for key in flattened(nested(request.settings)):
            require(
                request.axis_of(key),
                f"--set {key}: only the settings of a --defence or an --attack can change, or the "
                "results would not compare; give --vary, or edit a copy of the table's file",
            )
        return request

    def axis_of(self, key: str) -> str | None:
        """The axis of the user's methods that this setting belongs to, if it does to any."""
        given = (axis for axis in AXES if self.methods[axis])
        return next((axis for axis in given if re.fullmatch(_OWN_SETTINGS[axis], key)), None)

    def joining(self, table: RankingTable) -> Joined:
        own: dict[str, list[str]] = {axis: [] for axis in AXES}
        options: dict[str, Mapping[str, Any]] = {}
        flat = flattened(nested(self.settings))
        for axis in AXES:
            settings = {key: value for key, value in flat.items() if self.axis_of(key) == axis}
            for name, method in self.methods[axis].items():
                table, label = table.adding(axis, name, method, settings)
                own[axis].append(label)
                options[label] = settings
                if name in self.names:
                    table = _named(table, axis, label, self.names[name])
        for label in [] if own["defence"] else list(own["attack"]):
            table, floor = table.with_floor_of(label)
            if floor:
                own["attack"].append(floor)
                options[floor] = options[label]
        return Joined(table, own, options)

    def varied(
        self, table: RankingTable, key: str, values: Sequence[Any], baselines: Mapping[str, Any]
    ) -> dict[str, Varied]:
        """For each value, a table of the user's defences and the baselines alone."""
        require(self.methods["defence"], "--vary needs a --defence")
        require(key != "seed", "--vary seed: give seeds with --seeds")
        require(key not in flattened(nested(self.settings)), f"--vary {key}: --set gives it too")
        require(
            self.axis_of(key) or key.partition(".")[0] != "defence",
            f"--vary {key}: give each defence with --defence",
        )
        tables = {}
        for value in values:
            require(value_label(value) not in tables, f"--vary {key}: lists a value twice")
            if self.axis_of(key):
                joined = replace(self, settings={**self.settings, key: value}).joining(table)
            else:
                joined = self.joining(table.under(key, value))
            tables[value_label(value)] = _beside(joined, baselines, table.controls)
        return tables

    def command(self, grid: Grid, flags: Sequence[tuple[str, str | None]]) -> str:
        words = ["fedcaffe", "rank", grid.name if grid.is_shipped else str(grid.path)]
        words += ["--seeds", *map(str, grid.file.seeds)]
        given = [(axis, value_label(each)) for axis in AXES for each in self.methods[axis].values()]
        for flag, value in [*given, *(("name", name) for name in self.names.values()), *flags]:
            words += [f"--{flag}", value] if value else []
        return shlex.join(words + as_flags(self.settings))


def _named(table: RankingTable, axis: str, label: str, name: str) -> RankingTable:
    others = [each for each in table.labels(axis) if each != label]
    is_free = name not in [*others, *map(table.name, others)]
    require(is_free, f"--name {name}: the table has another {axis} of that name")
    return table.naming(label, name)


def values_of(key: str, given: Any) -> list[Any]:
    """The values of a setting that is varied, as a file would have them."""
    values = given.tolist() if isinstance(given, np.ndarray) else given
    is_list = isinstance(values, (list, tuple, range)) and len(values) > 0
    require(is_list, f"--vary {key}: give a list of values, as in {key}=[0.2,0.9]")
    return list(plain({key: list(values)})[key])


def _beside(joined: Joined, baselines: Mapping[str, Any], controls: list[str]) -> Varied:
    table, defences = joined.table, list(joined.own["defence"])
    for name, method in (baselines or labelled(table.labels("defence")[0])).items():
        table, label = table.adding("defence", name, method, {})
        defences.append(label)
    chosen = joined.own["attack"] or [a for a, each in table.attacks.items() if each.does_harm]
    attacks = [a for a, each in table.attacks.items() if a in chosen or each.kind == "none"]
    narrowed = joined._replace(table=table.only(defences + controls, attacks))
    return Varied(narrowed, defences, attacks, controls)


def labelled(given: Any) -> dict[str, Any]:
    """Some methods, as plain settings under their labels."""
    if not given:
        return {}
    if isinstance(given, Mapping) and "name" not in given:
        return plain(given)
    method = plain({"method": given})["method"]
    return {label_of(method): method}


def label_of(method: Any) -> str:
    """What a table calls a method that is given as plain settings."""
    if isinstance(method, list):
        return " then ".join(map(label_of, method))
    options = dict(method) if isinstance(method, dict) else {"name": method}
    name = re.sub(r"^notebook_\w+:", "", str(options.pop("name", "")))
    listed = ", ".join(f"{key}={json.dumps(value)}" for key, value in options.items())
    return f"{name}({listed})" if listed else name
