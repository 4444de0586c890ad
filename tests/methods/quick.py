"""Settings under which each published method runs on the tiny project in a moment."""

from fedcaffe.methods.attacks.adversaries import ADVERSARIES
from fedcaffe.methods.defences import DEFENCES

_ATTACKS = {
    "a3fl": {"attack.method.passes": 2, "attack.method.unlearning_epochs": 1},
    "iba": {"attack.method.threshold": 0, "attack.method.epochs": 1},
    "chameleon": {"attack.method.last_epochs": 1},
    "label_flip": {"layers.poison.target": 2},  # It has four classes.
}
_DEFENCES = {
    "bulyan": {"assumed_attackers": 1},
    "indicator": {"images": 16, "epochs": 2},
    "fldetector": {"window": 1},
    "lockdown": {"drop": 0.2, "horizon": 5},
    "fl_wbc": {"scale": 0.04},
    "crfl": {"votes": 2},
}
ATTACKS = {
    name: {"attack.method.name": name, "attack.epochs": 1, **_ATTACKS.get(name, {})}
    for name in ADVERSARIES
}
DEFENDING = {
    name: {
        "defence": {"name": name, **_DEFENCES.get(name, {})},
        **({"cohort_mode": "fixed"} if kind.needs_fixed_cohort else {}),
    }
    for name, kind in DEFENCES.items()
}
