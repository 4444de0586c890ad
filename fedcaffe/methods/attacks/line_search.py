"""Finds the best length for a shift, in few tries, where too long a one gains nothing at all."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

SHORTEST = 2**-5
_FINEST = 1.03
"""Lengths that differ by less than this factor are not told apart."""


class Found(NamedTuple):
    length: float
    gain: float


def best_length(
    gain: Callable[[float], float],
    start: float,
    factor: float,
    longest: float,
    tries: int,
    tolerance: float,
) -> Found:
    """Walk from `start`, by a `factor` that grows, until the best length is bracketed; then bisect.

    Of gains within `tolerance` the shorter length counts as the better. So the walk goes down from
    lengths that are all rejected, or all clipped to the same.
    """
    longest = max(longest, SHORTEST)
    gains: dict[float, float] = {}
    length: float | None = float(min(max(start, SHORTEST), longest))
    while length is not None:
        found = gain(length)
        gains[length] = found if math.isfinite(found) else -math.inf
        best = min(each for each in gains if gains[each] >= max(gains.values()) - tolerance)
        length = _next(best, sorted(gains), factor, longest) if len(gains) < tries else None
        factor = factor**2 if len(gains) > 1 else factor
        factor = min(factor, 4)
    return Found(best, gains[best])


def _next(best: float, tried: list[float], factor: float, longest: float) -> float | None:
    if best == tried[-1] < longest:
        return min(best * factor, longest)
    if best == tried[0] > SHORTEST:
        return max(best / factor, SHORTEST)
    place = tried.index(best)
    below, above = tried[max(place - 1, 0)], tried[min(place + 1, len(tried) - 1)]
    # The gain rises until the defence steps in, so the longer side is the likelier.
    if above / best > _FINEST and (above / best) ** 3 >= best / below:
        return math.sqrt(best * above)
    return math.sqrt(below * best) if best / below > _FINEST else None
