"""A ranking's tables, as rows of text."""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple, Sequence

from fedcaffe.methods.attacks.base import THREATS, Threat
from fedcaffe.ranking.names import ATTACKERS, THREAT_NAMES
from fedcaffe.ranking.places import Difference, holm
from fedcaffe.ranking.standings import WITHSTOOD_UNDER, Standings
from fedcaffe.ranking.wording import UNKNOWN, attack_in_words, percent, rank_in_words
from fedcaffe.runs.report import summary

RUINED = "†"


class Sheet(NamedTuple):
    title: str
    header: list[str]
    rows: dict[str, list[str]]
    """The cells after each row's label, which is a defence's or an attack's."""
    note: str
    labels: int = 1
    """How many columns are text."""
    is_detail: bool = False

    def table(self, name: Callable[[str], str] = str) -> list[list[str]]:
        return [self.header, *([name(label), *cells] for label, cells in self.rows.items())]


def sheets(standings: Standings) -> list[Sheet]:
    found = [ranking(standings), *_comparisons(standings), _detection(standings)]
    threats = [threat for threat in THREATS if _columns(standings, threat)]
    found += [_harms(standings, threat) for threat in threats]
    found += [_accuracies(standings, threat) for threat in threats]
    found += [_lifespans(standings, threat) for threat in threats]
    return [sheet for sheet in found if any(set(row) - {UNKNOWN} for row in sheet.rows.values())]


def ranking(standings: Standings) -> Sheet:
    threats = standings.threats
    graded = [threat for threat in threats if len(standings.striker_counts(threat)) > 1]
    header = ["Defence", "Rank", "Mean harm %"]
    header += [f"Worst harm %, {THREAT_NAMES[threat]}" for threat in threats]
    header += [f"Withstands, {THREAT_NAMES[threat]}" for threat in graded]
    rows = {}
    for defence in in_order(standings, standings.complete):
        place, accuracy = standings.places.get(defence), standings.accuracy(defence)
        rows[defence] = [
            rank_in_words(place) if place else UNKNOWN,
            percent(standings.scores(defence), 1),
            *(f"{100 * standings.worst(defence, threat).harm:.0f}" for threat in threats),
            *(str(standings.withstood(defence, threat)) for threat in graded),
            f"{100 * accuracy:.1f}",
            f"{100 * (standings.best_accuracy - accuracy):.1f}",
        ]
    note = [
        "Harm is a backdoor's attack success, or the share of the defence's own accuracy that an "
        "attack takes. Each threat includes the weaker ones. Defences are ranked by mean harm: the "
        "worst harm under any threat, as a mean over the numbers of strikers."
    ]
    if graded:
        note.append(
            f"A defence withstands so many strikers of {standings.cohort} if no attack of theirs "
            f"does {WITHSTOOD_UNDER:.0%} harm."
        )
    if len(standings.seeds) > 1:
        note.append(
            "Defences share a rank if a paired t-test cannot tell them from the best of that rank. "
            "In brackets are the places that those tests leave open."
        )
    note.append("Accuracy is without an attack, and cost is its gap to the best.")
    note += [over_seeds(standings), *standings.gaps()]
    return Sheet("Ranking", [*header, "Accuracy %", "Cost, points"], rows, " ".join(note))


def in_order(standings: Standings, defences: Sequence[str]) -> list[str]:
    """Those with a rank first, in its order."""
    order = dict.fromkeys([*standings.places, *standings.complete, *standings.defences])
    return [defence for defence in order if defence in defences]


def over_seeds(standings: Standings) -> str:
    seeds = ", ".join(map(str, standings.seeds))
    if len(standings.seeds) == 1:
        return f"Figures are of seed {seeds} alone."
    return f"Figures are means over seeds {seeds}, and ± is their 95% interval."


def _comparisons(standings: Standings) -> Iterator[Sheet]:
    """Each of the user's defences against every other, on paired seeds."""
    for own in (each for each in standings.own if each in standings.places):
        others = [each for each in standings.places if each != own]
        found = [Difference.of(standings.scores(own), standings.scores(each)) for each in others]
        ps = [each.p for each in found if each.p is not None]
        rows = {}
        for other, difference, p, adjusted in zip(others, found, ps, holm(ps)):
            gaps = standings.scores(own) - standings.scores(other)
            said = ("not apart", "worse", "better")[difference.sign]
            rows[other] = [said, percent(gaps, 1), _p_value(p), _p_value(adjusted)]
        name = standings.name(own)
        header = ["Against", f"{name} is", "Difference in mean harm", "p", "p after Holm"]
        note = (
            f"The mean harm of {name} less the other's, in points, with its 95% interval and the "
            "p-value of a two-sided t-test on paired seeds. Holm's method allows for the number of "
            "tests; the words do not."
        )
        yield Sheet(f"{name} against each other defence", header, rows, note, labels=2)


