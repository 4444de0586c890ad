"""A ranking's result in plain words."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from fedcaffe.methods.attacks.base import THREATS, Threat
from fedcaffe.ranking.names import ATTACKERS
from fedcaffe.ranking.places import Difference
from fedcaffe.ranking.standings import WITHSTOOD_UNDER, Standings
from fedcaffe.ranking.wording import attack_in_words, counted, rank_in_words


def verdict(standings: Standings) -> list[str]:
    """A paragraph for each of the user's methods or, without any, on the table and its leader."""
    defences = [label for label in standings.defences if label in standings.own]
    attacks = [
        a for a in standings.own if a in standings.attacks and standings.attacks[a].does_harm
    ]
    paragraphs = [_on_defence(standings, label) for label in defences]
    paragraphs += [_on_attack(standings, label) for label in attacks if not defences]
    if not standings.own and standings.places:
        leader = next(iter(standings.places))
        paragraphs += [_on_table(standings), _on_defence(standings, leader)]
    return list(filter(None, map(" ".join, paragraphs)))


def _on_defence(standings: Standings, defence: str) -> Iterator[str]:
    name, attacks = standings.name(defence), standings.attacks
    met = [a for a in attacks if attacks[a].does_harm and (defence, a) in standings.cells]
    asked = [label for label in met if label in standings.own]
    if asked or defence not in standings.complete:
        for label in asked or met:
            yield f"Against {name}, {_outcome(standings, defence, label, with_threat=True)}."
        if defence not in standings.complete:
            yield f"{name} has no rank, as it has not met every attack."
        return
    breaking = [a for a in met if standings.harms(defence, a).mean() >= WITHSTOOD_UNDER]
    if defence not in standings.places:
        yield f"{name} has no rank: it learns too little for its harm to mean anything."
    elif breaking:
        weakest = min((attacks[label].threat for label in breaking), key=THREATS.index)
        yield f"{name} falls to {ATTACKERS[weakest]}."
    else:
        yield f"{name} holds every attack here under {WITHSTOOD_UNDER:.0%}."
    for label in (label for label in breaking if label not in standings.counted):
        yield f"Outside the ranking, {_outcome(standings, defence, label, with_threat=True)}."
    for threat in standings.threats:
        yield _under(standings, defence, threat)
    yield _cost(standings, defence)
    if defence in standings.places:
        yield _place(standings, defence)


def _under(standings: Standings, defence: str, threat: Threat) -> str:
    """How many strikers it withstands, and what the fewest that break it achieve."""
    held, worst = standings.withstood(defence, threat), standings.worst(defence, threat)
    is_broken = worst.harm >= WITHSTOOD_UNDER
    fewest = standings.striker_counts(threat)[0]
    for count in reversed([each for each in standings.striker_counts() if each >= fewest]):
        if (found := standings.worst(defence, threat, count)).harm >= WITHSTOOD_UNDER:
            worst = found
    with_threat = standings.attacks[worst.attack].threat != threat
    outcome = _outcome(standings, defence, worst.attack, with_threat)
    withstood = f"it withstands {counted(held, 'striker')} of {standings.cohort}"
    if not held:
        return f"Against {ATTACKERS[threat]}, {outcome}."
    if is_broken:
        return f"Against {ATTACKERS[threat]}, {withstood}, but {outcome}."
    return f"Against {ATTACKERS[threat]}, {withstood}, the most that were tried: {outcome}."


def _outcome(standings: Standings, defence: str, label: str, with_threat: bool) -> str:
    words = attack_in_words(standings, label, with_threat)
    accuracy = standings.values(defence, label, "accuracy").mean()
    if standings.attacks[label].kind == "untargeted" or standings.is_ruined(defence, label):
        return f"{words} leaves an accuracy of {accuracy:.0%}"
    harm, floor = standings.harms(defence, label).mean(), standings.floor(defence, label)
    beside = "" if floor is None else f", over a floor of {floor:.0%}"
    return f"{words} reaches {harm:.0%} attack success{beside}, at {accuracy:.0%} accuracy"


def _cost(standings: Standings, defence: str) -> str:
    accuracy = standings.accuracy(defence)
    wronged = np.nan_to_num(standings.values(defence, standings.unattacked, "honest_wronged"))
    return (
        f"Without an attack its accuracy is {accuracy:.1%}, a cost of "
        f"{100 * (standings.best_accuracy - accuracy):.1f} points, and it stops "
        f"{wronged.mean():.0%} of the honest participants."
    )


def _place(standings: Standings, defence: str) -> str:
    places = standings.places
    said = f"Its rank is {rank_in_words(places[defence])} of {len(places)}"
    if len(standings.seeds) == 1 or len(places) == 1:
        return f"{said}."
    own, others = standings.scores(defence), [each for each in places if each != defence]
    signs = [Difference.of(own, standings.scores(other)).sign for other in others]
    return (
        f"{said}: on paired seeds it is better than {signs.count(-1)} of the others, worse than "
        f"{signs.count(1)}, and cannot be told from {signs.count(0)}."
    )


def _on_attack(standings: Standings, label: str) -> Iterator[str]:
    met = [d for d in standings.defences if standings.has_harm(d, label)]
    met = [defence for defence in met if defence not in standings.controls]
    held = [d for d in met if standings.harms(d, label).mean() < WITHSTOOD_UNDER]
    yield (
        f"{attack_in_words(standings, label)} does {WITHSTOOD_UNDER:.0%} harm or more to "
        f"{len(met) - len(held)} of {counted(len(met), 'defence')}."
    )
    if held:
        yield f"These withstand it: {', '.join(map(standings.name, held))}."
    whole = [defence for defence in met if defence in standings.complete]
    strongest = standings.threats[-1]
    if worst := [d for d in whole if standings.worst(d, strongest).attack == label]:
        yield f"It is the table's worst attack on {', '.join(map(standings.name, worst))}."


def _on_table(standings: Standings) -> Iterator[str]:
    yield f"{counted(len(standings.places), 'defence')} can be ranked."
    for threat in standings.threats:
        held = [standings.withstood(defence, threat) for defence in standings.places]
        counts = [
            f"{sum(most >= count for most in held)} can withstand {counted(count, 'striker')}"
            for count in standings.striker_counts(threat)
        ]
        yield f"Against {ATTACKERS[threat]}, {', '.join(counts)}."
