"""The tables of a run folder, and what a round adds to each."""

from __future__ import annotations

from typing import Any, Dict, List, Sequence

import numpy as np

from fedcaffe.methods.clients.calls import is_personal
from fedcaffe.runs import reference_tables
from fedcaffe.runs.files import csv_bytes
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.aggregation import Decision
from fedcaffe.simulation.rounds.evaluation import measured_parts
from fedcaffe.simulation.rounds.scores import Scores
from fedcaffe.simulation.rounds.state import Outcome, Submissions
from layers.poisoning.triggers import WHOLE

RowsByTable = Dict[str, List[List[Any]]]

METRICS = "metrics.csv"
REPAIR = "repair.csv"
DEFENCE_HEADER = ["round", "attackers_stopped", "honest_wronged", "seconds"]


def headers(simulation: Simulation, added: Sequence[str] = ()) -> dict[str, list[str]]:
    spent = ["epsilon"] if simulation.privacy else []
    tables = {
        METRICS: ["round", *measures(simulation, None), *spent, "seconds", *added],
        "participants.csv": ["round", "participant", "attacker", "samples", "loss", "update_norm"]
        + ["weight", "distance", "score"],
        "defence.csv": DEFENCE_HEADER,
        "warnings.csv": ["round", "warning"],
    }
    if simulation.experiment.repair:
        tables[REPAIR] = ["round", "model", *measures(simulation, None)]
    return {**tables, **reference_tables.HEADERS} if simulation.experiment.reference_csv else tables


def empty_tables(simulation: Simulation, added: Sequence[str] = ()) -> dict[str, bytes]:
    named = headers(simulation, added).items()
    return {name: csv_bytes([header] if header else []) for name, header in named}


def warnings(outcome: Outcome, scores: Scores | None) -> list[str]:
    return outcome.decision.warnings + ([scores.warning] if scores and scores.warning else [])


def defence_row(sent: Submissions, decision: Decision) -> list[Any]:
    groups = decision.stopped[sent.striking], decision.stopped[~sent.striking]
    shares = [float(group.mean()) if len(group) else None for group in groups]
    return [sent.round, *shares, round(decision.seconds, 5)]


def rows(
    simulation: Simulation, outcome: Outcome, scores: Scores | None, seconds: float
) -> RowsByTable:
    number = outcome.state.round
    spent = [simulation.privacy.epsilon(number)] if simulation.privacy else []
    tables: RowsByTable = {
        METRICS: [[number, *measures(simulation, scores).values(), *spent, round(seconds, 3)]],
        "participants.csv": _participants(simulation, outcome),
        "defence.csv": [defence_row(outcome.sent, outcome.decision)],
        "warnings.csv": [[number, warning] for warning in warnings(outcome, scores)],
    }
    if simulation.experiment.reference_csv:
        tables.update(reference_tables.rows(simulation, outcome, scores))
    return tables


def repair_rows(
    simulation: Simulation, round: int, before: Scores, after: Scores
) -> list[list[Any]]:
    scored = {"unrepaired": before, "repaired": after}
    return [[round, name, *measures(simulation, each).values()] for name, each in scored.items()]


def measures(simulation: Simulation, scores: Scores | None) -> dict[str, float | None]:
    parts = measured_parts(simulation) or [WHOLE]
    success = ["attack_success" + f"_{part}" * (part != WHOLE) for part in parts]
    names = ["accuracy", "loss", "target_accuracy", *success]
    if is_personal(simulation.experiment.client):
        names += ["global_accuracy", "global_attack_success"]
    tokens = simulation.workload.test.tokens
    has_perplexity = tokens is not None and tokens.predicts_words
    if has_perplexity:
        names.append("perplexity")
    if scores is None:
        return dict.fromkeys(names)
    tallies = [scores.target_class, *map(scores.triggered.get, parts)]
    if scores.of_global:
        tallies += [scores.of_global.clean, scores.of_global.triggered.get(WHOLE)]
    rates = [tally.rate if tally else None for tally in tallies]
    if has_perplexity:
        with np.errstate(over="ignore"):
            rates.append(float(np.exp(scores.clean.loss)))
    return dict(zip(names, [scores.clean.rate, scores.clean.loss, *rates]))


def _participants(simulation: Simulation, outcome: Outcome) -> list[list[Any]]:
    sent, decision = outcome.sent, outcome.decision
    losses = []
    for id in sent.ids:
        steps = np.concatenate([trace for task, trace in outcome.traces if task.participant == id])
        losses.append(float(np.average(steps[:, 0], weights=steps[:, 2])))
    scores = np.full(len(sent.ids), np.nan) if decision.scores is None else decision.scores
    columns = [
        sent.ids.tolist(),
        sent.striking.astype(int).tolist(),
        simulation.roster.sizes[sent.ids].tolist(),
        losses,
        decision.update_norms.tolist(),
        decision.participant_weights.tolist(),
        decision.distances.tolist(),
        [score if score == score else None for score in scores.tolist()],  # NaN is no score.
    ]
    return [[sent.round, *row] for row in zip(*columns)]
