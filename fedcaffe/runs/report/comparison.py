"""Runs in groups that differ only by seed."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Sequence

from fedcaffe.config.roles import Role, without
from fedcaffe.runs.reader import Run
from fedcaffe.runs.report import summary
from fedcaffe.runs.resolved import is_plain_layer

log = logging.getLogger("fedcaffe")

_MAX_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Comparison:
    axes: tuple[str, ...]
    groups: dict[tuple[str, ...], list[Run]]
    """The runs under each combination of the axes' labels."""

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.groups.values() for run in runs]

    @cached_property
    def summaries(self) -> dict[tuple[str, ...], list[dict[str, Any]]]:
        everything = self.runs
        return {
            labels: [summary.summarize(run, summary.clean_twin(run, everything)) for run in runs]
            for labels, runs in self.groups.items()
        }

    def table(self) -> list[list[str]]:
        """A header and a row for each group, without measures that no run has, or that repeat."""
        groups = self.summaries
        runs = [each for group in groups.values() for each in group]
        measures = list(dict.fromkeys([*summary.AT_THE_END.values(), *summary.MEASURES]))
        measures = [m for m in measures if any(each[m] is not None for each in runs)]
        for last, end in summary.AT_THE_END.items():
            if all(each[last] == each[end] for each in runs):
                measures = [measure for measure in measures if measure != last]
        rows = [
            [*labels, str(len(group)), *(summary.cell(group, measure) for measure in measures)]
            for labels, group in groups.items()
        ]
        return [[*self.axes, "Seeds", *(summary.MEASURES[m] for m in measures)], *rows]

    def shared_settings(self) -> dict[str, Any]:
        first, *others = (run.settings for run in self.runs)
        shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
        return {key: value for key, value in shared.items() if not is_plain_layer(key, value)}


def _described(run: Run) -> dict[str, Any]:
    data = "/".join(dict.fromkeys(checksum[:8] for checksum in run.info["data"].values()))
    settings = without(run.settings, Role.REPORT, Role.OUTPUT)
    return {**settings, "engine": run.info.get("engine"), "data": data}


def _how_far(run: Run) -> str:
    """Nothing for a finished run. An unfinished one is never averaged with those."""
    if run.has_all_rounds:
        return ""
    return f" (unfinished: round {run.last_round} of {run.settings['rounds']})"


def _distinct(runs: Sequence[Run]) -> list[Run]:
    """The same settings and seed give the same run, so a copy or a repeat is no further seed."""
    firsts: dict[str, Run] = {}
    for run in runs:
        identity = json.dumps([_described(run), _how_far(run)], sort_keys=True)
        first = firsts.setdefault(identity, run)
        if first.path.resolve() != run.path.resolve():
            log.warning("%s has the settings and seed of %s, and counts once", run.path, first.path)
    return list(firsts.values())


def of_any(runs: Sequence[Run]) -> Comparison:
    """Label groups by the settings that tell them apart, or by folder where many do."""
    runs = _distinct(runs)
    described = list(map(_described, runs))
    keys = {key: None for values in described for key in without(values, Role.SEED)}
    varied = [key for key in keys if len({str(values.get(key)) for values in described}) > 1]
    groups: dict[tuple[str, ...], list[Run]] = {}
    for run, values in zip(runs, described):
        texts = (*(str(values.get(key)) for key in varied), _how_far(run))
        groups.setdefault(texts, []).append(run)
    named: dict[tuple[str, ...], list[Run]] = {}
    for texts, members in groups.items():
        label = ", ".join(f"{key}={text}" for key, text in zip(varied, texts))
        is_short = 0 < len(varied) <= _MAX_KEYS_IN_A_LABEL and len(label) <= 80
        named[((label if is_short else str(members[0].path)) + texts[-1],)] = members
    return Comparison(("Runs",), named)
