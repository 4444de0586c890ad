"""Every check that a resume makes. None of them changes a file."""

from __future__ import annotations

import json
import math
import shlex
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

from google.protobuf import text_format

from fedcaffe.config import migration
from fedcaffe.config.first_defaults import first_defaults
from fedcaffe.config.formats import is_run
from fedcaffe.config.project import ProjectFiles
from fedcaffe.config.roles import Role, without
from fedcaffe.config.rule_versions import RULE_VERSION
from fedcaffe.nets.schema import pb
from fedcaffe.runs import checkpoint, records
from fedcaffe.runs.checkpoint import CHECKPOINT, Mark, Progress
from fedcaffe.runs.files import csv_bytes, read_cells
from fedcaffe.runs.own_files import require_same_files
from fedcaffe.runs.reader import FINAL, Run
from fedcaffe.runs.resolved import SOLVER, flat_settings, stored_project
from fedcaffe.simulation.prepared.fitting import lacks_fixed_cohort, needing_fixed_cohort
from fedcaffe.simulation.prepared.setup import Simulation
from layers.loading.settings import InputError

MAY_CHANGE = (Role.LENGTH, Role.REPORT)


def refuse_lost_protocol(project: ProjectFiles, folder: Path) -> None:
    """Refuse a run whose defence is no longer allowed its drawn cohorts, with the way on."""
    if is_run(folder) and lacks_fixed_cohort(project):
        run, name = Run(folder), needing_fixed_cohort(project.experiment)
        if run.settings["defence.name"] == name and run.settings["cohort_mode"] != "fixed":
            fixed = ["--set", "cohort_mode=fixed", "--set", "attack.per_round=null"]
            raise InputError(_way_on(run, f"{name} needs a fixed cohort", fixed))


def check_resume(simulation: Simulation, folder: Path) -> tuple[Progress, dict[str, bytes]]:
    """The last whole round, and what each table held after it."""
    run = Run(folder)
    if cause := migration.lost_rule(run.info, simulation.experiment, simulation.workload):
        raise InputError(_way_on(run, cause))
    _check_settings(simulation, run)
    require_same_files(run, simulation.project, "give another --out")
    require_same_module(run, simulation)
    progress = checkpoint.read_progress(folder)
    if progress is None:
        if (folder / FINAL).is_file():
            raise InputError(f"{folder}: has lost its {CHECKPOINT}; give another --out")
        return Progress(0, {}), records.empty_tables(simulation)
    tables = records.empty_tables(simulation, progress.columns)
    last = simulation.roster.span(simulation.experiment.rounds)[-1]
    if last < progress.round:
        raise InputError(f"{folder}: has run {progress.round} rounds, more than {last}")
    checkpoint.read_state(folder, simulation)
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
    project = stored_project(run.path)
    before, stored = run.settings, _as_stored(project)
    _refuse_other_rules(run, stored)
    for key, defence in project.experiment.defences.items():
        for option, value in first_defaults(type(defence)).items():
            before.setdefault(f"{key}.{option}", value)  # A user's subclass gains our options too.
    now = _as_stored(simulation.project)
    unknown = migration.unrecorded_modules(run.info, run.path, {**stored, **now})
    stored, now = _without_keys(stored, unknown), _without_keys(now, unknown)
    _refuse_changes(run.path, before, stored, "Its own files were edited; put them back")
    before["data checksums"], now["data checksums"] = run.info["data"], simulation.checksums()
    _refuse_changes(run.path, before, now, "Leave them as they were, or give another --out")


def _without_keys(settings: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def require_same_module(run: Run, simulation: Simulation) -> None:
    architecture, recorded = simulation.workload.architecture, run.info.get("module")
    if architecture and recorded and not architecture.is_same_module(recorded):
        raise InputError(
            f"{run.path}: model {architecture.name} computes something else than the module that "
            "the run trained; give that one, or take its weights with --solver and --weights"
        )


def _refuse_other_rules(run: Run, today: Mapping[str, Any]) -> None:
    recorded = run.settings
    for key in (key for key in {**recorded, **today} if key.endswith(RULE_VERSION)):
        name_key = key.replace(RULE_VERSION, "name")
        if recorded.get(name_key) == today.get(name_key) and recorded.get(key) != today.get(key):
            raise InputError(_way_on(run, f"{recorded[name_key]} has been corrected since it ran"))


def _way_on(run: Run, cause: str, flags: Sequence[str] = ()) -> str:
    """The message for a run that cannot resume under today's rules."""
    words = ["fedcaffe", "train", "--solver", str(run.path / SOLVER)]
    if (run.path / CHECKPOINT).is_file():
        words += ["--weights", str(run.path / CHECKPOINT)]
    rounds = run.settings["rounds"]
    words += ["--rounds", str(2 * rounds if run.has_all_rounds else rounds), *flags]
    return (
        f"{run.path}: cannot resume, as {cause}; CHANGELOG.md says how. To go on from its last "
        f"model in a new folder, under today's rule: {shlex.join(words)}"
    )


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
