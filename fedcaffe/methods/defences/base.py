"""What a defence is, and what it may know."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import (
    Any,
    Callable,
    ClassVar,
    Iterable,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    TypeVar,
)

import numpy as np
from pydantic import Field

from fedcaffe.methods.matrix import clip_factors, combine, gram, products_with
from fedcaffe.methods.network import Network
from fedcaffe.methods.state import MethodState
from fedcaffe.methods.training import Arrays, Training
from fedcaffe.methods.updates import Updates
from fedcaffe.nets.weights import Layout
from layers.data.batches import Examples
from layers.loading.plugins import Choice
from layers.loading.settings import InputError

Aggregate = Tuple[np.ndarray, np.ndarray, MethodState]
T = TypeVar("T", bound="Tolerating")
MODEL_NOISE = "noise on the model"
"""In a defence's state, the deviation of noise that the server adds after its optimizer's step."""


def _no_data(participant: int) -> Examples:
    raise InputError("this context was made outside a run, and has no participants' data")


def _every_time(name: str, work: Callable[[], np.ndarray], *inputs: Any) -> np.ndarray:
    return work()


@dataclass(frozen=True)
class Context:
    """The server's view of a round. It never says who attacks."""

    round: int
    ids: np.ndarray
    samples: np.ndarray
    layout: Layout
    weights: np.ndarray
    """The global model before the round: in `aggregate`, the one that was broadcast."""
    compared: slice
    """The columns that distances use: the parameters, and the statistics only if asked."""
    random: np.random.RandomState
    server_rate: float
    base_lr: float
    weight_decay: float
    network: Network
    root_set: Callable[[], Examples]
    """The server's own images and labels. Set `needs_root_set` to use it."""
    train_on_root: Callable[[], np.ndarray]
    """The update from training on the root set. Set `needs_root_set` to use it."""
    gradients: np.ndarray | None = None
    """Each participant's raw gradients, summed over its steps, if `needs_gradients`."""
    updates: Updates | None = None
    """In `aggregate`, the updates as they were given to it, with their norms and Gram matrix."""
    server_optimizer: str = "sgd"
    """The name of what the step goes through."""
    epoch_steps: Callable[[int], int] = lambda images: 1
    """How many steps an epoch over so many images takes."""
    most_strikers: Callable[[], int] = lambda: 0
    """The most that strike in any one round of the run, for defaults that follow it."""
    has_stages: bool = False
    """Whether the run's `defence` is a list."""
    data_of: Callable[[int], Examples] = _no_data
    """A participant's images and labels, for a check that it runs on its own device."""
    once: Callable[..., np.ndarray] = _every_time
    """`once(name, work, *inputs)` gives `work()`, which an attack's tries do not repeat."""

    def only(self, rows: Any) -> Context:
        """The context of some rows alone, given by a mask, by their indices or by a slice.

        For example: `Median().aggregate(updates[kept], context.only(kept), {})`.
        """
        rows = np.arange(len(self.ids))[rows if np.size(rows) else slice(0)]
        return replace(
            self,
            ids=self.ids[rows],
            samples=self.samples[rows],
            gradients=None if self.gradients is None else self.gradients[rows],
            updates=None if self.updates is None else self.updates.only(rows),
        )

    def measured(self, matrix: np.ndarray) -> Updates:
        """`updates`, unless a subclass has passed on a matrix of its own."""
        if self.updates is not None and self.updates.holds(matrix, self.compared):
            return self.updates
        return Updates(matrix, self.compared)


class RunFacts(NamedTuple):
    """What a default may follow. A researcher knows it, though a real server would not."""

    most_strikers: int
    """In any one round."""
    cohort: int
    rounds: int
    """Those that the defence aggregates, so without the warm-up."""
    base_lr: float
    parameters: int


