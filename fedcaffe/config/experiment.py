"""The settings of `experiment.yaml`: what the federation does."""

from __future__ import annotations

import math
from typing import Any, Dict, List, Literal, Optional, Union

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedcaffe.config.model import Model, choose_model
from fedcaffe.methods.attacks.adaptive import Adaptive
from fedcaffe.methods.attacks.adversaries import ADVERSARIES
from fedcaffe.methods.attacks.base import THREATS, Adversary, Configured, Searching, Sending, Threat
from fedcaffe.methods.attacks.sending import SENDINGS, Plain
from fedcaffe.methods.attacks.training import TRAININGS
from fedcaffe.methods.clients import CLIENTS
from fedcaffe.methods.clients.base import Client, PlainClient
from fedcaffe.methods.clients.calls import is_personal, keeps_state
from fedcaffe.methods.defences import DEFENCES
from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.defences.private import DPFedAvg
from fedcaffe.methods.defences.stages import check_stages
from fedcaffe.methods.optimizers import OPTIMIZERS, SGD, ServerOptimizer
from fedcaffe.methods.rates import RATE_SCHEDULES, Constant, RateSchedule
from fedcaffe.methods.repairs import REPAIRS, Repair
from fedcaffe.methods.training import Training
from fedcaffe.nets.text_models import TextModel
from layers.data.normalizing import Normalize
from layers.draws import MAX_SEED
from layers.loading.plugins import calling, choose, overrides
from layers.loading.settings import Settings

MAX_ROUNDS = 1_000_000
MAX_EPOCHS = 10_000


class Warmup(Settings):
    rounds: int = Field(default=0, ge=0, le=MAX_ROUNDS)
    """Clean opening rounds, under the plain mean. `weights` takes their place."""
    server_rate: float = Field(default=1, gt=0)
    """The server rate in those rounds."""


def _is_untargeted(method: Adversary | None) -> bool:
    """Whether the sending that comes with a method's name is."""
    name = method.defaults.get("attack.sending") if method else None
    return isinstance(name, str) and name in SENDINGS and not SENDINGS[name].poisons


