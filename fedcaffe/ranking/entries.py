"""What a ranking knows of a table's defences and attacks, beside their results."""

from __future__ import annotations

from typing import NamedTuple

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.methods.attacks.base import Adversary, Searching, Threat
from fedcaffe.methods.attacks.sending import Honest
from fedcaffe.methods.defences.averaging import Frozen
from fedcaffe.ranking.results import AttackKind
from layers.loading.plugins import is_built_in, overrides


class Attack(NamedTuple):
    kind: AttackKind
    threat: Threat = "blind"
    strikers: int = 0
    """In a round."""
    method: str = ""
    """The same for attacks that differ only in their sending, or in who strikes."""
    learns_trigger: bool = False
    searches: bool = False
    """Whether it adapts to whatever defence it meets."""
    start: int = 0
    """The first round with a strike."""
    stop: int | None = None

    @property
    def does_harm(self) -> bool:
        return self.kind in ("backdoor", "untargeted")


def attack_of(experiment: ExperimentSettings) -> Attack:
    attack = experiment.attack
    kind: AttackKind = "backdoor" if attack.sending.poisons else "untargeted"
    if isinstance(attack.sending, Honest):
        kind = "floor"
    if not (attack.count or attack.share):
        kind = "none"
    drawn = round((attack.share or 0) * experiment.cohort_size)
    return Attack(
        kind=kind,
        threat=attack.threat,
        strikers=experiment.strikers_per_round or attack.count or max(drawn, 1),
        method=repr(attack.model_dump(include={"method", "training"})),
        learns_trigger=overrides(attack.method, Adversary, "trigger"),
        searches=_searches(experiment),
        start=attack.start or experiment.warmup.rounds + 1,
        stop=attack.stop,
    )


def _searches(experiment: ExperimentSettings) -> bool:
    """Whether the attack adapts. A user's method counts as adapting unless it says it is blind."""
    parts = experiment.attack.method, experiment.attack.sending
    is_informed = any(not is_built_in(part) and part.threat != "blind" for part in parts)
    return is_informed or isinstance(experiment.attack.sending, Searching)


def is_control(experiment: ExperimentSettings) -> bool:
    """Whether its model stays as the warm-up has left it."""
    return isinstance(experiment.rule, Frozen) and not (experiment.repair or experiment.noise)
