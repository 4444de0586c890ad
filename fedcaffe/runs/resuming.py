"""Every check that a resume makes. None of them changes a file."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Mapping

from google.protobuf import text_format

from fedcaffe.config.project import ProjectFiles
from fedcaffe.config.roles import Role, without
from fedcaffe.nets.schema import pb
from fedcaffe.runs import checkpoint, records
from fedcaffe.runs.checkpoint import CHECKPOINT, Mark, Progress
from fedcaffe.runs.files import csv_bytes, read_cells
from fedcaffe.runs.reader import FINAL, Run
from fedcaffe.runs.resolved import flat_settings, stored_project
from fedcaffe.simulation.setup import Simulation
from layers.settings import InputError

MAY_CHANGE = (Role.LENGTH, Role.REPORT)


def check_resume(simulation: Simulation, folder: Path) -> tuple[Progress, dict[str, bytes]]:
    """The last whole round, and what each table held after it."""
    _check_settings(simulation, Run(folder))
    progress = checkpoint.read_progress(folder)
    if progress is None:
        if (folder / FINAL).is_file():
            raise InputError(f"{folder}: has lost its {CHECKPOINT}; give another --out")
        return Progress(0, {}), records.empty_tables(simulation)
    tables = records.empty_tables(simulation, progress.columns)
    last = simulation.roster.span(simulation.experiment.rounds)[-1]
    if last < progress.round:
        raise InputError(f"{folder}: has run {progress.round} rounds, more than {last}")
    checkpoint.read_vectors(folder, simulation.workload.layout.size)
    for name, header in tables.items():
        if name not in progress.tables:
            raise InputError(f"{folder / CHECKPOINT}: is another run's; it does not know {name}")
        tables[name] = _table_at(folder / name, progress.tables[name], header)
    return progress, tables


def _table_at(path: Path, mark: Mark, header: bytes) -> bytes:
    def is_as_marked(content: bytes) -> bool:
        is_ours = content.startswith(header) and b"\r" not in content
        return is_ours and mark.matches(content) and content[-1:] in b"\n"

    if not path.is_file():
        raise InputError(f"{path}: is missing, so the run has lost rows; put it back")
    kept = path.read_bytes()[: mark.size]
    if not is_as_marked(kept):
        # A spreadsheet may have saved it in its own way, or a crash followed a new column.
        width = header.count(b",") + 1 if header else None
        kept = csv_bytes(row[:width] for row in read_cells(path))[: mark.size]
    if not is_as_marked(kept):
        is_short = kept.count(b"\n") < mark.rows if mark.rows else len(kept) < mark.size
        problem = "has lost rows" if is_short else "was cut short or changed by another program"
        raise InputError(
            f"{path}: {problem} since {CHECKPOINT} was written, or one of them is another run's; "
            "put the original back"
        )
    return kept


def _check_settings(simulation: Simulation, run: Run) -> None:
    """`run.json` says what ran. Neither the folder's own files nor the command may differ."""
    before, stored = run.settings, _as_stored(stored_project(run.path))
    _refuse_changes(run.path, before, stored, "Its own files were edited; put them back")
    now = _as_stored(simulation.project)
    before["data checksums"], now["data checksums"] = run.info["data"], simulation.checksums()
    _refuse_changes(run.path, before, now, "Leave them as they were, or give another --out")


def _as_stored(project: ProjectFiles) -> dict[str, Any]:
    return dict(json.loads(json.dumps(flat_settings(project))))


def _refuse_changes(
    folder: Path, before: Mapping[str, Any], now: Mapping[str, Any], remedy: str
) -> None:
    changes = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in without({**before, **now}, *MAY_CHANGE)
        if not _same(key, before.get(key), now.get(key))
    ]
    if changes:
        listed = "; ".join(changes)
        raise InputError(f"{folder}: cannot resume with other settings: {listed}. {remedy}")


def _same(key: str, before: Any, now: Any) -> bool:
    """Versions of protobuf print one float32 with more or fewer digits."""
    if before == now:
        return True
    if key.startswith("solver.") and isinstance(before, float) and isinstance(now, float):
        return math.isclose(before, now, rel_tol=1e-7)
    if key.startswith("layers.") and all(str(each).startswith('name: "') for each in (before, now)):
        first, second = (text_format.Parse(each, pb.LayerParameter()) for each in (before, now))
        return bool(first == second)
    return False
