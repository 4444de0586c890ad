"""Lets a stored run keep the options that it recorded, where today's defaults are others."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, NamedTuple, TypeVar

from fedcaffe.config import formats, migration
from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.config.first_defaults import first_defaults
from layers.loading.plugins import Choice

C = TypeVar("C", bound=Choice)


class Recorded(NamedTuple):
    folder: Path
    info: Mapping[str, Any]
    resumes: bool
    """Whether the run itself goes on. It then also keeps what it derived from its schedule."""

    @property
    def settings(self) -> dict[str, Any]:
        return migration.flat_settings(self.info)


def recorded_in(folder: Path, resumes: bool = True) -> Recorded | None:
    """What the run in this folder has recorded, if there is one."""
    if not formats.is_run(folder):
        return None
    return Recorded(folder, formats.read_info(folder), resumes)


def keeping(experiment: ExperimentSettings, recorded: Recorded) -> ExperimentSettings:
    """The experiment, with the recorded values for its methods' options that were not given."""

    settings = recorded.settings

    def options_of(key: str) -> dict[str, Any]:
        own = (name for name in settings if name.startswith(f"{key}."))
        return {name[len(key) + 1 :]: settings[name] for name in own}

    attack = experiment.attack
    by_name = {each["name"]: each for each in settings.get("attack.training") or ()}
    kept: dict[str, Any] = {
        "method": _kept(attack.method, options_of("attack.method")),
        "sending": _kept(attack.sending, options_of("attack.sending")),
        "training": [_kept(each, by_name.get(each.name, {})) for each in attack.training],
    }
    defences = []
    for key, given in experiment.defences.items():
        options = options_of(key)
        defence = _kept(given, options)
        if recorded.resumes and defence.name == options.get("name"):
            derived = {option: options.get(option) for option in defence.left_to_the_run()}
            defence = defence.model_copy(update=derived)
        defences.append(defence)
    experiment = experiment.with_defences(defences)
    return experiment.model_copy(update={"attack": attack.model_copy(update=kept)})


def _kept(method: C, options: Mapping[str, Any]) -> C:
    if options.get("name") != method.name:
        return method
    today = method.model_dump(mode="json")
    earlier = {
        key: first
        for key, first in first_defaults(type(method)).items()
        if key not in method.model_fields_set and options.get(key, first) == first != today[key]
    }
    if not earlier:
        return method
    given = method.model_dump(exclude_unset=True)
    return method.model_validate({**given, **earlier})
