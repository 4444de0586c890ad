"""A run in one row, and the file in which a table keeps such rows."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Dict, Iterable, Literal, Optional, TypeVar

from filelock import FileLock
from pydantic import ConfigDict, Field, field_serializer, field_validator
from typing_extensions import Annotated

from fedcaffe.runs.files import csv_bytes, read_table, write_atomically
from layers.loading.settings import Settings, validate

Share = Annotated[float, Field(ge=0, le=1)]
AttackKind = Literal["none", "floor", "backdoor", "untargeted"]


class Result(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    defence: str
    attack: str
    seed: int
    protocol: str
    """The digest of its settings. With the seed and the data's checksums, it identifies the run."""
    data: str
    version: str
    engine: str
    accuracy: Share
    """When the attack ends, as is `attack_success`."""
    attack_success: Optional[Share]
    lifespan: Optional[int]
    outlasts_run: bool
    attackers_stopped: Optional[Share]
    honest_wronged: Optional[Share]
    auc: Optional[Share]
    accuracy_curve: Dict[int, Share]
    success_curve: Dict[int, Share]
    reads: Dict[str, str] = {}
    """The files that the user's code read, by their paths from the table, with their checksums."""

    @field_validator("reads", mode="before")
    @classmethod
    def _read_files(cls, given: Any) -> Any:
        return json.loads(given) if isinstance(given, str) else given or {}

    @field_serializer("reads")
    def _write_files(self, reads: dict[str, str]) -> str:
        return json.dumps(reads) if reads else ""

    @field_validator("defence", "attack", mode="before")
    @classmethod
    def _unquote(cls, given: Any) -> Any:
        """What `csv_bytes` put before text that starts like a formula."""
        return re.sub(r"\A'(?=[=+@\t\r-])", "", given) if isinstance(given, str) else given

    @field_validator("accuracy_curve", "success_curve", mode="before")
    @classmethod
    def _read_curve(cls, given: Any) -> Any:
        if isinstance(given, str):
            return dict(point.partition("=")[::2] for point in given.split())
        return given or {}

    @field_serializer("accuracy_curve", "success_curve")
    def _write_curve(self, curve: dict[int, float]) -> str:
        return " ".join(f"{round}={value:.4g}" for round, value in curve.items())


R = TypeVar("R", bound=Result)


def read_results(path: Path, kind: type[R]) -> list[R]:
    rows = read_table(path) if path.is_file() else []
    return [validate(kind, row, f"{path}: row {number}") for number, row in enumerate(rows, 2)]


def write_results(path: Path, results: Iterable[Result], kind: type[Result] = Result) -> None:
    ordered = sorted(results, key=lambda result: (result.defence, result.attack, result.seed))
    rows = [list(result.model_dump().values()) for result in ordered]
    write_atomically(path, csv_bytes([list(kind.model_fields), *rows]))


def add_result(path: Path, result: Result) -> None:
    """Add a row, in place of any of the same run. Those of earlier settings stay."""
    kind = type(result)
    with lock_of(path):
        others = [each for each in read_results(path, kind) if run_of(each) != run_of(result)]
        write_results(path, [*others, result], kind)


def lock_of(path: Path) -> FileLock:
    return FileLock(path.with_name(f".{path.name}.lock"))


def run_of(result: Result) -> tuple[Any, ...]:
    """What tells one run from another."""
    return result.protocol, result.seed, result.data, result.reads
