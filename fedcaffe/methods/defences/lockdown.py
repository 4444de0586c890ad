"""Lockdown: each participant trains a sparse subspace, and what few of them hold is pruned."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Mapping, NamedTuple, Optional, Sequence

import numpy as np
from pydantic import Field, PositiveInt

from fedcaffe.methods.defences.base import Aggregate, Context, Defence, MethodState, RunFacts
from fedcaffe.methods.training import Arrays, Prepared, Training
from fedcaffe.nets.weights import Entry, Layout

_AUTHORS_DROP, _AUTHORS_PARAMETERS = 1e-4, 6.6e6
_GREATEST_DROP = 0.1


class _Masks(NamedTuple):
    held: np.ndarray
    """What a participant kept of its last round's mask."""
    mask: np.ndarray
    """That, and what has grown since."""


class _InSubspace(Training):
    """The gradient stays whole, as it decides where the mask grows."""

    on_device: ClassVar[bool] = True

    def start(self, parameters: np.ndarray, arrays: Arrays) -> None:
        parameters *= arrays["held"]

    def project(self, update: Any, arrays: Arrays) -> None:
        update *= arrays["mask"]


class Lockdown(Defence):
    """Isolates a backdoor in weights that only attackers' masks come to hold, and prunes those.

    A participant trains inside its mask, from mask G, but from 0 where the mask has just grown.
    Each tensor then drops its smallest weights, a share (drop / 2) (1 + cos(pi t / horizon)) in the
    defence's round t, and regrows as many where the summed gradient is largest. L - G on the
    weights that are left is averaged by sample count. The model that is scored keeps the weights
    that `consensus` of the masks held. All masks start alike, on G's largest weights, with each
    tensor's density in proportion to sum(shape) / product(shape).
    Huang, Hu, Chow, Ilhan, Tekin and Liu, Lockdown: Backdoor Defense for Federated Learning with
    Isolated Subspace Training, 2023.
    """

    follows_participants: ClassVar[bool] = True
    must_be_last: ClassVar[bool] = True
    reads_on_device: ClassVar[bool] = False
    needs_gradients: ClassVar[bool] = True
    binds_attackers: ClassVar[bool] = True
    needs_fixed_cohort: ClassVar[bool] = True
    density: float = Field(default=0.25, gt=0, le=1)
    """The share of all parameters that a mask holds."""
    drop: Optional[float] = Field(default=None, ge=0, le=1)
    """The share that a tensor exchanges at first. By default as many weights as in the authors'."""
    horizon: Optional[PositiveInt] = None
    """The rounds after which masks stay as they are. By default all that it aggregates."""
    consensus: float = Field(default=0.5, ge=0, le=1)
    """A share of the cohort's masks."""

    def defaults_for_run(self, facts: RunFacts) -> Mapping[str, Any]:
        return {"drop": _default_drop(facts.parameters), "horizon": max(facts.rounds, 1)}

    def broadcast(self, context: Context, state: MethodState) -> tuple[np.ndarray, MethodState]:
        return context.weights, state or self._first_state(context)

    def local_hooks(self, participant: int, context: Context, state: MethodState) -> Prepared:
        masks = _masks_of(participant, context, state)._asdict()
        return [(_InSubspace(), {name: mask.astype(np.float32) for name, mask in masks.items()})]

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        assert context.gradients is not None
        state, count = state or self._first_state(context), context.layout.parameters
        model, weights = context.weights[:count], context.samples / context.samples.sum()
        share = self._share(context, state)
        step, holders = np.zeros_like(context.weights), np.zeros(count, np.int32)
        for row, id in enumerate(context.ids):
            held, mask = _masks_of(id, context, state)
            holders += held
            trained = model * held + updates[row, :count]
            left = np.zeros_like(mask)
            for span in (entry.span for entry in _tensors(context.layout)):
                gradient = context.gradients[row, span]
                left[span] = exchange(mask[span], share, trained[span], gradient)
            step[:count] += np.float32(weights[row]) * left * (trained - model)
            state[f"held@{id}"], state[f"mask@{id}"] = np.packbits(left), np.packbits(mask)
        step[count:] = weights @ updates[:, count:]
        state["agreed"] = np.packbits(holders >= self.consensus * len(updates))
        return step, weights, state

    def finalize(self, context: Context, state: MethodState) -> np.ndarray:
        count = context.layout.parameters
        if "agreed" in state:
            context.weights[:count] *= np.unpackbits(state["agreed"], count=count)
        return context.weights

    def _share(self, context: Context, state: MethodState) -> float:
        drop = _default_drop(context.layout.parameters) if self.drop is None else self.drop
        passed = (context.round - state["first_round"] + 1) / (self.horizon or math.inf)
        return float(drop / 2 * (1 + math.cos(math.pi * min(passed, 1))))

    def _first_state(self, context: Context) -> MethodState:
        tensors, mask = _tensors(context.layout), np.zeros(context.layout.parameters, bool)
        for entry, density in zip(tensors, densities([e.shape for e in tensors], self.density)):
            sizes = np.abs(context.weights[entry.span])
            mask[entry.span][_largest(sizes, math.ceil(density * len(sizes) - 1e-6))] = True
        return {"first_mask": np.packbits(mask), "first_round": np.array(context.round)}


def _tensors(layout: Layout) -> list[Entry]:
    return [entry for entry in layout.entries.values() if entry.role == "parameter"]


def _default_drop(parameters: int) -> float:
    return float(f"{min(_AUTHORS_DROP * _AUTHORS_PARAMETERS / parameters, _GREATEST_DROP):.3g}")


def _masks_of(participant: int, context: Context, state: MethodState) -> _Masks:
    packed = (state.get(f"{name}@{participant}", state["first_mask"]) for name in _Masks._fields)
    count = context.layout.parameters
    return _Masks(*(np.unpackbits(bits, count=count).astype(bool) for bits in packed))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(-values, count - 1)[:count]


def exchange(
    mask: np.ndarray, share: float, weights: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Drop and regrow a tensor's mask in place. It gives the mask as it was between the two."""
    held = np.flatnonzero(mask)
    count = math.ceil(share * len(held))
    if not count:
        return mask.copy()
    mask[held[_largest(-np.abs(weights[held]), count)]] = False
    left, free = mask.copy(), np.flatnonzero(~mask)
    mask[free[_largest(np.abs(gradient[free]), count)]] = True
    return left


def densities(shapes: Sequence[tuple[int, ...]], overall: float) -> np.ndarray:
    """Erdos-Renyi-Kernel: tensors that it would overfill are dense, and the rest share the rest."""
    sizes = np.array([math.prod(shape) for shape in shapes])
    sides = np.array([sum(shape) or 1 for shape in shapes])
    is_dense = np.zeros(len(shapes), bool)
    while not is_dense.all():
        left = overall * sizes.sum() - sizes[is_dense].sum()
        found = np.where(is_dense, 1, left / sides[~is_dense].sum() * sides / sizes)
        if found.max() <= 1:
            return found
        is_dense |= found > 1
    return np.ones(len(shapes))
