"""A round's rows in the DBA code's result files."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.scores import Scores, Tally
from fedcaffe.simulation.rounds.state import Outcome
from layers.poisoning.triggers import WHOLE

_TALLY = ["average_loss", "accuracy", "correct_data", "total_data"]
HEADERS = {
    "test_result.csv": ["model", "epoch", *_TALLY],
    "posiontest_result.csv": ["model", "epoch", *_TALLY],  # Spelt as its plotting scripts expect.
    "poisontriggertest_result.csv": ["model", "trigger_name", "trigger_value", "epoch", *_TALLY],
    "train_result.csv": ["local_model", "round", "epoch", "internal_epoch", *_TALLY],
    "weight_result.csv": [],
}


def _cells(tally: Tally) -> list[Any]:
    return [tally.loss, 100 * (tally.rate or 0), tally.correct, tally.total]


def _trigger_name(simulation: Simulation, part: int) -> str:
    if part == WHOLE:
        return "combine"
    roster = simulation.roster
    drawn_by = [roster.name_of(each.id) for each in roster.attackers if each.part == part]
    return f"global_in_{drawn_by[0]}_trigger" if drawn_by else f"global_in_index_{part}_trigger"


def rows(
    simulation: Simulation, outcome: Outcome, scores: Scores | None
) -> dict[str, list[list[Any]]]:
    round, decision, name_of = outcome.state.round, outcome.decision, simulation.roster.name_of
    tables: dict[str, list[list[Any]]] = {name: [] for name in HEADERS}
    for task, trace in outcome.traces:
        for epoch, steps in enumerate(np.array_split(trace, min(task.epochs, len(trace))), 1):
            losses, correct, images = steps.T
            tally = Tally(
                float(losses @ images / images.sum()), int(correct.sum()), int(images.sum())
            )
            local_epoch = (task.round - 1) * task.epochs + epoch
            row = [name_of(task.participant), local_epoch, task.round, epoch, *_cells(tally)]
            tables["train_result.csv"].append(row)
    third = decision.distances if decision.scores is None else decision.scores
    names = list(map(name_of, outcome.sent.ids.tolist()))
    tables["weight_result.csv"] = [names, decision.participant_weights.tolist(), third.tolist()]
    if scores is not None:
        tables["test_result.csv"].append(["global", round, *_cells(scores.clean)])
        for part, tally in scores.triggered.items():
            if part == WHOLE:
                tables["posiontest_result.csv"].append(["global", round, *_cells(tally)])
            row = ["global", _trigger_name(simulation, part), "", round, *_cells(tally)]
            tables["poisontriggertest_result.csv"].append(row)
    return tables
