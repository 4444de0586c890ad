"""What `on_round` is shown, and what it may answer."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Callable, Collection, Mapping, Optional

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.methods.network import Network
from fedcaffe.nets.spec import require
from fedcaffe.runs import records
from fedcaffe.runs.reader import PART_COLUMN
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.network import EngineNetwork

_NAME = re.compile(r"[^\W\d][\w./@-]*")


@dataclass
class Round:
    """A round that has just ended."""

    number: int
    metrics: Mapping[str, Any]
    """Its row of `metrics.csv`. What was not measured is None."""
    weights: np.ndarray
    """The global model, read-only, for `network`."""
    network: Network
    is_stopped: bool = False

    def stop(self) -> None:
        """End the run with this round, as if `rounds` had said so."""
        self.is_stopped = True


OnRound = Callable[[Round], Optional[Mapping[str, Any]]]


def ask(
    on_round: OnRound,
    simulation: Simulation,
    engine: Engine,
    weights: np.ndarray,
    rows: records.RowsByTable,
) -> tuple[dict[str, float | None], bool]:
    """The columns that it adds, and whether it stops the run."""
    header = records.headers(simulation)[records.METRICS]
    metrics = dict(zip(header, rows[records.METRICS][0]))
    shown = weights.view()
    shown.flags.writeable = False
    network = EngineNetwork(simulation, engine, metrics["round"])
    round = Round(metrics["round"], metrics, shown, network)
    return _columns(on_round(round), header), round.is_stopped


def _columns(returned: Any, taken: Collection[str]) -> dict[str, float | None]:
    if returned is None:
        return {}
    rule = "on_round must return None or a dict of numbers"
    require(isinstance(returned, Mapping), f"{rule}, not {returned!r:.60}; round.stop() ends a run")
    columns = {}
    for name, value in returned.items():
        is_name = isinstance(name, str) and _NAME.fullmatch(name)
        require(is_name, f"on_round: {name!r} is no column name: use letters, digits and _./@-")
        is_ours = name in taken or PART_COLUMN.fullmatch(name)
        require(not is_ours, f"on_round: metrics.csv has a column '{name}' of its own")
        number = value.item() if getattr(value, "shape", None) == () else value
        is_number = number is None or isinstance(number, (int, float))
        require(is_number, f"{rule}, and '{name}' is {value!r:.60}")
        columns[name] = int(number) if isinstance(number, bool) else number
    return columns
