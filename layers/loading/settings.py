"""Frozen, typed settings, and the error that all bad input raises."""

from __future__ import annotations

import difflib
from typing import Any, Iterable, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator


class InputError(ValueError):
    """Something is wrong with a user's file, flag or setting. The message names the cause."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or a few of them."""
    names = sorted(known)
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"; did you mean '{by_lower_case[nearest[0]]}'?"
    if not names:
        return ""
    return f"; expected one of {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'{suggest(key, cls.model_fields)}")
        return given


S = TypeVar("S", bound=Settings)


def validate(kind: type[S], given: Any, where: str) -> S:
    """Build `kind` from plain values, or raise an InputError that names `where` and the key."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise InputError(f"{where}: {_describe(error.errors()[0])}") from error


def _describe(problem: Any) -> str:
    message = problem["msg"].replace("Value error, ", "")
    if problem["type"] not in ("value_error", "missing"):
        message = f"{message[0].lower()}{message[1:]}, not {problem['input']!r:.60}"
    # Pydantic also lists the branch of a union that it tried, which is no key of the user's.
    keys = [str(key) for key in problem["loc"] if str(key).isidentifier() or isinstance(key, int)]
    return f"{'.'.join(keys)}: {message}" if keys else message
