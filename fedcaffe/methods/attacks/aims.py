"""What an adaptive attack searches among, and by what it judges, for each of its aims."""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple

import numpy as np

from fedcaffe.methods.attacks import shapes
from fedcaffe.methods.attacks.crowd import Crowd
from fedcaffe.methods.attacks.defence_copy import DefenceCopy
from fedcaffe.methods.attacks.shapes import Shape
from fedcaffe.methods.attacks.votes import Votes

_RUINOUS = 1000
_LASTING = 1.5
"""How much more a shift along the deviations counts. It is alike in every round, and adds up."""


class Option(NamedTuple):
    """A shape along a direction, and what it is meant to achieve."""

    shape: Callable[[], Shape]
    gain: Callable[[np.ndarray], float]
    """How much the attackers gain by a step of the server, as a length."""
    longest: float


def backdoor_options(
    crowd: Crowd, goal: np.ndarray, strikers: int, copy: DefenceCopy, root: np.ndarray | None
) -> list[Option]:
    """Those that bring the server's step nearer to the honest mean plus `goal`.

    `root` is the server's own update, if it has a root set to train one on.
    """
    distance = crowd.length(goal) or crowd.spread

    def gain(step: np.ndarray) -> float:
        moved = step - crowd.mean
        return (crowd.product(moved, goal) - crowd.product(moved, moved) / 2) / distance

    # So long a shift takes the plain mean all the way.
    longest = distance / crowd.spread * (strikers + len(crowd.rows)) / strikers
    kinds = [shapes.alike, shapes.within_range, shapes.within_fences, shapes.disguised]
    kinds += [shapes.evened, shapes.rearranged, shapes.at_usual_angle]
    made = [partial(kind, crowd, goal, strikers) for kind in kinds]
    votes = Votes(crowd, strikers, copy)
    made.append(partial(votes.shape, goal, 1))
    if root is not None:
        made.append(partial(shapes.beside, root, crowd, goal, strikers))
    # These come last, so that the others keep their places in a round with one striker.
    if strikers > 1:
        made += [partial(kind, crowd, goal, strikers) for kind in (shapes.split, shapes.with_decoy)]
        made.append(partial(votes.shape, goal, strikers))
    return [Option(shape, gain, longest) for shape in made]


def accuracy_options(crowd: Crowd, strikers: int, root: np.ndarray | None) -> list[Option]:
    """Those that move the server's step furthest along the directions of ALIE, IPM and Fang."""
    outwards, backwards = crowd.deviations.copy(), -crowd.mean
    against_signs = -np.sign(crowd.mean) * crowd.deviations
    for direction in (outwards, backwards, against_signs):
        direction[crowd.learned.stop :] = 0  # A negative variance would only be floored.

    def option(kind: Callable[..., Shape], direction: np.ndarray) -> Option:
        unit = crowd.scaled(direction) / crowd.spread
        shape = partial(kind, crowd, direction, strikers)
        unit *= _LASTING if direction is outwards else 1
        return Option(shape, lambda step: crowd.product(step - crowd.mean, unit), _RUINOUS)

    options = [option(shapes.alike, each) for each in (outwards, backwards, against_signs)]
    options += [option(shapes.disguised, outwards), option(shapes.with_usual_shares, outwards)]
    if root is not None:
        options += [option(partial(shapes.beside, root), each) for each in (outwards, backwards)]
    if strikers > 1:
        options += [option(shapes.split, outwards), option(shapes.with_decoy, outwards)]
    return options
