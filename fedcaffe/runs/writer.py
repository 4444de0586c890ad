"""Creates a run folder, records rounds in it, and picks it up again after any crash.

A round's rows are appended first. The checkpoint, replaced atomically, then records what each
table holds, so rows without a checkpoint are cut off on resuming.
"""

from __future__ import annotations

import json
import os
import platform
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np
import yaml

from fedcaffe.config import migration
from fedcaffe.config.formats import FORMAT, FROZEN, INFO
from fedcaffe.config.own_code import model_call
from fedcaffe.config.project import EXPERIMENT
from fedcaffe.config.roles import Role, only
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.torch_files import serialized
from fedcaffe.methods.attacks.calls import bears_on_scores
from fedcaffe.methods.clients.calls import is_personal
from fedcaffe.nets.text_models import ADAPTER, ADAPTER_WEIGHTS
from fedcaffe.nets.workload import Workload
from fedcaffe.runs import checkpoint, records
from fedcaffe.runs.checkpoint import Mark, Progress
from fedcaffe.runs.files import (
    PARTIAL,
    csv_bytes,
    is_vacant,
    locked,
    read_cells,
    replacing,
    write_atomically,
)
from fedcaffe.runs.own_files import files_read, own_modules
from fedcaffe.runs.reader import FINAL, FINAL_STATE, REPORT, UNREPAIRED, UPDATES, Run
from fedcaffe.runs.records import METRICS
from fedcaffe.runs.resolved import RUN_FILES, flat_settings, resolved_files
from fedcaffe.runs.resuming import MAY_CHANGE, check_resume
from fedcaffe.runs.tensorboard_log import TensorBoardLog
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.attack import sends_gradients
from fedcaffe.simulation.rounds.state import Outcome, ServerState
from fedcaffe.version import __version__
from layers.loading.settings import InputError
from layers.loading.yaml_text import read_mapping
from layers.user_code import trust

_EARLIER = "earlier_"
_RESULTS = (REPORT, FINAL, FINAL_STATE, UNREPAIRED, ADAPTER_WEIGHTS)


def set_aside(folder: Path) -> None:
    """The model and report of a run that now goes further are kept until it has new ones."""
    for name in _RESULTS:
        if (folder / name).is_file():
            (folder / name).replace(_earlier(folder / name))


def drop_set_aside(folder: Path) -> None:
    for name in _RESULTS:
        if (folder / name).is_file():
            _earlier(folder / name).unlink(missing_ok=True)


def _earlier(file: Path) -> Path:
    return file.with_name(_EARLIER + file.name)


def save_final(folder: Path, workload: Workload, weights: np.ndarray) -> None:
    """Write the model that is kept. The `.caffemodel` comes last, as it marks a run as finished."""
    if workload.architecture:
        state = workload.state_dict(weights)
        write_atomically(folder / FINAL_STATE, serialized(state, folder / FINAL_STATE))
        for name, text in workload.architecture.adapter_files.items():
            write_atomically(folder / ADAPTER / name, text)
        if workload.architecture.adapter_files:
            write_atomically(folder / ADAPTER_WEIGHTS, serialized(state, folder / ADAPTER_WEIGHTS))
    write_atomically(folder / FINAL, workload.caffemodel(weights))


@contextmanager
def open_run(simulation: Simulation, folder: Path, resume: bool) -> Iterator[RunWriter]:
    _require_usable(folder, resume)
    with locked(folder):
        _require_usable(folder, resume)
        with closing(RunWriter(simulation, folder)) as writer:
            yield writer


def _require_usable(folder: Path, resume: bool) -> None:
    is_run = (folder / INFO).is_file() or (folder / (INFO + PARTIAL)).is_file()
    if is_run and not resume:
        raise InputError(f"{folder}: holds a run already; add --resume, or give another --out")
    if not (is_run or is_vacant(folder)):
        raise InputError(f"{folder}: is not empty, and holds no run; give another --out")


