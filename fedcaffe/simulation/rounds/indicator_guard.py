"""Stops a run in which Indicator drops so many honest participants that it tells nobody apart."""

from __future__ import annotations

import numpy as np

from fedcaffe.errors import RunError
from fedcaffe.methods.defences.indicator import Indicator
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.state import SERVER, Outcome

_MOST, _NEARLY_ALL = "rounds that dropped most", "rounds that dropped nearly all"
_SHARES = {_MOST: 0.5, _NEARLY_ALL: 0.75}
"""Of the honest participants. A young model may lose over half for a few rounds, and recover."""
_FROM_THE_START, _AT_ANY_TIME = 3, 10
"""A run stops after so many rounds on end that dropped nearly all, or most."""


def guard_indicator(simulation: Simulation, outcome: Outcome) -> dict[str, np.ndarray]:
    """Stop a hopeless run. Otherwise return the counts that the server keeps for the next round."""
    experiment = simulation.experiment
    if outcome.state.round <= experiment.warmup.rounds:
        return {}
    counts: dict[str, int] = {}
    for defence, own in zip(experiment.defences.values(), outcome.decision.states):
        if not isinstance(defence, Indicator):
            continue
        is_dropped = own.get("score", np.zeros(1)) >= defence.threshold
        counts = _streaks(outcome, is_dropped.mean())
        if _is_hopeless(simulation, outcome, counts):
            raise RunError(
                f"{defence.name} has dropped most honest participants in each of {counts[_MOST]} "
                "rounds, so it tells nobody apart: their training does not erase "
                "the planted task. Start a run that plants it less deeply (fewer defence.epochs, "
                "more defence.images, a larger defence.weight), or that has more local_epochs"
            )
    return {key: np.array(count) for key, count in counts.items()}


def _streaks(outcome: Outcome, dropped: float) -> dict[str, int]:
    """The rounds on end in which Indicator left out more than each share of honest participants."""
    wronged = outcome.decision.stopped[~outcome.sent.striking]
    share = min(dropped, wronged.mean()) if len(wronged) else 0
    before = outcome.state.of(SERVER)
    return {
        key: int(before.get(key, 0)) + 1 if share > limit else 0 for key, limit in _SHARES.items()
    }


def _is_hopeless(simulation: Simulation, outcome: Outcome, counts: dict[str, int]) -> bool:
    first = max(simulation.experiment.warmup.rounds, simulation.start.round)
    rounds = counts[_NEARLY_ALL] * simulation.experiment.local_rounds
    is_every_round = rounds >= outcome.state.round - first
    if is_every_round and counts[_NEARLY_ALL] >= _FROM_THE_START:
        return True
    return counts[_MOST] >= _AT_ANY_TIME
