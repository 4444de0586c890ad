"""Turns settings from Python, such as a class or an instance, into what a file could hold."""

from __future__ import annotations

import json
from typing import Any, Mapping

from fedcaffe.methods.attacks.adversaries import ADVERSARIES
from fedcaffe.methods.attacks.sending import SENDINGS
from fedcaffe.methods.attacks.training import TRAININGS
from fedcaffe.methods.clients import CLIENTS
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.optimizers import OPTIMIZERS
from fedcaffe.methods.rates import RATE_SCHEDULES
from fedcaffe.methods.repairs import REPAIRS
from fedcaffe.nets.text_models import TEXT_MODELS
from layers.data.partition import PARTITIONS
from layers.loading.plugins import Choice
from layers.loading.python_objects import name_of
from layers.loading.settings import InputError
from layers.poisoning.poison import TRIGGERS
from layers.user_code import notebook

_REGISTRIES: list[Mapping[str, type[Choice]]] = [
    ADVERSARIES,
    CLIENTS,
    DEFENCES,
    OPTIMIZERS,
    PARTITIONS,
    RATE_SCHEDULES,
    REPAIRS,
    SENDINGS,
    TEXT_MODELS,
    TRAININGS,
    TRIGGERS,
]
_BUILT_IN = {kind: name for registry in _REGISTRIES for name, kind in registry.items()}


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as YAML would give them, without NumPy's numbers, tuples, paths or objects."""
    named: dict[str, Any] = {}

    def as_plain(value: Any) -> Any:
        if isinstance(value, Choice):
            return {"name": _class_name(type(value)), **_options(value)}
        if isinstance(value, type) and issubclass(value, Choice):
            return _class_name(value)
        if callable(value):
            return name_of(value, named)
        if isinstance(value, range):
            return list(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return dict(json.loads(json.dumps(dict(values), default=as_plain)))


def _class_name(kind: type[Choice]) -> str:
    return _BUILT_IN.get(kind) or notebook.import_name(kind) or notebook.written_out(kind)


def _options(choice: Choice) -> dict[str, Any]:
    """The options that an instance was given, if they are all that sets it apart."""
    kind = type(choice)
    try:
        options = choice.model_dump(mode="json", exclude_unset=True, exclude={"name"})
        is_same = kind.model_validate(options).model_dump() == {**choice.model_dump(), "name": ""}
    except (ValueError, TypeError):
        is_same = False
    if not is_same:
        raise InputError(
            f"{kind.__name__}: a run stores its options as text, and they do not come back the "
            "same; use numbers, text and lists of them, and a file's name for an array"
        )
    fresh = kind.model_validate(options).__pydantic_private__ or {}
    for key, value in (choice.__pydantic_private__ or {}).items():
        if isinstance(value, (int, float, str, list, dict)) and repr(value) != repr(fresh.get(key)):
            raise InputError(f"{kind.__name__}: its {key} has been set; make that an option")
    return options
