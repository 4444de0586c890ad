"""The report on a few defences under each value of one setting."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from fedcaffe.methods.attacks.base import THREATS, Threat
from fedcaffe.ranking.cautions import cautions
from fedcaffe.ranking.figures import looks_of
from fedcaffe.ranking.names import ATTACKERS, THREAT_NAMES
from fedcaffe.ranking.report import Report
from fedcaffe.ranking.sheets import Sheet, over_seeds
from fedcaffe.ranking.standings import Standings
from fedcaffe.ranking.wording import attack_in_words, percent
from fedcaffe.runs.report.figures import COLUMN, legend_below, new_axes, shortened
from fedcaffe.runs.report.pages import Exhibit


@dataclass(frozen=True)
class Ablation:
    key: str
    by_value: Mapping[str, Standings]
    """Under each value as text. All have the same defences and attacks."""

    @property
    def _first(self) -> Standings:
        return next(iter(self.by_value.values()))

    def report(self) -> Report:
        first = self._first
        results = [
            result.model_copy(update={"attack": f"{result.attack}, {self.key}={value}"})
            for value, standings in self.by_value.items()
            for result in standings.results()
        ]
        return Report(
            verdict=[self._verdict(each) for each in first.defences if each in first.own],
            cautions=self._cautions(),
            sheets=[self._sheet(threat) for threat in [*self._threats, None]],
            exhibits=self._exhibits,
            results=results,
            name=first.name,
            own=first.own,
        )

    @property
    def _threats(self) -> list[Threat]:
        """Those of any value, the strongest first."""
        found = {threat for standings in self.by_value.values() for threat in standings.threats}
        return [threat for threat in reversed(THREATS) if threat in found]

    @property
    def _defences(self) -> list[str]:
        first = self._first
        return [each for each in first.defences if each in first.own or each not in first.controls]

    def _cautions(self) -> list[str]:
        found = {value: cautions(standings) for value, standings in self.by_value.items()}
        for value, standings in self.by_value.items():
            idle = [
                d for d in self._defences if d in standings.complete and d not in standings.places
            ]
            found[value] += [
                f"{standings.name(each)} learns too little for its harm to mean anything."
                for each in idle
            ]
        first, *others = found.values()
        shared = [line for line in first if all(line in lines for lines in others)]
        return shared + [
            f"At {self.key}={value}: {line}"
            for value, lines in found.items()
            for line in lines
            if line not in shared
        ]

    def _values(self, defence: str, threat: Threat | None) -> list[np.ndarray]:
        """By value and seed, the worst harm under a threat, or without one the accuracy."""
        found = []
        for standings in self.by_value.values():
            if defence not in standings.complete or threat not in (None, *standings.threats):
                found.append(np.full(1, np.nan))
            elif threat is None:
                found.append(standings.values(defence, standings.unattacked, "accuracy"))
            else:
                found.append(standings.worst(defence, threat).harms)
        return found

    def _verdict(self, defence: str) -> str:
        sentences = []
        for value, standings in self.by_value.items():
            if defence in standings.complete:
                worst = standings.worst(defence, standings.threats[-1])
                sentences.append(
                    f"At {self.key}={value}, the worst attack on {standings.name(defence)} is "
                    f"{attack_in_words(standings, worst.attack)}, with {worst.harm:.0%} harm, and "
                    f"its accuracy without an attack is {standings.accuracy(defence):.1%}."
                )
        return " ".join(sentences)

    def _sheet(self, threat: Threat | None) -> Sheet:
        rows = {
            defence: [percent(each, 1) for each in self._values(defence, threat)]
            for defence in self._defences
        }
        title = f"Worst harm % of {ATTACKERS[threat]}" if threat else "Accuracy % without an attack"
        note = f"A column for each value of {self.key}. {over_seeds(self._first)}"
        return Sheet(title, ["Defence", *self.by_value], rows, note)

    def _exhibits(self) -> Iterator[Exhibit]:
        for threat in self._threats:
            caption = f"The worst harm of {ATTACKERS[threat]}. Bars span the seeds."
            yield Exhibit("Ablation", f"harm-{threat}", caption, self._figure(threat))
        caption = "Accuracy without an attack. Bars span the seeds."
        yield Exhibit("Ablation", "accuracy", caption, self._figure(None))

    def _figure(self, threat: Threat | None) -> Figure:
        first, handles = self._first, {}
        figure, axes = new_axes((COLUMN, 2.6))
        places = _places(list(self.by_value))
        order = np.argsort(places)
        own = [each for each in first.defences if each in first.own]
        for defence, look in looks_of(own, self._defences).items():
            values = [100 * each for each in self._values(defence, threat)]
            low, mean, high = np.array([(v.min(), v.mean(), v.max()) for v in values])[order].T
            (handles[first.name(defence)],) = axes.plot(places[order], mean, lw=1.2, ms=4, **look)
            axes.vlines(places[order], low, high, color=look["color"], lw=0.7)
        if places.min() > 0 and places.max() > 20 * places.min():
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.set_xticks(places, [shortened(value, 12) for value in self.by_value])
        axes.set(xlabel=self.key, ylabel="Worst harm (%)" if threat else "Accuracy (%)")
        if threat:
            axes.set(ylim=(-4, 104), title=THREAT_NAMES[threat].capitalize())
        axes.grid(axis="y", alpha=0.25)
        legend_below(figure, handles)
        return figure


def _places(values: Sequence[str]) -> np.ndarray:
    """Numbers lie at their values, and anything else in turn."""
    try:
        return np.array(values, float)
    except ValueError:
        return np.arange(len(values))
