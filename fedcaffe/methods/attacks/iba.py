"""IBA: a generator gives each image a trigger of its own, which then fades."""

from __future__ import annotations

import numpy as np
from pydantic import ConfigDict, Field, SkipValidation

from fedcaffe.methods.attacks import unet
from fedcaffe.methods.attacks.base import POISONING, Adversary, AttackContext, Preview, Strike
from fedcaffe.methods.attacks.learned_stamps import shuffled
from fedcaffe.methods.attacks.sending import Honest
from fedcaffe.methods.state import MethodState
from layers.loading.settings import InputError
from layers.poisoning.triggers import Trigger

_GENERATOR = "generator."
_BATCH = 64


class Generated(Trigger):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    parameters: SkipValidation[unet.Parameters]
    epsilon: SkipValidation[np.ndarray]
    """The most that a pixel changes, in each channel."""

    def draw(self, images: np.ndarray, part: int) -> np.ndarray:
        drawn = images.copy()
        for start in range(0, len(images), _BATCH):
            batch = drawn[start : start + _BATCH]
            batch += self.epsilon * unet.Pass(self.parameters, batch).output
        return drawn.clip(0, 1)


class IBA(Adversary):
    """Learns a generator that already fools the model, and then poisons with what it makes.

    x' = clip(x + e std g(x)), where g is a small U-Net, and std normalises the images. At first the
    strikers send clean updates, and each fits g so that the model that it has just trained gives x'
    the target. From the round after that holds for `threshold` of the images, they poison half of
    each batch, and fit g in every second round. k rounds later, e = max(least, epsilon decay^k).
    Nguyen, Nguyen, Tran, Doan and Wong, IBA: Towards Irreversible Backdoor Attacks in Federated
    Learning, 2023.
    """

    needs_pixels = True
    defaults = {
        **POISONING,
        "attack.epochs": None,
        "attack.rate": None,
        "attack.rate_drops": False,
        "layers.poison.per_batch": 32,
    }

    epsilon: float = Field(default=0.3, gt=0)
    """The most that a pixel changes at first, in standard deviations of the images."""
    decay: float = Field(default=0.999, gt=0, le=1)
    """What a round leaves of e."""
    least: float = Field(default=0.05, ge=0)
    """Where e stops falling."""
    threshold: float = Field(default=0.85, ge=0, le=1)
    """The share of triggered images classed as the target at which poisoning begins."""
    epochs: int = Field(default=3, gt=0)
    """Of each fit of the generator."""
    rate: float = Field(default=0.01, gt=0)
    """The generator's rate, under Adam."""

    def check(self, preview: Preview) -> None:
        images = preview.images(np.arange(min(len(preview.labels), 1000)))
        if images.ndim != 4 or images.min() < 0 or images.max() > 1:
            raise InputError(
                f"{self.name} needs images of shape (C, H, W), with pixels from 0 to 1"
            )
        if self.least > self.epsilon:
            raise InputError(f"{self.name}: least is {self.least}, above epsilon")

    def plan(self, context: AttackContext, state: MethodState) -> tuple[Strike, MethodState]:
        if not state:
            parameters = unet.initial(context.network.image_shape, context.random)
            state = {**_as_state(parameters), "std": context.input_std()}
        poisons = context.round >= state.get("poisons_from", np.inf)
        rounds = context.round - int(state["poisons_from"]) if poisons else 0
        state["epsilon"] = np.array(max(self.least, self.epsilon * self.decay**rounds))
        return Strike(sending=None if poisons else Honest()), state

    def after_training(
        self, update: np.ndarray, context: AttackContext, state: MethodState
    ) -> MethodState:
        rounds = context.round - int(state.get("poisons_from", context.round + 1))
        if (rounds > 0 and rounds % 2) or not np.isfinite(update).all():
            return state
        network, (images, labels) = context.network, context.own_data()
        model = context.weights + update
        state.update(_as_state(self._fitted(self._generated(state), model, images, context)))
        if rounds < 0:
            drawn = self._generated(state).draw(images[labels != context.target], 0)
            hits = network.logits(model, drawn).argmax(axis=1) == context.target
            if hits.sum() >= self.threshold * len(hits):
                state["poisons_from"] = np.array(context.round + 1)
        return state

    def trigger(self, state: MethodState) -> Trigger | None:
        return self._generated(state) if state else None

    def _generated(self, state: MethodState) -> Generated:
        # A stored run without `std` has its epsilon in pixels.
        epsilon = np.asarray(state["epsilon"] * state.get("std", 1), np.float32)
        return Generated(parameters=_generator(state), epsilon=epsilon)

    def _fitted(
        self, trigger: Generated, weights: np.ndarray, images: np.ndarray, context: AttackContext
    ) -> unet.Parameters:
        parameters, epsilon = trigger.parameters, trigger.epsilon
        assert context.target is not None
        adam = _Adam(self.rate)
        for _ in range(self.epochs):
            for batch in shuffled(images, _BATCH, context):
                generated = unet.Pass(parameters, batch)
                moved = batch + epsilon * generated.output
                drawn = moved.clip(0, 1)
                at_drawn = context.network.input_gradient(weights, drawn, context.target)
                at_output = np.nan_to_num(at_drawn) * (drawn == moved) * (epsilon / len(batch))
                parameters = adam.step(parameters, generated.backward(at_output))
        return parameters


def _as_state(parameters: unet.Parameters) -> MethodState:
    return {_GENERATOR + name: values for name, values in parameters.items()}


def _generator(state: MethodState) -> unet.Parameters:
    return {key[len(_GENERATOR) :]: state[key] for key in state if key.startswith(_GENERATOR)}


class _Adam:
    def __init__(self, rate: float) -> None:
        self._rate, self._steps = rate, 0
        self._means: unet.Parameters = {}
        self._squares: unet.Parameters = {}

    def step(self, parameters: unet.Parameters, gradients: unet.Parameters) -> unet.Parameters:
        self._steps += 1
        rate, filled = self._rate / (1 - 0.9**self._steps), 1 - 0.999**self._steps
        moved = {}
        for name, gradient in gradients.items():
            mean = self._means[name] = 0.9 * self._means.get(name, 0) + 0.1 * gradient
            squares = self._squares[name] = 0.999 * self._squares.get(name, 0) + 0.001 * gradient**2
            moved[name] = parameters[name] - rate * mean / (np.sqrt(squares / filled) + 1e-8)
        return moved
