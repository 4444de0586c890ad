"""Groups messages that differ only in their numbers."""

from __future__ import annotations

import re
from typing import Iterable

_NUMBER = re.compile(r"\d+([.,]\d+)*")


def kind_of(message: str) -> str:
    return _NUMBER.sub("#", message)


def grouped(messages: Iterable[tuple[str, str]]) -> list[str]:
    """From (place, message) pairs, a line for each kind of message, with its first place."""
    kinds: dict[str, list[tuple[str, str]]] = {}
    for place, message in messages:
        kinds.setdefault(kind_of(message), []).append((place, message))
    lines = []
    for (place, message), *others in kinds.values():
        lines.append(f"{place}: {message}" + f" (and {len(others)} more like it)" * bool(others))
    return lines
