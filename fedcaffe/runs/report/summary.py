"""A run in a few numbers, and those numbers over seeds."""

from __future__ import annotations

import math
from itertools import groupby
from typing import Any, NamedTuple, Sequence

import numpy as np
from scipy.special import stdtrit

from fedcaffe.config.roles import Role, only
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.defences.base import Defence
from fedcaffe.runs.lifespan import lifespan_of
from fedcaffe.runs.reader import Run

MEASURES = {
    "accuracy": "Last round: accuracy %",
    "accuracy_lost": "Accuracy lost %",
    "attack_success": "Last round: attack success %",
    "peak_attack_success": "Peak %",
    "lifespan": "Lifespan, rounds",
    "attackers_stopped": "Attackers stopped (TPR) %",
    "honest_wronged": "Honest wronged (FPR) %",
    "auc": "AUC %",
    "defence_seconds": "Defence, ms",
    "end_accuracy": "Accuracy %",
    "end_attack_success": "Attack success %",
}
AT_THE_END = {"accuracy": "end_accuracy", "attack_success": "end_attack_success"}
"""For a measure of the last round, that which rankings and reports lead with."""
_SCALES = {"lifespan": 1, "defence_seconds": 1000}


class Interval(NamedTuple):
    mean: float
    margin: float
    """Half the 95% Student-t interval of the mean; 0 for a single value."""

    @classmethod
    def of(cls, values: Sequence[float]) -> Interval:
        if len(values) < 2:
            return cls(float(values[0]), 0)
        error = np.std(values, ddof=1) / math.sqrt(len(values))
        return cls(float(np.mean(values)), float(stdtrit(len(values) - 1, 0.975) * error))


def curve(run: Run, column: str) -> dict[int, float]:
    return {row["round"]: row[column] for row in run.metrics if row.get(column) is not None}


def _repaired_scores(run: Run, round: int) -> dict[str, Any]:
    """The row of `repair.csv` for that round's repaired model. It is empty if there is none."""
    rows = run.table("repair") if "repair.name" in run.settings and round else []
    return next((row for row in rows if (row["round"], row["model"]) == (round, "repaired")), {})


def strike_rounds(run: Run) -> list[int]:
    return sorted({row["round"] for row in run.participants if row["attacker"]})


def _without_attack(run: Run) -> dict[str, Any]:
    roles = Role.SEED, Role.TRAINING, Role.SERVER, Role.DEFENCE, Role.TEST_IMAGES
    settings = only(run.settings, *roles).items()
    kept = {key: value for key, value in settings if not key.endswith(".withheld")}  # An attack's.
    return {**kept, "data": run.info["data"]}


def clean_twin(run: Run, others: Sequence[Run]) -> Run | None:
    """The run without attackers that is otherwise the same."""
    clean = [other for other in others if not other.info["attackers"]]
    clean = [other for other in clean if other.last_round >= run.last_round]
    wanted = _without_attack(run) if clean else None
    return next((other for other in clean if _without_attack(other) == wanted), None)


def _when_the_attack_ends(run: Run) -> tuple[float | None, float | None]:
    """The accuracy and the attack success of the model that would be kept then."""
    accuracy = curve(run, "accuracy")
    if not accuracy:
        return None, None
    stop = run.settings["attack.stop"] or max(accuracy)
    end = min((round for round in accuracy if round >= stop), default=max(accuracy))
    if repaired := _repaired_scores(run, end):
        return repaired["accuracy"], repaired["attack_success"]
    first = end - run.settings["evaluation.average"]
    recent = [value for round, value in accuracy.items() if first < round <= end]
    return float(np.mean(recent)), curve(run, "attack_success").get(end)


def summarize(run: Run, clean: Run | None = None) -> dict[str, Any]:
    """Each of MEASURES, or None where it does not apply, and `outlasts_run`."""
    accuracy, success = curve(run, "accuracy"), curve(run, "attack_success")
    strikes, last = strike_rounds(run), max(accuracy, default=0)
    baseline = curve(clean, "accuracy").get(last) if clean and run.info["attackers"] else None
    attacked = [value for round, value in success.items() if strikes and round >= strikes[0]]
    end_accuracy, end_success = _when_the_attack_ends(run)
    summary: dict[str, Any] = {
        "accuracy": accuracy.get(last),
        "accuracy_lost": None if baseline is None else baseline - accuracy[last],
        "attack_success": success.get(last),
        "peak_attack_success": max(attacked, default=None),
        "end_accuracy": end_accuracy,
        "end_attack_success": end_success,
        "lifespan": None,
        "outlasts_run": False,
    }
    if lifespan := lifespan_of(run.metrics, run.participants):
        summary.update(lifespan=lifespan.rounds, outlasts_run=lifespan.outlasts_run)
    defended = [row for row in run.table("defence") if row["round"] > run.settings["warmup.rounds"]]
    for measure in ("attackers_stopped", "honest_wronged", "defence_seconds"):
        values = [row[measure.replace("defence_", "")] for row in defended]
        known = [value for value in values if value is not None]
        summary[measure] = float(np.mean(known)) if known else None
    return {**summary, "auc": auc(run)}


def auc(run: Run) -> float | None:
    """How often the defence's score puts a striker before an honest participant of its round."""
    scored = [row for row in run.participants if isinstance(row.get("score"), (int, float))]
    if not scored:
        return None
    built_in = DEFENCES.get(run.settings["defence.name"], Defence)
    sign = -1 if run.info.get("low_is_suspect", built_in.low_is_suspect) else 1
    wins: list[float] = []
    for _, rows in groupby(scored, key=lambda row: row["round"]):
        strikes, scores = np.array([(row["attacker"], sign * row["score"]) for row in rows]).T
        gaps = np.subtract.outer(scores[strikes == 1], scores[strikes == 0])
        wins += ((np.sign(gaps[~np.isnan(gaps)]) + 1) / 2).tolist()
    return float(np.mean(wins)) if wins else None


def over_seeds(summaries: Sequence[dict[str, Any]], measure: str) -> Interval | None:
    values = [summary[measure] for summary in summaries if summary[measure] is not None]
    return Interval.of(values) if values else None


def cell(summaries: Sequence[dict[str, Any]], measure: str) -> str:
    interval, scale = over_seeds(summaries, measure), _SCALES.get(measure, 100)
    if interval is None:
        return "–"
    mean = scale * interval.mean
    known = sum(summary[measure] is not None for summary in summaries)
    of_some = f" ({known} of {len(summaries)})" * (known < len(summaries))
    if measure == "lifespan" and any(summary["outlasts_run"] for summary in summaries):
        return f"≥ {math.floor(10 * mean + 1e-9) / 10:g}{of_some}"  # A bound has no interval.
    margin = f" ± {scale * interval.margin:.1f}" * (known > 1)
    return f"{mean:.1f}{margin}{of_some}"
