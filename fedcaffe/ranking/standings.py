"""Defences against attacks: the cells over seeds, and the harm that each defence has to fear."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Collection, Mapping, NamedTuple, Sequence

import numpy as np

from fedcaffe.methods.attacks.base import THREATS, Threat
from fedcaffe.ranking.entries import Attack
from fedcaffe.ranking.names import published_name
from fedcaffe.ranking.places import Place, places
from fedcaffe.ranking.results import Result

WITHSTOOD_UNDER = 0.3
"""A defence withstands an attack whose harm, as a mean over seeds, is under this."""
LEAST_LEARNABLE = 0.04


class Worst(NamedTuple):
    attack: str
    harms: np.ndarray
    """One for each seed."""

    @property
    def harm(self) -> float:
        return float(self.harms.mean())


@dataclass(frozen=True)
class Standings:
    defences: Sequence[str]
    attacks: Mapping[str, Attack]
    cells: Mapping[tuple[str, str], Sequence[Result]]
    """A result for each seed, by defence and attack. Cells without any are left out."""
    own: Sequence[str] = ()
    """The defences or the attacks that are being ranked."""
    inapplicable: Collection[tuple[str, str]] = ()
    """The cells whose defence cannot work under their protocol."""
    controls: Collection[str] = ()
    """The defences that take no step."""
    cohort: int = 0
    names: Mapping[str, str] = field(default_factory=dict)
    """What the table's file calls some of its entries."""

    def name(self, label: str) -> str:
        return self.names.get(label) or published_name(label)

    def results(self) -> list[Result]:
        return [result for cell in self.cells.values() for result in cell]

    @property
    def seeds(self) -> list[int]:
        return sorted({result.seed for result in self.results()})

    def values(self, defence: str, attack: str, measure: str) -> np.ndarray:
        """A cell's measure for each seed, in their order, with NaN where it has none."""
        results = sorted(self.cells[defence, attack], key=lambda result: result.seed)
        return np.array([getattr(result, measure) for result in results], float)

    @cached_property
    def unattacked(self) -> str:
        return next(label for label, attack in self.attacks.items() if attack.kind == "none")

    def accuracy(self, defence: str) -> float:
        """Without an attack."""
        return float(self.values(defence, self.unattacked, "accuracy").mean())

    def has_harm(self, defence: str, attack: str) -> bool:
        is_backdoor = self.attacks[attack].kind != "untargeted"
        is_comparable = is_backdoor or (defence, self.unattacked) in self.cells
        return (defence, attack) in self.cells and is_comparable

    def harms(self, defence: str, attack: str) -> np.ndarray:
        """For each seed, a backdoor's success, or the share of the accuracy that is lost."""
        if self.attacks[attack].kind == "untargeted" or self.is_ruined(defence, attack):
            return self._lost(defence, attack)
        return np.nan_to_num(self.values(defence, attack, "attack_success"))

    def is_ruined(self, defence: str, attack: str) -> bool:
        """Whether a backdoor has cost so much accuracy that this is its harm."""
        if self.attacks[attack].kind != "backdoor" or (defence, self.unattacked) not in self.cells:
            return False
        success = np.nan_to_num(self.values(defence, attack, "attack_success")).mean()
        return bool(self._lost(defence, attack).mean() > max(success, WITHSTOOD_UNDER))

    def _lost(self, defence: str, attack: str) -> np.ndarray:
        clean = self.values(defence, self.unattacked, "accuracy")
        lost = clean - self.values(defence, attack, "accuracy")
        return np.asarray(lost.clip(min=0) / np.where(clean, clean, 1))

    def floor_of(self, attack: str) -> str | None:
        """The entry that learns this attack's trigger, and sends no poison."""
        own = self.attacks[attack]
        floors = (label for label, other in self.attacks.items() if other.kind == "floor")
        matching = (label for label in floors if self.attacks[label].method == own.method)
        return next(matching, None) if own.kind == "backdoor" else None

    def floor(self, defence: str, attack: str) -> float | None:
        label = self.floor_of(attack)
        if label is None or (defence, label) not in self.cells:
            return None
        return float(self.harms(defence, label).mean())

    @cached_property
    def counted(self) -> dict[str, Attack]:
        """The attacks that count for a rank.

        One of the table's does if another defence than the user's has a result for it. One of the
        user's does if every defence that has met those has also met it.
        """
        harmful = {label: attack for label, attack in self.attacks.items() if attack.does_harm}
        run = {attack for defence, attack in self.cells if defence not in self.own}
        listed = [label for label in harmful if label in run and label not in self.own]
        whole = self._having([self.unattacked, *listed])
        added = [a for a in harmful if a in self.own and set(whole) <= set(self._having([a]))]
        return {label: harmful[label] for label in harmful if label in listed + added} or harmful

    def _having(self, attacks: Sequence[str]) -> list[str]:
        return [d for d in self.defences if all((d, attack) in self.cells for attack in attacks)]

    @cached_property
    def threats(self) -> list[Threat]:
        return [t for t in THREATS if any(each.threat == t for each in self.counted.values())]

    def striker_counts(self, threat: Threat | None = None) -> list[int]:
        """Those that were tried under a threat, or under any."""
        attacks = self.counted.values()
        return sorted({each.strikers for each in attacks if threat in (None, each.threat)})

    def worst(self, defence: str, threat: Threat, strikers: int | None = None) -> Worst:
        """Of the attacks that know no more than this, and have no more strikers."""
        known = THREATS[: THREATS.index(threat) + 1]
        found = (
            Worst(label, self.harms(defence, label))
            for label, attack in self.counted.items()
            if attack.threat in known and attack.strikers <= (strikers or attack.strikers)
        )
        return max(found, key=lambda each: each.harm)

    def withstood(self, defence: str, threat: Threat) -> int:
        """The most strikers, of the numbers that were tried, whose every attack it withstands."""
        counts = self.striker_counts(threat)
        held = [k for k in counts if self.worst(defence, threat, k).harm < WITHSTOOD_UNDER]
        return max(held, default=0)

    def scores(self, defence: str) -> np.ndarray:
        """For each seed, the worst harm under any threat, as a mean over numbers of strikers."""
        worst = [self.worst(defence, THREATS[-1], count) for count in self.striker_counts()]
        return np.asarray(np.mean([each.harms for each in worst], axis=0))

    @cached_property
    def complete(self) -> list[str]:
        """The defences that have all that a rank needs, by least harm and then by accuracy."""
        whole = self._having([self.unattacked, *self.counted])
        return sorted(whole, key=lambda each: (self.scores(each).mean(), -self.accuracy(each)))

    @cached_property
    def best_accuracy(self) -> float:
        known = [each for each in self.defences if (each, self.unattacked) in self.cells]
        return max(map(self.accuracy, known), default=np.nan)

    @cached_property
    def control_accuracy(self) -> float | None:
        known = [each for each in self.controls if (each, self.unattacked) in self.cells]
        return self.accuracy(known[0]) if known else None

    @cached_property
    def learnable(self) -> float:
        """The accuracy that the best defence gains on the control."""
        return 0 if self.control_accuracy is None else self.best_accuracy - self.control_accuracy

    @cached_property
    def least_accuracy(self) -> float:
        """What a rank takes: to learn half of what can be learned, if that is more than noise."""
        if self.control_accuracy is None or self.learnable < LEAST_LEARNABLE:
            return 0
        return self.control_accuracy + self.learnable / 2

    @cached_property
    def places(self) -> dict[str, Place]:
        """Of the defences that have a rank, in their order."""
        learning = [each for each in self.complete if self.accuracy(each) >= self.least_accuracy]
        return places({each: self.scores(each) for each in learning if each not in self.controls})

    def only(self, defences: Sequence[str], attacks: Collection[str]) -> Standings:
        return replace(
            self,
            defences=defences,
            attacks={label: each for label, each in self.attacks.items() if label in attacks},
            cells={
                (d, a): each
                for (d, a), each in self.cells.items()
                if d in defences and a in attacks
            },
        )

    def gaps(self) -> list[str]:
        """Sentences on what the ranking leaves out."""
        unfit = [d for d in self.defences if any((d, a) in self.inapplicable for a in self.attacks)]
        idle = [d for d in self.complete if d not in self.places and d not in self.controls]
        lacking = [d for d in self.defences if d not in self.complete and d not in unfit]
        uncounted = [a for a in self.attacks if self.attacks[a].does_harm and a not in self.counted]
        gaps = {
            f"No rank, as an accuracy under {self.least_accuracy:.1%} is less than half of what "
            "there was to learn": idle,
            "Not applicable, as they need the same participants in every round": unfit,
            "No rank, for lack of results": lacking,
            "Not counted, for lack of results": uncounted,
        }
        return [
            f"{reason}: {', '.join(dict.fromkeys(map(self.name, labels)))}."
            for reason, labels in gaps.items()
            if labels
        ]