class Attack(Settings):
    attackers: Union[NonNegativeInt, List[Union[NonNegativeInt, str]]] = 0
    """Their ids or names, or how many."""
    pick: Literal["mean_size", "random"] = "mean_size"
    """Who they are, given how many: those nearest the mean size, as in DBA. Tables draw them."""
    share: Optional[float] = Field(default=None, gt=0, le=1)
    """In place of `attackers`: this share of all participants, drawn at random."""
    per_round: Union[PositiveInt, Literal["share"], None] = None
    """Exactly this many attackers join a cohort, drawn anew each round; or `share` of a cohort."""
    method: SerializeAsAny[Adversary] = Configured(name="configured")
    """A published attack by name, or your own. It plans the strikes."""
    defaults: StrictBool = Field(default=True, exclude=True)
    """The method brings its paper's trigger, training and sending, unless given beside it."""
    shots: Literal["single", "multi"] = "single"
    """Each attacker strikes once, or in every round from `start`."""
    start: Optional[PositiveInt] = None
    """The first strike's round. By default the one after the warm-up."""
    stop: Optional[PositiveInt] = None
    """The last round in which anyone strikes."""
    interval: int = Field(default=2, ge=0)
    """Rounds between single shots. A lone attacker waits for the last part's round."""
    rounds: Optional[List[List[PositiveInt]]] = None
    """A list of rounds for each attacker, in place of `shots`, `start` and `interval`."""
    whole_trigger: bool = False
    """Every attacker draws the whole trigger. Otherwise only a lone attacker does."""
    rate: Optional[float] = Field(default=None, ge=0)
    """A striking attacker's learning rate. By default the solver's `base_lr`."""
    epochs: Optional[int] = Field(default=None, gt=0, le=MAX_EPOCHS)
    """A striking attacker's epochs. By default `local_epochs`."""
    rate_drops: bool = True
    """The rate falls tenfold after 20% and 80% of those epochs, rounded up."""
    momentum_drops: bool = True
    """Momentum falls with that rate, as in PyTorch. Otherwise it keeps its rate, as in Caffe."""
    training: List[SerializeAsAny[Training]] = []
    """A change to the attacker's training, or a list of them."""
    sending: SerializeAsAny[Sending] = Plain(name="plain")
    """What a striking attacker sends."""
    extra_data: Optional[str] = None
    """A `.npz` whose training images strikers add to theirs, and whose test images score them."""

    @field_validator("method", mode="before")
    @classmethod
    def _choose_method(cls, given: Any) -> Any:
        return choose(given, Adversary, ADVERSARIES)

    @field_validator("training", mode="before")
    @classmethod
    def _choose_training(cls, given: Any) -> Any:
        listed = given if isinstance(given, list) else [] if given is None else [given]
        return [choose(item, Training, TRAININGS) for item in listed]

    @field_validator("sending", mode="before")
    @classmethod
    def _choose_sending(cls, given: Any, info: ValidationInfo) -> Any:
        sending = choose(given, Sending, SENDINGS)
        if isinstance(sending, Adaptive) and sending.aim is None:
            aim = "accuracy" if _is_untargeted(info.data.get("method")) else "backdoor"
            return sending.model_copy(update={"aim": aim})
        return sending

    @property
    def threat(self) -> Threat:
        """The most that its method or its sending knows."""
        return max(self.method.threat, self.sending.threat, key=THREATS.index)

    @property
    def count(self) -> int:
        return self.attackers if isinstance(self.attackers, int) else len(self.attackers)

    @model_validator(mode="after")
    def _check(self) -> Attack:
        if isinstance(self.attackers, list) and len(set(self.attackers)) < self.count:
            raise ValueError("attackers lists an id twice")
        if self.share and (self.count or self.rounds is not None):
            raise ValueError("share takes the place of attackers, and cannot have lists of rounds")
        if self.per_round == "share" and self.count:
            raise ValueError("per_round: share needs a share, in place of attackers")
        if self.rounds is not None and self.count not in (0, len(self.rounds)):
            raise ValueError(f"rounds needs a list for each of the {self.count} attackers")
        return self


class Evaluation(Settings):
    every: int = Field(default=1, gt=0)
    """Rounds between measurements. The last round is always measured."""
    parts: bool = True
    """Measure each part of the trigger, beside the whole."""
    images: Optional[PositiveInt] = None
    """Use this many test images, evenly spaced, in place of all."""
    average: PositiveInt = 1
    """Reports give accuracy as the mean of those measured in the attack's last so many rounds."""


