"""What each setting bears on. Whatever compares runs, or shares work between them, asks here."""

from __future__ import annotations

import re
from enum import Enum
from functools import lru_cache
from typing import Any, Mapping


class Role(Enum):
    """With a pattern for the start of its flat keys. The first that matches counts."""

    SEED = "seed"
    LENGTH = "rounds"
    REPORT = "report|tensorboard"
    OUTPUT = "save_updates|save_rounds|reference_csv"
    TEST_IMAGES = r"evaluation\.images"
    MEASURING = "evaluation"
    ADVERSARY = r"attack\.method"
    BACKDOOR = r"attack\.extra_data|layers\..*\.(trigger|target|per_batch|sources)"
    """The part of an attack that also decides how it is scored."""
    ATTACK = "attack"
    DEFENCE = "defence|clip|noise"
    SERVER = "server_rate|server_optimizer|local_rounds|client"
    REPAIR = "repair"
    MODULES = "modules"
    TRAINING = ".*"
    """All else, which is what shapes the warm-up beside the seed."""


@lru_cache(maxsize=4096)
def role_of(key: str) -> Role:
    return next(role for role in Role if re.match(rf"({role.value})(\.|$)", key))


def only(settings: Mapping[str, Any], *roles: Role) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if role_of(key) in roles}


def without(settings: Mapping[str, Any], *roles: Role) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if role_of(key) not in roles}
