"""Which of an adaptive attack's options have a turn in a strike, and with how many tries."""

from __future__ import annotations

import math
from typing import Mapping

import numpy as np

from fedcaffe.methods.state import MethodState

_CHALLENGERS_TRIES = 3
_RENEWAL = 0.4
"""The latest gain's share of an option's score. One bad round should not unseat the best."""


def budgets(count: int, tries: int, state: MethodState) -> dict[int, int]:
    """Share the tries among the two best options, and the one that has waited longest.

    If an option has never been tried, each has them all.
    """
    if any(f"score {index}" not in state for index in range(count)):
        return dict.fromkeys(range(count), tries)
    leader, second, *others = sorted(range(count), key=lambda index: -state[f"score {index}"])
    waiting = min(others, key=lambda index: state[f"last turn {index}"])
    challengers = dict.fromkeys([second, waiting], _CHALLENGERS_TRIES)
    return {leader: tries - sum(challengers.values()), **challengers}


def scored(gains: Mapping[int, float], state: MethodState) -> MethodState:
    """The state after a strike in which the options that had a turn gained so much."""
    strike = np.array(state.get("strikes", 0) + 1)
    after = {**state, "strikes": strike}
    for index, gain in gains.items():
        earlier = float(state.get(f"score {index}", math.nan))
        score = (1 - _RENEWAL) * earlier + _RENEWAL * gain if math.isfinite(earlier) else gain
        after.update({f"score {index}": np.array(score), f"last turn {index}": strike})
    return after
