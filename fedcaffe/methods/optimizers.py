"""How the server turns a round's aggregate into a change of the global model."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
from pydantic import Field

from fedcaffe.methods.defences.base import Context
from fedcaffe.methods.state import MethodState, as_given, own_copy, with_state
from layers.loading.plugins import Choice, calling


class ServerOptimizer(Choice):
    @abstractmethod
    def step(
        self, aggregate: np.ndarray, context: Context, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        """From the defence's step to (the change of the parameters, new state).

        It applies `context.server_rate` itself. BatchNorm statistics are no parameters: they move
        by their aggregate.
        """


class SGD(ServerOptimizer):
    """The aggregate, times the server rate.

    change = server_rate d, for BatchNorm statistics too.
    """

    def step(
        self, aggregate: np.ndarray, context: Context, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        return np.float32(context.server_rate) * aggregate, state


class Momentum(ServerOptimizer):
    """FedAvgM: momentum on the aggregate.

    m <- beta m + d; change = server_rate m.
    Hsu, Qi and Brown, Measuring the Effects of Non-Identical Data Distribution for Federated Visual
    Classification, 2019.
    """

    beta: float = Field(default=0.9, ge=0, lt=1)
    """The share of the momentum that a round keeps."""

    def step(
        self, aggregate: np.ndarray, context: Context, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        momentum = self.beta * state.get("momentum", 0) + aggregate
        return context.server_rate * momentum, {"momentum": momentum}


class Adam(ServerOptimizer):
    """FedAdam: Adam on the aggregate, without bias correction. Try a server rate of 0.01.

    m <- beta1 m + (1 - beta1) d; v <- beta2 v + (1 - beta2) d^2, both from 0;
    change = server_rate m / (sqrt(v) + tau).
    Reddi et al., Adaptive Federated Optimization, 2021.
    """

    beta1: float = Field(default=0.9, ge=0, lt=1)
    """The share of m that a round keeps."""
    beta2: float = Field(default=0.99, ge=0, lt=1)
    """The same for v."""
    tau: float = Field(default=1e-3, gt=0)
    """Keeps the divisor from zero. The smaller, the more adaptive."""

    def _next_squares(self, squares: np.ndarray, new: np.ndarray) -> np.ndarray:
        return self.beta2 * squares + (1 - self.beta2) * new

    def step(
        self, aggregate: np.ndarray, context: Context, state: MethodState
    ) -> tuple[np.ndarray, MethodState]:
        zeros = np.zeros_like(aggregate)
        mean = self.beta1 * state.get("mean", zeros) + (1 - self.beta1) * aggregate
        squares = self._next_squares(state.get("squares", zeros), aggregate * aggregate)
        change = context.server_rate * mean / (np.sqrt(squares) + self.tau)
        return change, {"mean": mean, "squares": squares}


class Yogi(Adam):
    """FedYogi: as FedAdam, with a v that moves by sums. Try a server rate of 0.01.

    v <- v - (1 - beta2) d^2 sign(v - d^2).
    Reddi et al., Adaptive Federated Optimization, 2021.
    """

    def _next_squares(self, squares: np.ndarray, new: np.ndarray) -> np.ndarray:
        return squares - (1 - self.beta2) * new * np.sign(squares - new)


OPTIMIZERS: dict[str, type[ServerOptimizer]] = {
    "sgd": SGD,
    "momentum": Momentum,
    "adam": Adam,
    "yogi": Yogi,
}


@np.errstate(over="ignore", invalid="ignore")
def advance(
    optimizer: ServerOptimizer, aggregate: np.ndarray, context: Context, state: MethodState
) -> tuple[np.ndarray, MethodState]:
    """The next global model."""
    if type(optimizer) is SGD:
        change, state = optimizer.step(aggregate, context, state)
        return context.weights + change, state
    count, change = context.layout.parameters, aggregate.copy()
    with calling(optimizer, "step") as call:
        result = optimizer.step(aggregate[:count].copy(), own_copy(context), as_given(state))
    found, state = with_state(result, "change", call)
    change[:count] = call.numbers(found, "a change", (count,))
    return context.weights + change, state
