"""A table: a sweep file with the axes `defence` and `attack`, and the results kept beside it."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property
from typing import Any, Mapping, NamedTuple, Sequence

from fedcaffe.config.overrides import merge, nested
from fedcaffe.config.project import Data
from fedcaffe.engines.engine import Engine
from fedcaffe.launch.sweeps.grid import AXES, Cell, Grid
from fedcaffe.nets.spec import require
from fedcaffe.ranking.results import AttackKind, Result, lock_of, read_results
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
_SUMMARIZED = ("lifespan", "outlasts_run", "attackers_stopped", "honest_wronged", "auc")


class Definition(NamedTuple):
    """What a cell is, on any seed."""

    protocol: str
    kind: AttackKind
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
        self._data, self._engine = data, engine

    def labels(self, axis: str) -> list[str]:
        index = AXES.index(axis)
        return list(dict.fromkeys(cell.labels[index] for cell in self.cells))

    def adding(
        self, axis: str, name: str, method: Any, settings: Mapping[str, Any]
    ) -> tuple[RankingTable, str]:
        """The table with a method in it, and its label there. It may be an entry's `name`."""
        is_listed = method in self.labels(axis)
        if is_listed and not settings and name == method:
            return self, name
        label = f"{name}, changed" if name in self.labels(axis) else name
        listed = dict(zip(self.labels(axis), self.grid.file.grid[axis].values()))
        given = nested(listed[method] if is_listed else {_CHOICES[axis]: method})
        variants = {**listed, label: merge(given, nested(settings), partial=True)}
        file = self.grid.file.model_copy(update={"grid": {**self.grid.file.grid, axis: variants}})
        table = RankingTable(replace(self.grid, file=file), self._data, self._engine)
        if axis == "attack":
            require(
                table.definitions[table.labels("defence")[0], label].kind != "none",
                f"{self.grid.path}: gives {name} no attackers; say who attacks under `set`",
            )
        return table, label

    @cached_property
    def definitions(self) -> dict[tuple[str, ...], Definition]:
        cells = {cell.labels: cell for cell in self.cells}
        found = {labels: self._definition(cell) for labels, cell in cells.items()}
        kinds = {definition.kind for definition in found.values()}
        is_rankable = "none" in kinds and len(kinds) > 1
        require(is_rankable, f"{self.grid.path}: needs an attack, and one entry without attackers")
        return found

    def _definition(self, cell: Cell) -> Definition:
        try:
            project = self.grid.project(cell, self._data)
            protocol = digest(project)
        except (InputError, OSError) as error:
            raise InputError(f"{self.grid.path} ({', '.join(cell.labels)}): {error}") from error
        attack, every = project.experiment.attack, project.experiment.evaluation.every
        rounds = project.experiment.rounds
        is_measured = not attack.stop or attack.stop % every == 0 or attack.stop >= rounds
        require(is_measured, f"{self.grid.path}: evaluation.every must divide attack.stop")
        kind: AttackKind = "backdoor" if attack.sending.poisons else "untargeted"
        if not (attack.count or attack.share):
            kind = "none"
        reads = files_read(project, flat_settings(project)) if project.code.is_needed else {}
        return Definition(protocol, kind, not lacks_fixed_cohort(project), reads)

    def entry_digest(self, axis: str, label: str) -> str:
        """What tells a defence or an attack from others: its cell with the first that it meets."""
        labels = tuple(label if each == axis else self.labels(each)[0] for each in AXES)
        return self.definitions[labels].protocol

    def applicable_cells(self) -> list[Cell]:
        return [cell for cell in self.cells if self.definitions[cell.labels].is_applicable]

    @cached_property
    def _first(self) -> Simulation:
        with Engine(self._engine) as engine:
            project = self.grid.project((self.applicable_cells() or self.cells)[0], self._data)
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
        kinds = {attack: each.kind for (_, attack), each in self.definitions.items()}
        unfit = {(d, a) for (d, a), each in self.definitions.items() if not each.is_applicable}
        return Standings(self.labels("defence"), kinds, cells, own, unfit)

    def result_of(self, cell: Cell, run: Run) -> Result:
        require(
            _checksum(run.info["data"]) == self.checksum,
            f"{self.grid.path} ({cell}): has other data than the table's first cell",
        )
        accuracy, success = (summary.curve(run, name) for name in ("accuracy", "attack_success"))
        end = run.settings["attack.stop"] or run.last_round
        last = min((round for round in accuracy if round >= end), default=run.last_round)
        measures, repaired = summary.summarize(run), summary.repaired_scores(run, last)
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
            accuracy=repaired.get("accuracy", accuracy[last]),
            attack_success=repaired.get("attack_success", success.get(last)),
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
