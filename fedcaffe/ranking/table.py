"""A table: a sweep file with the axes `defence` and `attack`, and the results kept beside it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property
from typing import Any, Mapping, NamedTuple, Sequence

from fedcaffe.config.overrides import laid_over, merge, nested
from fedcaffe.config.project import Data
from fedcaffe.engines.engine import Engine
from fedcaffe.launch.sweeps.grid import AXES, Cell, Grid, value_label
from fedcaffe.nets.spec import require
from fedcaffe.ranking.entries import Attack, attack_of, is_control
from fedcaffe.ranking.names import published_name
from fedcaffe.ranking.results import Result, lock_of, read_results
from fedcaffe.ranking.standings import Standings
from fedcaffe.runs.own_files import files_read
from fedcaffe.runs.reader import Run
from fedcaffe.runs.report import summary
from fedcaffe.runs.resolved import digest, flat_settings
from fedcaffe.simulation.prepared.fitting import lacks_fixed_cohort
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from layers.loading.settings import InputError
from layers.user_code.reads import changed_files

_CHOICES = {"defence": "defence", "attack": "attack.method"}
_WHO_ATTACKS = ("attack.attackers", "attack.share")
_SUMMARIZED = ("lifespan", "outlasts_run", "attackers_stopped", "honest_wronged", "auc")


class Definition(NamedTuple):
    """What a cell is, on any seed."""

    protocol: str
    attack: Attack
    cohort: int
    is_control: bool
    is_applicable: bool
    reads: Mapping[str, str]
    """The files that its code is known to read, before it has run."""


class RankingTable:
    def __init__(self, grid: Grid, data: Data, engine: str) -> None:
        require(
            grid.is_table,
            f"{grid.path}: its grid needs `defence` and then `attack`, each with named entries",
        )
        assert grid.path
        self.grid, self.results_path = grid, grid.path.with_suffix(".csv")
        self.cells = grid.cells()
        self.data, self._engine = data, engine

    def labels(self, axis: str) -> list[str]:
        return list(self._entries(axis))

    def _entries(self, axis: str) -> dict[str, Any]:
        return {value_label(label): each for label, each in self.grid.file.grid[axis].items()}

    def _with(self, **changes: Any) -> RankingTable:
        grid = replace(self.grid, file=self.grid.file.model_copy(update=changes))
        return RankingTable(grid, self.data, self._engine)

    def _with_entry(self, axis: str, label: str, settings: Mapping[str, Any]) -> RankingTable:
        entries = {**self._entries(axis), label: settings}
        return self._with(grid={**self.grid.file.grid, axis: entries})

    def adding(
        self, axis: str, name: str, method: Any, settings: Mapping[str, Any]
    ) -> tuple[RankingTable, str]:
        """The table with a method in it, and its label there. It may be an entry's `name`."""
        entries = self._entries(axis)
        is_listed = method in list(entries)
        if is_listed and not settings and name == method:
            return self, name
        label = f"{name}, changed" if name in entries else name
        given = nested(entries[method] if is_listed else {_CHOICES[axis]: method})
        table = self._with_entry(axis, label, merge(given, nested(settings), partial=True))
        if name in entries:
            table = table.naming(label, f"{self.name(name)} (changed)")
        if axis == "attack":
            require(
                table.attacks[label].kind != "none",
                f"{self.grid.path}: gives {name} no attackers; say who attacks under `set`",
            )
        return table, label

    def with_floor_of(self, label: str) -> tuple[RankingTable, str | None]:
        """The table with an entry for this attack's floor, and its label, if it lacked one."""
        attack, standings = self.attacks[label], Standings((), self.attacks, {})
        if attack.kind != "backdoor" or not attack.learns_trigger or standings.floor_of(label):
            return self, None
        floor, honest = f"{label}, floor", {"attack": {"sending": "honest"}}
        settings = merge(nested(self._entries("attack")[label]), honest, partial=True)
        return self._with_entry("attack", floor, settings).naming(floor, self.name(label)), floor

    def name(self, label: str) -> str:
        return self.grid.file.names.get(label) or published_name(label)

    def naming(self, label: str, name: str) -> RankingTable:
        return self._with(names={**self.grid.file.names, label: name})

    def only(self, defences: Sequence[str], attacks: Sequence[str]) -> RankingTable:
        """The table of these entries, and of the first ones, by which others are told apart."""
        grid = {}
        for axis, chosen in zip(AXES, (defences, attacks)):
            entries = self._entries(axis)
            grid[axis] = {each: entries[each] for each in [next(iter(entries)), *chosen]}
        names = self.grid.file.names.items()
        return self._with(grid=grid, names={k: v for k, v in names if k in (*defences, *attacks)})

    def under(self, key: str, value: Any) -> RankingTable:
        """The table with a setting in every cell. An entry without attackers gains none."""
        if key not in _WHO_ATTACKS:
            grid = replace(self.grid, overrides={key: value})
            return RankingTable(grid, self.data, self._engine)
        entries = self._entries("attack")
        for label in (label for label in entries if self.attacks[label].kind != "none"):
            entries[label] = laid_over(nested(entries[label]), nested({key: value}), partial=True)
        return self._with(grid={**self.grid.file.grid, "attack": entries})

    def check(self) -> None:
        """Raise InputError if a cell's settings are wrong, or if the first cannot run."""
        self.matched([])

    @cached_property
    def attacks(self) -> dict[str, Attack]:
        """Each as it meets the first defence."""
        first = self.labels("defence")[0]
        cells = {cell.labels[1]: cell for cell in self.cells if cell.labels[0] == first}
        return {label: self._definition(cell).attack for label, cell in cells.items()}

    @cached_property
    def controls(self) -> list[str]:
        """The defences that take no step."""
        first = self.labels("attack")[0]
        cells = {cell.labels[0]: cell for cell in self.cells if cell.labels[1] == first}
        return [label for label, cell in cells.items() if self._definition(cell).is_control]

    @cached_property
    def definitions(self) -> dict[tuple[str, ...], Definition]:
        cells = {cell.labels: cell for cell in self.cells}
        found = {labels: self._definition(cell) for labels, cell in cells.items()}
        kinds = {definition.attack.kind for definition in found.values()}
        is_rankable = "none" in kinds and kinds & {"backdoor", "untargeted"}
        require(is_rankable, f"{self.grid.path}: needs an attack, and one entry without attackers")
        return found

    def _definition(self, cell: Cell) -> Definition:
        try:
            project = self.grid.project(cell, self.data)
            protocol = digest(project)
        except (InputError, OSError) as error:
            raise InputError(f"{self.grid.path} ({', '.join(cell.labels)}): {error}") from error
        attack, every = project.experiment.attack, project.experiment.evaluation.every
        rounds = project.experiment.rounds
        is_measured = not attack.stop or attack.stop % every == 0 or attack.stop >= rounds
        require(is_measured, f"{self.grid.path}: evaluation.every must divide attack.stop")
        reads = files_read(project, flat_settings(project)) if project.code.is_needed else {}
        return Definition(
            protocol=protocol,
            attack=attack_of(project.experiment),
            cohort=project.experiment.cohort_size,
            is_control=is_control(project.experiment),
            is_applicable=not lacks_fixed_cohort(project),
            reads=reads,
        )

    def entry_digest(self, axis: str, label: str) -> str:
        """What tells a defence or an attack from others: its cell with the first that it meets."""
        labels = tuple(label if each == axis else self.labels(each)[0] for each in AXES)
        return self.definitions[labels].protocol

    def applicable_cells(self) -> list[Cell]:
        return [cell for cell in self.cells if self.definitions[cell.labels].is_applicable]

    @cached_property
    def _first(self) -> Simulation:
        with Engine(self._engine) as engine:
            project = self.grid.project((self.applicable_cells() or self.cells)[0], self.data)
            return prepare(project, engine)

    @cached_property
    def has_frozen_parameters(self) -> bool:
        return self._first.workload.frozen.has_parameters

    @cached_property
    def checksum(self) -> str:
        """Of the data, which all cells share."""
        return _checksum(self._first.checksums())

    def _protocol(self, cell: Cell) -> str:
        """A cell's digest. It also says if frozen parameters, which bear on results, are apart."""
        digest = self.definitions[cell.labels].protocol
        return f"{digest}/frozen" if self.has_frozen_parameters else digest

    def stored(self) -> list[Result]:
        return read_results(self.results_path, Result)

    def matched(self, results: list[Result]) -> dict[tuple[tuple[str, ...], int], Result]:
        """By labels and seed, those that were run with the cells' present settings and data."""
        checksum = self.checksum
        known: dict[tuple[str, int], list[Result]] = {}
        for each in (each for each in results if each.data == checksum):
            known.setdefault((each.protocol, each.seed), []).append(each)
        found = {}
        for cell in self.applicable_cells():
            definition = self.definitions[cell.labels]
            for result in known.get((self._protocol(cell), cell.seed), ()):
                if self._has_same_files(result, definition):
                    labelled = result.model_copy(update=dict(zip(AXES, cell.labels)))
                    found[cell.labels, cell.seed] = labelled
        return found

    def _has_same_files(self, result: Result, definition: Definition) -> bool:
        """Whether its code would read today what it read then."""
        folder = self.results_path.parent
        recorded = {os.path.abspath(folder / path): each for path, each in result.reads.items()}
        is_nothing_new = set(definition.reads.values()) <= set(recorded.values())
        return is_nothing_new and not changed_files(recorded, definition.reads)

    def standings(self, results: list[Result], own: Sequence[str] = ()) -> Standings:
        found: dict[tuple[str, ...], list[Result]] = {labels: [] for labels in self.definitions}
        for (labels, _), result in self.matched(results).items():
            found[labels].append(result)
        # A mean over fewer seeds than its neighbours' would not compare with them.
        seeds = len(self.grid.file.seeds)
        cells = {(d, a): each for (d, a), each in found.items() if len(each) == seeds}
        unfit = {(d, a) for (d, a), each in self.definitions.items() if not each.is_applicable}
        return Standings(
            defences=self.labels("defence"),
            attacks=self.attacks,
            cells=cells,
            own=own,
            inapplicable=unfit,
            controls=self.controls,
            cohort=next(iter(self.definitions.values())).cohort,
            names=self.grid.file.names,
        )

    def result_of(self, cell: Cell, run: Run) -> Result:
        require(
            _checksum(run.info["data"]) == self.checksum,
            f"{self.grid.path} ({cell}): has other data than the table's first cell",
        )
        accuracy, success = (summary.curve(run, name) for name in ("accuracy", "attack_success"))
        measures = summary.summarize(run)
        folder, reads = self.results_path.parent, run.info.get("reads", {})
        return Result(
            **{key: measures[key] for key in _SUMMARIZED},
            defence=cell.labels[0],
            attack=cell.labels[1],
            seed=cell.seed,
            protocol=self._protocol(cell),
            data=self.checksum,
            version=run.info["versions"]["fedcaffe"],
            engine=run.info["engine"],
            accuracy=measures["end_accuracy"],
            attack_success=measures["end_attack_success"],
            accuracy_curve=accuracy,
            success_curve=success,
            reads={os.path.relpath(path, folder): each for path, each in reads.items()},
        )

    def require_writable(self) -> None:
        try:
            with lock_of(self.results_path):
                pass
        except OSError as error:
            raise InputError(
                f"{self.results_path}: cannot write there ({error.strerror}); copy the table out"
            ) from error


def _checksum(by_split: Mapping[str, str]) -> str:
    return "/".join(f"sha256:{checksum[:16]}" for checksum in dict.fromkeys(by_split.values()))