class RunWriter:
    def __init__(self, simulation: Simulation, folder: Path) -> None:
        self.simulation, self.folder = simulation, folder
        self.round = 0
        self.repaired: dict[int, np.ndarray] = {}
        """The latest repaired model, under its round, so that the run's end need not repeat it."""
        self._marks: dict[str, Mark] = {}
        self._columns: tuple[str, ...] = ()
        self._board: TensorBoardLog | None = None
        self._info: dict[str, Any]
        settings = flat_settings(simulation.project)
        scoring = [Role.TEST_IMAGES, Role.MEASURING, Role.BACKDOOR, Role.MODULES]
        if bears_on_scores(simulation.experiment.attack.method):
            scoring.append(Role.ADVERSARY)
        self.measuring = repr([only(settings, *scoring), is_personal(simulation.experiment.client)])
        """The same for runs that share a warm-up, and give one model the same scores."""
        if (folder / INFO).is_file():
            self._reopen(settings)
        else:
            self._create(settings)
            self._restore_tables(records.empty_tables(simulation))
        if simulation.experiment.tensorboard:
            self._board = TensorBoardLog(Run(folder))

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _create(self, settings: dict[str, Any]) -> None:
        simulation = self.simulation
        self._info = {
            "format": FORMAT,
            "name": simulation.project.name,
            "versions": {"fedcaffe": __version__},
            "seed": simulation.experiment.seed,
            "data": simulation.checksums(),
            "attackers": [attacker.id for attacker in simulation.roster.attackers],
            "settings": settings,
        }
        defence = simulation.experiment.defence
        if not isinstance(defence, list) and defence.low_is_suspect:
            self._info["low_is_suspect"] = True
        if any(names := simulation.source.dataset.arrays.names):
            self._info["names"] = names._asdict()
        if architecture := simulation.workload.architecture:
            self._info["model"] = architecture.how_it_runs()
            self._info["module"] = architecture.identity
        if model := simulation.experiment.model:
            trust.remember(model_call(model.model_dump(mode="json")))
        modules = own_modules(simulation.project, settings).items()
        self._info["origins"] = {name: source.origin for name, source in modules}
        self._info["reads"] = files_read(simulation.project, settings)
        # Until it is renamed, this marks the folder as a run that was cut short while being made.
        (self.folder / (INFO + PARTIAL)).touch()
        for name, content in resolved_files(simulation).items():
            write_atomically(self.folder / name, content)
        self._write_info()

    def _reopen(self, settings: dict[str, Any]) -> None:
        self._info = Run(self.folder).info
        progress, tables = check_resume(self.simulation, self.folder)
        self.round, self._columns = progress.round, progress.columns
        self._restore_tables(tables)
        self._allow(only(settings, *MAY_CHANGE))

    def end_here(self) -> None:
        self._allow({"rounds": self.round})

    def _allow(self, changed: dict[str, Any]) -> None:
        written = read_mapping(self.folder / EXPERIMENT)
        if {**written, **changed} != written:
            self._upgrade()
            written = read_mapping(self.folder / EXPERIMENT)
            # What the defence derived from the earlier length stays, in a repeat too.
            defence = self.simulation.experiment.model_dump(mode="json")["defence"]
            is_lengthened = written.get("rounds") != changed["rounds"]
            written["defence"] = defence if is_lengthened else written["defence"]
            text = yaml.safe_dump({**written, **changed}, sort_keys=False, allow_unicode=True)
            write_atomically(self.folder / EXPERIMENT, text)
        if {**self._info["settings"], **changed} != self._info["settings"]:
            self._info["settings"].update(changed)
            self._write_info()

    def _upgrade(self) -> None:
        """Put an older folder's files in today's format, before it gains anything new."""
        if self._info["format"] == FORMAT:
            return
        files = resolved_files(self.simulation)
        for name in (name for name in files if name in (*RUN_FILES, FROZEN)):
            write_atomically(self.folder / name, files[name])
        self._info.update(settings=migration.flat_settings(self._info), format=FORMAT)
        self._write_info()

    def _write_info(self) -> None:
        write_atomically(self.folder / INFO, json.dumps(self._info, indent=1) + "\n")

    def _restore_tables(self, tables: dict[str, bytes]) -> None:
        for name, content in tables.items():
            path = self.folder / name
            if not path.is_file() or path.read_bytes() != content:
                write_atomically(path, content)
            self._marks[name] = Mark.of(content)

    def state(self) -> ServerState:
        if not self.round:
            return ServerState.first(self.simulation)
        return checkpoint.read_state(self.folder, self.simulation)

    def note_engine(self, engine: Engine) -> str | None:
        """Record what runs it, and say so if earlier rounds ran on something else."""
        before, now = self._info.get("engine"), f"{engine.name} on {engine.device}"
        libraries = {"python": platform.python_version(), "numpy": np.__version__}
        self._info["versions"].update(engine.versions, **libraries)
        self._info["engine"] = now
        self._write_info()
        if self.round and before not in (None, now):
            return f"Earlier rounds ran with {before}, so the last digits will differ from one run"
        return None

    def record(
        self,
        outcome: Outcome,
        weights: np.ndarray,
        rows: records.RowsByTable,
        own: Mapping[str, Any],
    ) -> None:
        """Write a round's results, and the user's `own`. They count once `checkpoint` follows."""
        state, experiment = outcome.state, self.simulation.experiment
        self._upgrade()
        set_aside(self.folder)
        self._add_columns([name for name in own if name not in self._columns])
        metrics = [*rows[METRICS][0], *map(own.get, self._columns)]
        rows = {**rows, METRICS: [metrics]}
        if self._board:
            header = records.headers(self.simulation, self._columns)[METRICS]
            self._board.add([dict(zip(header, metrics))])
        for name, added in rows.items():
            if added:
                content = csv_bytes(added)
                with (self.folder / name).open("ab") as stream:
                    stream.write(content)
                self._marks[name] = self._marks[name].after(content)
        if set(experiment.save_rounds) & set(self.simulation.roster.span(state.round)):
            self.save_model(f"round_{state.round}.caffemodel", weights)
        if experiment.save_updates and state.round > experiment.warmup.rounds:
            arrays = {"weights": outcome.before.weights, **vars(outcome.sent)}
            if not sends_gradients(experiment):  # A replay that needs them will call `send`.
                arrays["last_step"] = outcome.before.last_step
            with replacing(self.folder / UPDATES / f"round_{state.round}.npz") as stream:
                np.savez(stream, **arrays)
        self.round = state.round

    def _add_columns(self, names: list[str]) -> None:
        if names:
            self._columns += tuple(names)
            header = records.headers(self.simulation, self._columns)[METRICS]
            padded = [row + [None] * len(names) for row in read_cells(self.folder / METRICS)[1:]]
            self._restore_tables({METRICS: csv_bytes([header, *padded])})

    def checkpoint(self, state: ServerState) -> ServerState:
        """Make the recorded rounds count. It gives the state that no longer holds participants'."""
        for name in self._marks:
            with (self.folder / name).open("ab") as table:
                os.fsync(table.fileno())
        self._note_reads()
        progress = Progress(state.round, self._marks, self._columns)
        return checkpoint.write(self.folder, progress, state, self.simulation.workload.frozen)

    def _note_reads(self) -> None:
        """Record the files that the user's code has read since the run began."""
        project, recorded = self.simulation.project, self._info.get("reads", {})
        if not project.code.is_needed:
            return
        reads = {**files_read(project, self._info["settings"]), **recorded}
        reads = {path: reads[path] for path in reads if not project.code.finder.reads.wrote(path)}
        if reads != recorded:
            self._info["reads"] = reads
            self._write_info()

    def save_model(self, name: str, weights: np.ndarray) -> None:
        write_atomically(self.folder / name, self.simulation.workload.caffemodel(weights))