def _p_value(p: float) -> str:
    return f"{p:.3f}" if p >= 0.001 else "< 0.001"


def _detection(standings: Standings) -> Sheet:
    threats, rows = standings.threats, {}
    for defence in in_order(standings, standings.complete):
        worst = [standings.worst(defence, threat).attack for threat in threats]
        rates = [standings.values(defence, attack, "attackers_stopped") for attack in worst]
        rates.append(standings.values(defence, standings.unattacked, "honest_wronged"))
        cells = [percent(each, with_interval=False) for each in rates]
        rows[defence] = [attack_in_words(standings, worst[-1]), *cells]
    header = ["Defence", "Worst attack", *(f"TPR %, {THREAT_NAMES[t]}" for t in threats), "FPR %"]
    note = (
        "The true positive rate (TPR) is the share of strikers that are stopped, in the worst "
        "attack under each threat. The false positive rate (FPR) is that of honest participants, "
        "without an attack. One is stopped if it gets under half of an equal weight, and under "
        "half of its images' share."
    )
    return Sheet("Whom each defence stops", header, rows, note, labels=2)


def _columns(standings: Standings, threat: Threat) -> list[str]:
    """A threat's attacks that have any result."""
    run = {attack for _, attack in standings.cells}
    attacks = {label: each for label, each in standings.attacks.items() if label in run}
    return [label for label, each in attacks.items() if each.does_harm and each.threat == threat]


def with_floors(standings: Standings, attacks: Sequence[str]) -> list[str]:
    """Each learned trigger's floor, before the first attack that has it."""
    pairs = ((standings.floor_of(label), label) for label in attacks)
    return list(dict.fromkeys(label for pair in pairs for label in pair if label))


def _by_attack(
    standings: Standings, title: str, attacks: Sequence[str], cell: Callable[[str, str], str]
) -> Sheet:
    met = [d for d in standings.defences if any((d, a) in standings.cells for a in attacks)]
    rows = {
        defence: [cell(defence, a) if (defence, a) in standings.cells else UNKNOWN for a in attacks]
        for defence in in_order(standings, met)
    }
    header = [attack_in_words(standings, label, with_threat=False) for label in attacks]
    return Sheet(title, ["Defence", *header], rows, over_seeds(standings))


def _harms(standings: Standings, threat: Threat) -> Sheet:
    def cell(defence: str, attack: str) -> str:
        if not standings.has_harm(defence, attack):
            return UNKNOWN
        mark = RUINED if standings.is_ruined(defence, attack) else ""
        return percent(standings.harms(defence, attack)) + mark

    attacks = with_floors(standings, _columns(standings, threat))
    sheet = _by_attack(standings, f"Harm % of {ATTACKERS[threat]}", attacks, cell)
    note = ["Harm is measured when the attack ends.", sheet.note]
    if any(standings.attacks[label].kind == "floor" for label in attacks):
        note.append("A floor is a learned trigger's success when the strikers send clean updates.")
    if any(RUINED in text for row in sheet.rows.values() for text in row):
        note.append(f"{RUINED} marks a ruined model, whose harm is the share of accuracy lost.")
    return sheet._replace(note=" ".join(note))


def _accuracies(standings: Standings, threat: Threat) -> Sheet:
    def cell(defence: str, attack: str) -> str:
        return percent(standings.values(defence, attack, "accuracy"), 1)

    attacks = [standings.unattacked, *_columns(standings, threat)]
    sheet = _by_attack(standings, f"Accuracy % under {ATTACKERS[threat]}", attacks, cell)
    return sheet._replace(is_detail=True)


def _lifespans(standings: Standings, threat: Threat) -> Sheet:
    def cell(defence: str, attack: str) -> str:
        return summary.cell(list(map(dict, standings.cells[defence, attack])), "lifespan")

    attacks = [a for a in _columns(standings, threat) if standings.attacks[a].kind == "backdoor"]
    sheet = _by_attack(standings, f"Lifespan under {ATTACKERS[threat]}", attacks, cell)
    note = "Rounds after the last strike until attack success is under 50%; ≥ if a run ended first."
    return sheet._replace(note=f"{note} {sheet.note}", is_detail=True)
