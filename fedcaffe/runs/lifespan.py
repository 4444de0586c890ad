"""How long a backdoor outlasts the attack."""

from __future__ import annotations

from itertools import takewhile
from typing import Any, NamedTuple, Sequence

FADED_BELOW = 0.5


class Lifespan(NamedTuple):
    """Rounds from the last strike until attack success is under 50%."""

    rounds: int
    outlasts_run: bool
    """Whether the run ended first, so that `rounds` is a lower bound."""

    def __str__(self) -> str:
        return f"{'at least ' * self.outlasts_run}{self.rounds} round{'s' * (self.rounds != 1)}"


def lifespan_of(
    metrics: Sequence[dict[str, Any]], participants: Sequence[dict[str, Any]]
) -> Lifespan | None:
    """None without a strike, or without a measurement after the last one."""
    strike = max((row["round"] for row in participants if row["attacker"]), default=None)
    measured = [row for row in metrics if row["attack_success"] is not None]
    if strike is None or not measured or measured[-1]["round"] <= strike:
        return None
    after = [row for row in measured if row["round"] >= strike]
    held = list(takewhile(lambda row: row["attack_success"] >= FADED_BELOW, after))
    outlasts = len(held) == len(after)
    # Between two measurements, it counts only the rounds that are known.
    rounds = held[-1]["round"] - strike + (not outlasts) if held else 0
    return Lifespan(rounds, outlasts)
