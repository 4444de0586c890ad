"""Attacks and numbers as a report's sentences and cells give them."""

from __future__ import annotations

import numpy as np

from fedcaffe.ranking.names import THREAT_NAMES
from fedcaffe.ranking.places import Place
from fedcaffe.ranking.standings import Standings
from fedcaffe.runs.report.summary import Interval

UNKNOWN = "–"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def attack_in_words(standings: Standings, label: str, with_threat: bool = True) -> str:
    """Its name, with its threat and its strikers where the table has several of those."""
    attack, details = standings.attacks[label], []
    harmful = [each for each in standings.attacks.values() if each.does_harm]
    if attack.kind == "floor":
        return f"{standings.name(label)}, floor"
    if with_threat and len({each.threat for each in harmful}) > 1:
        details.append(THREAT_NAMES[attack.threat])
    if len({each.strikers for each in harmful}) > 1:
        details.append(counted(attack.strikers, "striker"))
    is_bare = attack.kind == "none" or not details
    return standings.name(label) if is_bare else f"{standings.name(label)} ({', '.join(details)})"


def percent(values: np.ndarray, digits: int = 0, with_interval: bool = True) -> str:
    """The mean over seeds, with half its 95% interval."""
    known = 100 * values[~np.isnan(values)]
    if not len(known):
        return UNKNOWN
    mean, margin = Interval.of(known.tolist())
    has_interval = with_interval and len(known) > 1
    return f"{mean:.{digits}f} ± {margin:.{digits}f}" if has_interval else f"{mean:.{digits}f}"


def rank_in_words(place: Place) -> str:
    is_certain = place.best == place.worst
    return str(place.rank) if is_certain else f"{place.rank} ({place.best}–{place.worst})"