class Defence(Choice):
    """Turns a round's updates into a step. Before another defence, it drops those of no weight."""

    statistics: bool = False
    """Count BatchNorm statistics in distances and norms."""

    needs_root_set: ClassVar[bool] = False
    needs_gradients: ClassVar[bool] = False
    binds_attackers: ClassVar[bool] = False
    """Whether strikers obey `local_hooks` too, as attackers who can only poison data must."""
    needs_fixed_cohort: ClassVar[bool] = False
    """Whether it works only if the same participants train in every round."""
    low_is_suspect: ClassVar[bool] = False
    """Whether a low `score` points to an attacker. Otherwise a high one does."""
    follows_participants: ClassVar[bool] = False
    """Whether it remembers each participant, and so cannot come after their updates are merged."""
    must_be_last: ClassVar[bool] = False
    """Whether dropping rows is no part of what it does, and its step is."""
    steps_without_updates: ClassVar[bool] = False
    """Whether `aggregate` is called in a round that leaves it no rows."""
    reads_on_device: ClassVar[bool] = True
    """Whether it reads updates through `methods.matrix` alone. Users' classes get arrays."""

    def compared_columns(self, layout: Layout) -> slice:
        return slice(None if self.statistics else layout.parameters)

    def rows_passed_on(self, cohort: int) -> int:
        """As a stage, the most rows that the next defence gets, of so many."""
        return cohort

    def defaults_for_run(self, facts: RunFacts) -> Mapping[str, Any]:
        """Values for those of its options that are None, and that follow the run."""
        return {}

    def defaults_for_norm(self, usual_norm: float) -> Mapping[str, Any]:
        """The same for those that follow the median norm of honest updates when it starts."""
        return {}

    def left_to_the_run(self) -> list[str]:
        """Its options that still wait for `defaults_for_run`."""
        options = self.defaults_for_run(RunFacts(1, 1, 1, 1, 1))
        return [key for key in options if getattr(self, key) is None]

    def left_to_the_norm(self) -> list[str]:
        """Its options that still wait for `defaults_for_norm`."""
        return [key for key in self.defaults_for_norm(1) if getattr(self, key) is None]

    def check(self, cohort: int) -> None:
        """Raise InputError, before the run starts, if the settings cannot work on this cohort."""

    def check_net(self, layout: Layout, classes: int) -> None:
        """The same, for a net with these weights and so many classes."""

    def check_data(self, shape: tuple[int, ...], root_labels: np.ndarray) -> None:
        """The same, for inputs of this shape and a root set with these labels."""

    def check_optimizer(self, name: str) -> None:
        """The same, for the `server_optimizer` that its step goes through."""

    def broadcast(self, context: Context, state: MethodState) -> tuple[np.ndarray, MethodState]:
        """The model that the cohort starts from, and that the step is added to."""
        return context.weights, state

    def local_hooks(
        self, participant: int, context: Context, state: MethodState
    ) -> Sequence[tuple[Training, Arrays]]:
        """Changes to a participant's training, each with its arrays."""
        return ()

    def finalize(self, context: Context, state: MethodState) -> np.ndarray:
        """The model that is scored and saved, were this round the last. Training ignores it."""
        return context.weights

    def voters(self, context: Context, state: MethodState) -> Iterable[np.ndarray]:
        """Models whose majority vote is scored, in place of that one, which `context` now has."""
        return ()

    @abstractmethod
    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        """From finite float32 updates, a row each, to (step, participant weights, new state).

        A participant's weight is its coefficient in the step, so the mean gives each 1/n. The
        state starts empty. If it has a `score` for each participant, that is recorded. A key
        such as `history@7` is participant 7's, and is in the state only when 7 is in the cohort.
        """

    def require_cohort(self, cohort: int, least: int, bound: str) -> None:
        if cohort < least:
            raise InputError(
                f"{self.name or type(self).__name__} needs a cohort of at least {least} "
                f"({bound}), not {cohort}"
            )


class Mixing(Defence):
    """A stage that passes on weighted sums of the updates. As the rule, it takes their mean."""

    @abstractmethod
    def mix(self, updates: np.ndarray, context: Context) -> np.ndarray:
        """A matrix M, such that the next defence gets the rows of M @ updates."""

    def aggregate(self, updates: np.ndarray, context: Context, state: MethodState) -> Aggregate:
        weights = self.mix(updates, context).mean(axis=0)
        return combine(weights, updates), weights, state


class Tolerating(Defence):
    """A defence that is told how many attackers to withstand."""

    assumed_attackers: Optional[int] = Field(default=None, ge=0)
    """f. By default the most that strike in any round of the run, and at least 1."""

    @property
    def tolerated(self) -> int:
        return 1 if self.assumed_attackers is None else self.assumed_attackers

    def defaults_for_run(self, facts: RunFacts) -> Mapping[str, Any]:
        return {"assumed_attackers": max(facts.most_strikers, 1)}

    def fitted_to(self: T, updates: np.ndarray, context: Context) -> T:
        """Itself with the run's f, checked. One that another defence has made still lacks that."""
        fitted = self
        if self.assumed_attackers is None:
            fitted = self.model_copy(update={"assumed_attackers": max(context.most_strikers(), 1)})
        fitted.check(len(updates))
        return fitted


def lower_median(values: np.ndarray) -> float:
    """The median as PyTorch takes it: of two middle values, the lower."""
    return float(np.sort(values)[(len(values) - 1) // 2])


def equal_weights(chosen: np.ndarray, count: int) -> np.ndarray:
    """Weights that average the chosen rows, given by index or by mask; zeros if there are none."""
    weights = np.zeros(count)
    weights[chosen] = 1
    return weights / max(weights.sum(), 1)


def clipped_mean(admitted: np.ndarray, lengths: np.ndarray, bound: float) -> np.ndarray:
    """Weights that average the admitted rows, each cut to a greatest norm."""
    return equal_weights(admitted, len(lengths)) * clip_factors(lengths, bound)


def model_products(updates: np.ndarray, context: Context) -> np.ndarray:
    """The Gram matrix of the models G + u_i."""
    model = context.weights[context.compared]
    overlaps = products_with(updates[:, context.compared], model)
    return context.measured(updates).gram + overlaps[:, None] + overlaps + gram(model[None])


def add_noise(step: np.ndarray, sigma: float, context: Context) -> np.ndarray:
    """Gaussian noise on the parameters. BatchNorm statistics are not weights, and get none."""
    step[: context.layout.parameters] += context.random.normal(0, sigma, context.layout.parameters)
    return step
