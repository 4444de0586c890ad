"""Which version of each method's rule a run follows.

When a correction changes what a method does on the same settings, raise its version here. Stored
rows of the earlier rule then no longer match, and its runs no longer resume.
"""

from __future__ import annotations

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.methods.attacks.iba import IBA
from fedcaffe.methods.attacks.sending import Bounded
from fedcaffe.methods.attacks.tailored import MinMax, MinSum
from fedcaffe.methods.attacks.untargeted import ALIE
from fedcaffe.methods.defences.fl_wbc import FLWBC
from fedcaffe.methods.defences.fldetector import FLDetector
from fedcaffe.methods.defences.lockdown import Lockdown
from fedcaffe.methods.defences.signs import AlignIns, SignGuard
from fedcaffe.methods.defences.whole_model import CRFL
from layers.loading.plugins import Choice

# With a space, so that no option can have this name.
RULE_VERSION = "rule version"
_VERSIONS: dict[type, int] = {
    AlignIns: 2,
    SignGuard: 2,
    FLDetector: 2,
    Lockdown: 2,
    ALIE: 2,
    IBA: 2,
}


def rule_versions(experiment: ExperimentSettings) -> dict[str, int]:
    """The versions as flat settings, but for those that are still the first."""
    attack = experiment.attack
    chosen: dict[str, Choice] = {
        **experiment.defences,
        "attack.method": attack.method,
        "attack.sending": attack.sending,
    }
    versions = {f"{key}.{RULE_VERSION}": _version(each, experiment) for key, each in chosen.items()}
    return {key: version for key, version in versions.items() if version > 1}


def _version(method: Choice, experiment: ExperimentSettings) -> int:
    """A method's version. Some corrections bear only on runs with certain other settings."""
    if isinstance(method, FLWBC) and experiment.local_epochs > 1:
        return 2
    has_crfl = any(isinstance(defence, CRFL) for defence in experiment.defences.values())
    if isinstance(method, Bounded) and not method.bound and has_crfl:
        return 2
    if isinstance(method, (MinMax, MinSum)) and experiment.needs_gradients:
        return 2
    return max(_VERSIONS.get(base, 1) for base in type(method).__mro__)
