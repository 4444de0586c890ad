"""Defences against attacks: the cells over seeds, and each defence's rank."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import numpy as np

from fedcaffe.ranking.results import AttackKind, Result
from fedcaffe.runs.report import summary

_UNKNOWN = "–"


class Standing(NamedTuple):
    defence: str
    worst_attack: str
    harm: float
    """A backdoor's success, or the share of the unattacked accuracy that another attack takes."""
    accuracy: float
    """Without an attack."""


@dataclass(frozen=True)
class Standings:
    defences: Sequence[str]
    attacks: Mapping[str, AttackKind]
    cells: Mapping[tuple[str, str], Sequence[Result]]
    """A result for each seed, by defence and attack. Cells without any are left out."""
    own: Sequence[str]
    """The defences or the attacks that are being ranked."""
    inapplicable: Collection[tuple[str, str]] = ()
    """The cells whose defence cannot work under their protocol."""

    def results(self) -> list[Result]:
        return [result for cell in self.cells.values() for result in cell]

    def summaries(self) -> dict[tuple[str, ...], list[dict[str, Any]]]:
        return {key: [dict(result) for result in results] for key, results in self.cells.items()}

    def counted(self) -> dict[str, AttackKind]:
        """The attacks that count for a rank: those that another defence has a result for."""
        others = [defence for defence in self.defences if defence not in self.own]
        run = {attack for defence, attack in self.cells if defence in others}
        counted = {attack: kind for attack, kind in self.attacks.items() if attack in run}
        is_enough = "none" in counted.values() and len(set(counted.values())) > 1
        return counted if is_enough else dict(self.attacks)

    def ranked(self) -> list[Standing]:
        """By least harm, then by accuracy. A defence with an empty cell has no rank."""
        attacks = self.counted()
        whole = [d for d in self.defences if all((d, a) in self.cells for a in attacks)]
        return sorted(map(self._standing, whole), key=lambda each: (each.harm, -each.accuracy))

    def gaps(self) -> list[str]:
        """Sentences on what the ranking leaves out."""
        ranked = [each.defence for each in self.ranked()]
        unfit = [d for d in self.defences if any((d, a) in self.inapplicable for a in self.attacks)]
        gaps = {
            "Not applicable, as they need the same participants in every round": unfit,
            "No rank, for lack of results": [d for d in self.defences if d not in ranked + unfit],
            "Not counted, for lack of results": [
                a for a in self.attacks if a not in self.counted()
            ],
        }
        return [f"{reason}: {', '.join(names)}." for reason, names in gaps.items() if names]

    def _standing(self, defence: str) -> Standing:
        attacks = self.counted()
        (clean, *_) = (attack for attack, kind in attacks.items() if kind == "none")
        accuracy, harms = self._mean(defence, clean, "accuracy"), {}
        for attack, kind in attacks.items():
            if kind == "backdoor":
                harms[attack] = self._mean(defence, attack, "attack_success")
            elif kind == "untargeted":
                lost = max(accuracy - self._mean(defence, attack, "accuracy"), 0)
                harms[attack] = lost / accuracy if accuracy else 0
        worst = max(harms, key=harms.__getitem__)
        return Standing(defence, worst, harms[worst], accuracy)

    def _mean(self, defence: str, attack: str, measure: str) -> float:
        return float(np.mean([getattr(each, measure) or 0 for each in self.cells[defence, attack]]))

    def ranking(self) -> list[list[str]]:
        ranked = self.ranked()
        best = max((each.accuracy for each in ranked), default=math.nan)
        header = ["Defence", "Worst attack", "Its harm %", "Rank by harm"]
        rows = [[*header, "Accuracy %", "Cost, points", "Rank by cost"]]
        for each in ranked:
            by_harm = 1 + sum(other.harm < each.harm for other in ranked)
            by_cost = 1 + sum(other.accuracy > each.accuracy for other in ranked)
            harm = [each.worst_attack, f"{100 * each.harm:.1f}", str(by_harm)]
            cost = [f"{100 * each.accuracy:.1f}", f"{100 * (best - each.accuracy):.1f}"]
            rows.append([each.defence, *harm, *cost, str(by_cost)])
        return rows

    def table(self) -> list[list[str]]:
        rows = [[d, *(self._cell(d, attack) for attack in self.attacks)] for d in self.defences]
        return [["Defence", *self.attacks], *rows]

    def _cell(self, defence: str, attack: str) -> str:
        """Attack success with its spread, (accuracy), and the lifespan; or accuracy alone."""
        results = [dict(result) for result in self.cells.get((defence, attack), ())]
        if (defence, attack) in self.inapplicable:
            return "not applicable"
        if not results:
            return _UNKNOWN
        if self.attacks[attack] != "backdoor":
            return f"({_with_spread(results, 'accuracy')})"
        accuracy = 100 * self._mean(defence, attack, "accuracy")
        lifespan = summary.cell(results, "lifespan").partition(" ±")[0]
        return f"{_with_spread(results, 'attack_success')} ({accuracy:.0f}), {lifespan}"


def _with_spread(results: Sequence[Mapping[str, Any]], measure: str) -> str:
    values = [100 * (result[measure] or 0) for result in results]
    spread = f" ± {np.std(values, ddof=1):.0f}" if len(values) > 1 else ""
    return f"{np.mean(values):.0f}{spread}"
