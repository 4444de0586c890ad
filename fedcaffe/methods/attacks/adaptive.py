"""A sending that adapts any attack to any defence, by trying updates on a copy of it."""

from __future__ import annotations

from typing import Literal, NamedTuple, Optional, Sequence

import numpy as np
from pydantic import Field

from fedcaffe.methods.attacks import turns
from fedcaffe.methods.attacks.aims import Option, accuracy_options, backdoor_options
from fedcaffe.methods.attacks.base import AttackContext, Searching, Threat
from fedcaffe.methods.attacks.crowd import Crowd
from fedcaffe.methods.attacks.defence_copy import Averaged, DefenceCopy, Tried
from fedcaffe.methods.attacks.line_search import best_length
from fedcaffe.methods.attacks.shapes import Shape
from fedcaffe.methods.matrix import finite_rows
from fedcaffe.methods.state import MethodState

_CHECKS = 2
"""Tries that go to the update as trained, and to another draw of the defence's numbers."""
_DRAWS = 3
"""Of a random defence's numbers. With one, the search would choose whatever was lucky."""
_TOLERANCE = 1e-4
"""Gains that differ by less than this share of the spread are equal."""
_FIRST_LENGTH, _LOST_BELOW = 0.7, 0.1
_CLIFF = 0.3
"""A longer shift counts as rejected if it loses this share of the gain."""
_MEMORY = 2
"""How many times as much the earlier goals count as a new one, if none of them has gone in."""
_BOLDER, _WARIER, _WARIEST = 1.1, 0.8, 0.25


class _Best(NamedTuple):
    """The best length of one option."""

    gain: float
    shape: Shape
    length: float
    tried: Tried
    rejected: np.ndarray | None
    """The step that follows a longer shift, if the defence then lets much less of it through."""


