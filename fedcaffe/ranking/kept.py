"""A user's own finished cells, kept so that none runs twice and variants rank side by side."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Optional, Sequence

from fedcaffe.config.overrides import as_flags
from fedcaffe.launch.sweeps.grid import AXES, Cell
from fedcaffe.ranking.entries import Attack
from fedcaffe.ranking.request import Joined
from fedcaffe.ranking.results import (
    Result,
    add_result,
    lock_of,
    read_results,
    run_of,
    write_results,
)
from fedcaffe.ranking.standings import Standings


class KeptResult(Result):
    axis: str
    """Whether the user's method is the defence or the attack."""
    options: Optional[str] = None
    """What `--set` gave it."""
    variant: str
    """The `entry_digest` of that method, which covers its settings and its code."""
    opponent: str
    """The same for the table's entry that it met."""
    attack_entry: str
    """The `Attack` that it is, or that it met, as JSON."""
    name: Optional[str] = None
    """What the report called the user's method."""


class KeptCells:
    """The file of a table's rankings, which lies beside their folders, such as `out`."""

    def __init__(self, joined: Joined, out: Path) -> None:
        table, axis = joined.table, joined.axis
        self._table, self._axis, self._options = table, axis, joined.options
        self._other = AXES[1 - AXES.index(axis)]
        is_shut = out.parent.is_dir() and not os.access(out.parent, os.W_OK)
        self.path = (out if is_shut else out.parent) / f"{table.grid.name}-kept.csv"

    def results(self, engine: str) -> list[Result]:
        """Those that this engine gave, so that asking for the other one runs them there."""
        kept = read_results(self.path, KeptResult)
        return [_plain(each) for each in kept if each.engine.startswith(f"{engine} ")]

    def keep(self, cell: Cell, result: Result) -> None:
        table, labels = self._table, dict(zip(AXES, cell.labels))
        settings = self._options.get(labels[self._axis], {})
        kept = KeptResult(
            **dict(result),
            axis=self._axis,
            options=" ".join(as_flags(settings)[1::2]) or None,
            variant=table.entry_digest(self._axis, labels[self._axis]),
            opponent=table.entry_digest(self._other, labels[self._other]),
            attack_entry=json.dumps(table.definitions[cell.labels].attack._asdict()),
            name=table.grid.file.names.get(labels[self._axis]),
        )
        add_result(self.path, kept)

    def rename(self, label: str, name: str) -> None:
        """Give a method's kept results the name that the user now has for it."""
        own = self._axis, self._table.entry_digest(self._axis, label)
        if self.path.is_file():
            with lock_of(self.path):
                kept = read_results(self.path, KeptResult)
                named = [
                    each.model_copy(update={"name": name})
                    if (each.axis, each.variant) == own
                    else each
                    for each in kept
                ]
                write_results(self.path, named, KeptResult)

    def beside(self, standings: Standings) -> Standings:
        """With the earlier variants whose opponents, data and seeds are still the table's."""
        kept = read_results(self.path, KeptResult)
        present = [run_of(each) for each in self._table.matched([*kept]).values()]
        variants: list[list[KeptResult]] = []
        for each in kept:
            is_comparable = each.axis == self._axis and each.data == self._table.checksum
            if not is_comparable or run_of(each) in present:
                continue
            own = next((results for results in variants if _belongs(each, results)), None)
            if own is None:
                variants.append([each])
            else:
                own.append(each)
        # Where a defence met an attack of the user's, the cell was kept as the defence's.
        for each in (_turned(each) for each in kept if each.axis != self._axis):
            own = next((results for results in variants if _belongs(each, results)), None)
            if own is not None and each.data == self._table.checksum:
                own.append(each)
        for results in variants:
            standings = self._with_variant(standings, results)
        return standings

    def _with_variant(self, standings: Standings, results: Sequence[KeptResult]) -> Standings:
        table, first = self._table, results[0]
        taken = standings.defences if self._axis == "defence" else list(standings.attacks)
        described = f"{getattr(first, self._axis)} {first.options or ''}".strip()
        label = _free_label(first.name or described, [*taken, *map(standings.name, taken)])
        by_run = {(each.opponent, each.seed): each for each in results}
        cells = {}
        for other in table.labels(self._other):
            keys = [
                (table.entry_digest(self._other, other), seed) for seed in table.grid.file.seeds
            ]
            names = {self._axis: label, self._other: other}
            if all(key in by_run for key in keys):
                found = [_plain(by_run[key]).model_copy(update=names) for key in keys]
                cells[names["defence"], names["attack"]] = found
        if not cells:
            return standings
        standings = replace(
            standings, cells={**standings.cells, **cells}, own=[*standings.own, label]
        )
        if self._axis == "defence":
            return replace(standings, defences=[*standings.defences, label])
        attack = Attack(**json.loads(first.attack_entry))
        return replace(standings, attacks={**standings.attacks, label: attack})


def _belongs(result: KeptResult, variant: Sequence[KeptResult]) -> bool:
    """Whether it is of the same method, which found the same in each file that both have read."""
    reads = {path: checksum for each in variant for path, checksum in each.reads.items()}
    is_alike = all(reads.get(path, checksum) == checksum for path, checksum in result.reads.items())
    return is_alike and result.variant == variant[0].variant


def _turned(kept: KeptResult) -> KeptResult:
    return kept.model_copy(update={"variant": kept.opponent, "opponent": kept.variant})


def _plain(kept: KeptResult) -> Result:
    return Result(**{name: getattr(kept, name) for name in Result.model_fields})


def _free_label(label: str, taken: Sequence[str]) -> str:
    free, number = label, 0
    while free in taken:
        number += 1
        free = f"{label}, earlier {number}"
    return free
