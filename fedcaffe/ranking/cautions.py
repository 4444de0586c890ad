"""Signs that a ranking's figure for a defence may be too kind."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from fedcaffe.methods.attacks.base import THREATS
from fedcaffe.ranking.standings import LEAST_LEARNABLE, WITHSTOOD_UNDER, Standings
from fedcaffe.ranking.wording import attack_in_words

_NOTABLE, _WIDE, _SATURATED = 0.05, 0.3, 0.9
_LAST_SHARE = 1 / 3
"""Of the attack's rounds, over which a rise is looked for."""

_WEAKER = "An attack did less harm than the same one with less knowledge, so its search fell short"
_RISING = "Attack success was still rising, so a longer attack would do more harm"
_SEEDS = "The seeds disagree, so the mean hides a worse case"


class Caution(NamedTuple):
    sign: str
    defence: str
    detail: str


def cautions(standings: Standings) -> list[str]:
    """Sentences on the table, and then in detail on the user's defences, or on all in brief."""
    own = [each for each in standings.own if each in standings.complete]
    found = [c for defence in own or standings.places for c in _of_defence(standings, defence)]
    lines = list(_of_table(standings))
    for sign in (_WEAKER, _RISING, _SEEDS):
        chosen = [each for each in found if each.sign == sign]
        names = [standings.name(each.defence) for each in chosen]
        detailed = [f"{name} against {each.detail}" for name, each in zip(names, chosen)]
        if chosen:
            listed = "; ".join(detailed) if own else ", ".join(dict.fromkeys(names))
            lines.append(f"{sign}: {listed}.")
    return lines


def _of_table(standings: Standings) -> Iterator[str]:
    attacks = standings.counted
    if not any(attack.searches for attack in attacks.values()):
        yield "No attack here adapts to the defence. One that does may do far more harm."
    if len(standings.seeds) == 1:
        yield "There is one seed, so no figure has an interval, and no difference is tested."
    if standings.control_accuracy is None:
        yield "There is no result for frozen, so a defence that learns nothing can rank first."
    elif standings.learnable < LEAST_LEARNABLE:
        yield "The model has next to nothing left to learn, so a defence may rank first by idling."
    learned = [label for label, attack in attacks.items() if attack.learns_trigger]
    if bare := [label for label in learned if standings.floor_of(label) is None]:
        names = ", ".join(dict.fromkeys(map(standings.name, bare)))
        yield f"These learn a trigger, whose success without any poison is not measured: {names}."


def _of_defence(standings: Standings, defence: str) -> Iterator[Caution]:
    for label in standings.counted:
        if weaker := _weaker(standings, defence, label):
            yield Caution(_WEAKER, defence, weaker)
    deciding = (
        standings.worst(defence, threat, count)
        for threat in standings.threats
        for count in standings.striker_counts(threat)
    )
    for label, harms in dict(deciding).items():
        words = attack_in_words(standings, label)
        before, after = _last_rise(standings, defence, label)
        if before + _NOTABLE < after < _SATURATED:
            yield Caution(_RISING, defence, f"{words}, from {before:.0%} to {after:.0%}")
        straddles = harms.mean() < WITHSTOOD_UNDER <= harms.max()
        if straddles or np.ptp(harms) > _WIDE:
            yield Caution(_SEEDS, defence, f"{words}, {harms.min():.0%} to {harms.max():.0%}")


def _weaker(standings: Standings, defence: str, label: str) -> str | None:
    """How a searching attack compares with one that knows less, if it does notably less harm."""
    attack, harm = standings.attacks[label], standings.harms(defence, label).mean()
    if not attack.searches:
        return None
    known_less = THREATS[: THREATS.index(attack.threat)]
    rivals = [
        standings.harms(defence, other).mean()
        for other, rival in standings.counted.items()
        if rival.threat in known_less
        and (rival.method, rival.strikers, rival.kind)
        == (attack.method, attack.strikers, attack.kind)
    ]
    if max(rivals, default=0) <= harm + _NOTABLE:
        return None
    return f"{attack_in_words(standings, label)}, {harm:.0%} and not {max(rivals):.0%}"


def _last_rise(standings: Standings, defence: str, label: str) -> tuple[float, float]:
    """A backdoor's mean success before the last third of the attack, and at its end."""
    attack, results = standings.attacks[label], standings.cells[defence, label]
    curves = [result.success_curve for result in results]
    shared = sorted(set(curves[0]).intersection(*curves))
    rounds = [round for round in shared if attack.start <= round <= (attack.stop or round)]
    if attack.kind != "backdoor" or len(rounds) < 2:
        return 0, 0
    since = rounds[-1] - _LAST_SHARE * (rounds[-1] - attack.start + 1)
    first = min(rounds[:-1], key=lambda round: abs(round - since))
    before, after = np.mean([[curve[first], curve[rounds[-1]]] for curve in curves], axis=0)
    return float(before), float(after)