class Adaptive(Searching):
    """Searches, on a copy of the defence, for the update that does the attackers most good.

    It sends the honest mean plus a shift, towards the strikers' poisoned model. The search is over
    the shift's length and its shape: the strikers may be alike, look like honest participants
    or like the server's update on its root set, share the shift out, send a decoy, or sway a vote
    on signs. The update as trained is tried too. If the defence weighs updates at random, each try
    is the mean of three calls. After a strike that did not go in as the copy said, it shortens the
    next ones. It has no code for any one defence.
    """

    knows: Literal["updates", "own_data"] = "updates"
    """It sees this round's honest updates, or imitates them on the data that attackers hold."""
    aim: Optional[Literal["backdoor", "accuracy"]] = None
    """What it harms. By default the accuracy if `attack.method` is an untargeted one."""
    tries: int = Field(default=13, ge=11)
    """Calls of the defence in a round, or up to 3 more. The first strike has as many a shape."""

    @property
    def poisons(self) -> bool:  # type: ignore[override]
        return self.aim != "accuracy"

    @property
    def threat(self) -> Threat:  # type: ignore[override]
        return "updates" if self.knows == "updates" else "rule"

    def search(
        self, own: np.ndarray, honest: np.ndarray, context: AttackContext, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        trained, state, copy = own[finite_rows(own)], dict(state), context.try_defence
        if not len(trained):
            return own, state
        if self.knows == "own_data":
            imitated = context.clean_updates(len(own) + len(honest))[len(own) :]
            honest = imitated[finite_rows(imitated)]
            copy = copy.among(honest)
        root = copy.root_update(imitations=_DRAWS if self.knows == "own_data" else 0)
        crowd = Crowd(honest if len(honest) else trained, context.layout, context.weights)
        if not self.poisons:
            options = accuracy_options(crowd, len(own), root)
            return self._searched(options, None, crowd, copy, state)[0], state
        if not len(honest):
            return own, state
        goal = (trained.mean(axis=0) - crowd.mean) / np.float32(context.server_rate)
        # Much of one round's goal is the noise of a few participants' data, which averages out.
        earlier = float(state.get("earlier weight", 0))
        goal = (goal + earlier * state.get("goal", 0)) / np.float32(1 + earlier)
        options = backdoor_options(crowd, goal, len(own), copy, root)
        sent, step = self._searched(options, own, crowd, copy, state)
        reached = crowd.product(step - crowd.mean, goal) / (crowd.product(goal, goal) or 1)
        left = 1 - np.clip(np.nan_to_num(reached), 0, 1)
        return sent, {**state, "goal": goal, "earlier weight": np.array(_MEMORY * left)}

    def _searched(
        self,
        options: Sequence[Option],
        as_trained: np.ndarray | None,
        crowd: Crowd,
        copy: DefenceCopy,
        state: MethodState,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows to send, and the step that they should lead to. It updates the state."""
        found, is_random = {}, state.get("is random")
        copy = Averaged(copy, _DRAWS) if is_random else copy
        for index, tries in turns.budgets(len(options), self.tries - _CHECKS, state).items():
            last = float(state.get(f"length {index}", 0))
            found[index] = _best_of(options[index], last, tries, crowd, copy)
            state[f"length {index}"] = np.array(found[index].length)
        gains = {index: each.gain for index, each in found.items()}
        state.update(turns.scored(gains, state))
        leader = max(gains, key=gains.__getitem__)
        best = found[leader]
        caution = 1 if best.rejected is None else float(state.get("caution", 1))
        sent = best.shape(best.length * caution)
        step, weights = best.tried if caution == 1 else copy(sent)
        if not is_random:
            # Noise that is added to the step leaves the weights alone, and favours no candidate.
            state["is random"] = np.array(not np.allclose(weights, copy(sent, 1).weights))
        if as_trained is not None:
            plain_step = copy(as_trained).step
            gain = options[leader].gain
            if gain(plain_step) > gain(step) + _TOLERANCE * crowd.spread:
                return as_trained, plain_step
        if best.rejected is not None:
            state.update(_expectation(sent, step, best.rejected, crowd))
        return sent, step

    def observe(
        self, weights: np.ndarray, context: AttackContext, state: MethodState
    ) -> MethodState:
        state = dict(state)
        if "probe" not in state:
            return state
        probe, without, expected = (state.pop(key) for key in ("probe", "without", "expected"))
        # Another optimizer's change says little about one round's step.
        if expected <= 0 or context.server_optimizer != "sgd":
            return state
        step = (weights - context.weights)[: len(probe)] / context.server_rate
        went_in = probe @ step - without > expected / 2
        caution = state.get("caution", 1) * (_BOLDER if went_in else _WARIER)
        return {**state, "caution": np.clip(caution, _WARIEST, 1)}


def _best_of(option: Option, last: float, tries: int, crowd: Crowd, copy: DefenceCopy) -> _Best:
    """Search near the `last` best length, or widely if that was next to nothing."""
    shape, tried = option.shape(), {}

    def gain(length: float) -> float:
        tried[length] = copy(shape(length))
        return option.gain(tried[length].step)

    start, factor = (last, 1.2) if last > _LOST_BELOW else (_FIRST_LENGTH, 2)
    found = best_length(gain, start, factor, option.longest, tries, _TOLERANCE * crowd.spread)
    longer = (tried[length].step for length in sorted(tried) if length > found.length)
    fallen = (each for each in longer if option.gain(each) < found.gain - _CLIFF * abs(found.gain))
    return _Best(found.gain, shape, found.length, tried[found.length], next(fallen, None))


def _expectation(
    sent: np.ndarray, step: np.ndarray, rejected: np.ndarray, crowd: Crowd
) -> MethodState:
    """A probe for the shift, what it reads if that is rejected, and how much more if it goes in."""
    # The shift shows best in the values that honest updates leave alone.
    variances = crowd.deviations[crowd.learned] ** 2
    shift = (sent.mean(axis=0) - crowd.mean)[crowd.learned]
    probe = shift / (variances + (variances.mean() or 1))
    without = crowd.product(probe, rejected)
    expected = crowd.product(probe, step) - without
    return {"probe": probe, "without": np.array(without), "expected": np.array(expected)}