class ExperimentSettings(Settings):
    seed: int = Field(default=1, ge=0, le=MAX_SEED)
    """Decides the partition, the initial weights, the cohorts and the batches."""
    rounds: int = Field(default=10, gt=0, le=MAX_ROUNDS)
    """The last round, counting the warm-up."""
    cohort: int = Field(default=10, gt=0)
    """Participants a round."""
    cohort_mode: Literal["scheduled", "random", "fixed"] = "scheduled"
    """Strikers are put in and the rest drawn; everyone is drawn; or `cohort_ids` always train."""
    cohort_ids: Optional[List[Union[NonNegativeInt, str]]] = None
    """The fixed cohort's ids or names. By default the first `cohort` that hold images."""
    cohorts: Dict[PositiveInt, List[NonNegativeInt]] = {}
    """The ids that train in each round named; other rounds are drawn. A list starts at round 1."""
    local_epochs: int = Field(default=1, gt=0, le=MAX_EPOCHS)
    """An honest participant's epochs in a round."""
    local_rounds: int = Field(default=1, gt=0, le=MAX_ROUNDS)
    """Rounds that a cohort trains locally between aggregations, after the warm-up."""
    server_rate: float = Field(default=1, gt=0)
    """The multiple of the aggregate that is added to the global model."""
    server_optimizer: SerializeAsAny[ServerOptimizer] = SGD(name="sgd")
    """How the aggregate changes the global model, after the warm-up."""
    rate_schedule: SerializeAsAny[RateSchedule] = Constant(name="constant")
    """How the solver's rate moves over rounds. `attack.rate` does not follow it."""
    warmup: Warmup = Warmup()
    model: SerializeAsAny[Union[Model, TextModel, None]] = None
    """A PyTorch module in place of the net, with options: `module:callable`, or a text model."""
    model_output: Union[int, str, None] = None
    """If the module returns several things, the index or the name of its logits among them."""
    normalize: Optional[Normalize] = None
    """Inputs become (input - `mean`) / `std` after the trigger; `auto` takes the data's."""
    weights: Optional[str] = None
    """A weights file to start from after the warm-up, or a run's checkpoint after its round."""
    attack: Attack = Attack()
    client: SerializeAsAny[Client] = PlainClient(name="sgd")
    """How honest participants train after the warm-up, and what they keep."""
    defence: SerializeAsAny[Union[Defence, List[SerializeAsAny[Defence]]]] = Mean(name="mean")
    """How updates are aggregated. In a list, each entry but the last filters or mixes them."""
    clip: Optional[float] = Field(default=None, gt=0)
    """Cut each update to this norm before the defence sees it."""
    noise: float = Field(default=0, ge=0)
    """Standard deviation of Gaussian noise added to each parameter after the round."""
    repair: Optional[SerializeAsAny[Repair]] = None
    """What the server does to the last model before it keeps it."""
    evaluation: Evaluation = Evaluation()
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"
    """Arithmetic of the torch engine. Only float32 agrees with Caffe."""
    kernels: bool = True
    """The torch engine uses our own CPU kernels where they fit. Otherwise only PyTorch's."""
    save_updates: bool = False
    """Keep every round's updates after the warm-up, for `fedcaffe replay`."""
    save_rounds: List[PositiveInt] = []
    """Rounds after which the global model is kept, as `round_<n>.caffemodel`."""
    reference_csv: bool = False
    """Also write the result files of the DBA code."""
    report: bool = True
    """Write `report.html` and the figures when the run ends."""
    tensorboard: bool = False
    """Also log the metrics to `tensorboard/`. It needs the extra of that name."""

    @field_validator("defence", mode="before")
    @classmethod
    def _choose_defence(cls, given: Any) -> Any:
        listed = given if isinstance(given, list) else [given]
        if not listed:
            raise ValueError("the list is empty; for no defence, give mean")
        if "fedprox" in (each.get("name") if isinstance(each, dict) else each for each in listed):
            raise ValueError("fedprox is no defence; set client: fedprox, and client.mu")
        chosen = [choose(each, Defence, DEFENCES) for each in listed]
        return chosen if len(chosen) > 1 else chosen[0]

    @field_validator("model", mode="before")
    @classmethod
    def _choose_model(cls, given: Any) -> Any:
        return choose_model(given)

    @field_validator("client", mode="before")
    @classmethod
    def _choose_client(cls, given: Any) -> Any:
        return choose(given, Client, CLIENTS)

    @field_validator("repair", mode="before")
    @classmethod
    def _choose_repair(cls, given: Any) -> Any:
        return None if given is None else choose(given, Repair, REPAIRS)

    @field_validator("server_optimizer", mode="before")
    @classmethod
    def _choose_optimizer(cls, given: Any) -> Any:
        return choose(given, ServerOptimizer, OPTIMIZERS)

    @field_validator("rate_schedule", mode="before")
    @classmethod
    def _choose_schedule(cls, given: Any) -> Any:
        return choose(given, RateSchedule, RATE_SCHEDULES)

    @field_validator("cohorts", mode="before")
    @classmethod
    def _number_cohorts(cls, given: Any) -> Any:
        return dict(enumerate(given, 1)) if isinstance(given, list) else given or {}

    @property
    def defences(self) -> dict[str, Defence]:
        """The stages and then the rule, each under the key of its settings."""
        if isinstance(self.defence, list):
            return {f"defence.{index}": each for index, each in enumerate(self.defence)}
        return {"defence": self.defence}

    @property
    def rule(self) -> Defence:
        return self.defence[-1] if isinstance(self.defence, list) else self.defence

    def with_defences(self, defences: list[Defence]) -> ExperimentSettings:
        return self.model_copy(update={"defence": defences if len(defences) > 1 else defences[0]})

    @property
    def needs_gradients(self) -> bool:
        return any(defence.needs_gradients for defence in self.defences.values())

    @property
    def draws_each(self) -> bool:
        """Whether each participant joins a round by itself, so that `cohort` is only the mean."""
        return isinstance(self.rule, DPFedAvg) and self.cohort_mode != "fixed"

    @property
    def cohort_size(self) -> int:
        return len(self.cohort_ids) if self.cohort_ids else self.cohort

    @property
    def strikers_per_round(self) -> int | None:
        if self.attack.per_round == "share":
            return max(math.floor((self.attack.share or 0) * self.cohort + 0.5), 1)
        return self.attack.per_round

    @model_validator(mode="after")
    def _check(self) -> ExperimentSettings:
        if self.model_output is not None and not isinstance(self.model, Model):
            raise ValueError("model_output needs a model of your own")
        if self.cohort_ids is not None:
            if self.cohort_mode != "fixed":
                raise ValueError("cohort_ids needs cohort_mode: fixed")
            if not self.cohort_ids or len(set(self.cohort_ids)) < len(self.cohort_ids):
                raise ValueError("cohort_ids must list at least one id, and each only once")
        if self.cohorts and self.cohort_mode == "fixed":
            raise ValueError("give either cohorts, or cohort_mode: fixed")
        for round, ids in self.cohorts.items():
            if not len(set(ids)) == len(ids) == self.cohort:
                raise ValueError(
                    f"cohorts: round {round} must list {self.cohort} different ids, as cohort "
                    f"is {self.cohort}, not {ids!r:.80}"
                )
        if self.attack.per_round and self.cohort_mode != "scheduled":
            raise ValueError("attack.per_round needs cohort_mode: scheduled")
        if self.weights and self.rounds <= self.warmup.rounds:
            raise ValueError(
                f"weights take the place of rounds 1 to {self.warmup.rounds}, so rounds must be "
                f"above that, not {self.rounds}; or set warmup.rounds=0"
            )
        if isinstance(self.attack.sending, Searching) and self.local_rounds > 1:
            raise ValueError(
                f"attack.sending {self.attack.sending.name} tries one round's updates on the "
                "defence, so local_rounds must be 1"
            )
        for defence in self.defences.values():
            with calling(defence, "check_optimizer"):
                defence.check_optimizer(self.server_optimizer.name)
        check_stages(list(self.defences.values()), self.cohort_size)
        self._check_client()
        return self

    def _check_client(self) -> None:
        client = self.client
        if keeps_state(client) and self.local_rounds > 1:
            raise ValueError(
                f"client {client.name} keeps state by round, so local_rounds must be 1"
            )
        if is_personal(client) and self.repair:
            raise ValueError(
                f"repair mends the global model, and under client {client.name} each participant "
                "uses its own"
            )
        hooks = "broadcast", "local_hooks", "finalize", "voters"
        for defence in self.defences.values():
            if overrides(client, Client, "private") and overrides(defence, Defence, *hooks):
                raise ValueError(
                    f"{defence.name} works on the whole model, and under client {client.name} the "
                    "server has a part of it"
                )
