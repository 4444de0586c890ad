"""A solver file: its nets, its update rule and its rate policy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

import numpy as np

from fedcaffe.nets.prototxt import MAX_PROTOTXT_BYTES, NetFile, net_file, parse, read_net
from fedcaffe.nets.schema import Message, enum_name, pb
from layers.loading.settings import InputError, suggest
from layers.loading.yaml_text import read_text

ADAM_W = "AdamW"
"""PyTorch's, which Caffe lacks. Its weight decay is apart from the gradient."""
SOLVER_TYPES = ("SGD", "Nesterov", "Adam", "AdaGrad", "RMSProp", "AdaDelta", ADAM_W)
POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid")
NET_FIELDS = ("net", "net_param", "train_net", "train_net_param", "test_net", "test_net_param")


def read_solver(path: Path) -> Message:
    solver = parse(read_text(path, MAX_PROTOTXT_BYTES), pb.SolverParameter(), path)
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise InputError(f"{path}: has both type and the old solver_type")
        solver.type = {kind.upper(): kind for kind in SOLVER_TYPES}[
            enum_name(solver, "solver_type")
        ]
        solver.ClearField("solver_type")
    return solver


def solver_nets(solver: Message, path: Path) -> tuple[NetFile, list[NetFile]]:
    """The net to train, and those named for testing only."""
    given = [field for field in NET_FIELDS[:4] if solver.HasField(field)]
    if len(given) != 1:
        raise InputError(f"{path}: needs exactly one of {', '.join(NET_FIELDS[:4])}")

    def load(source: str | Message) -> NetFile:
        return (
            read_net(_locate(source, path)) if isinstance(source, str) else net_file(source, path)
        )

    tests = [*solver.test_net_param, *solver.test_net]
    return load(getattr(solver, given[0])), [load(source) for source in tests]


def folders_around(file: Path) -> list[Path]:
    """Where a path that it names is looked for. Caffe's examples name theirs from Caffe's root."""
    return [file.parent, Path(), *file.absolute().parent.parents]


def _locate(name: str, solver: Path) -> Path:
    for candidate in (folder / name for folder in folders_around(solver)):
        if candidate.is_file():
            return candidate
    nearby = [file.name for file in solver.parent.glob("*.prototxt") if file.name != solver.name]
    raise InputError(
        f"{solver}: its net '{name}' is neither beside it nor in the working directory"
        + suggest(name, nearby)
    )


@dataclass(frozen=True)
class Rule:
    """What a solver does with gradients. The fields are Caffe's."""

    type: str
    base_lr: float
    lr_policy: str
    gamma: float
    power: float
    stepsize: int
    stepvalue: tuple[int, ...]
    max_iter: int
    momentum: float
    momentum2: float
    delta: float
    rms_decay: float
    weight_decay: float
    regularization_type: str
    clip_gradients: float
    iter_size: int

    @classmethod
    def of(cls, solver: Message, where: object) -> Rule:
        values = {name: getattr(solver, name) for name in cls.__dataclass_fields__}
        if solver.type == ADAM_W and not solver.HasField("momentum"):
            values["momentum"] = 0.9  # Caffe's default of 0 would be another method.
        rule = cls(**{**values, "stepvalue": tuple(solver.stepvalue)})
        for problem in rule._problems():
            raise InputError(f"{where}: {problem}")
        return rule

    def _problems(self) -> Iterator[str]:
        choices = {"type": SOLVER_TYPES, "lr_policy": POLICIES, "regularization_type": ("L1", "L2")}
        for field, known in choices.items():
            value = getattr(self, field)
            if value not in known:
                named = f"unknown {field} '{value}'" if value else f"{field} is missing"
                yield named + suggest(value, known)
        for field in ("base_lr", "momentum", "momentum2", "weight_decay", "gamma", "delta"):
            value = getattr(self, field)
            if not math.isfinite(value) or (value < 0 and field != "gamma"):
                yield f"{field} must be a finite number from 0, not {value:g}"
        needed = {"step": "stepsize", "poly": "max_iter"}.get(self.lr_policy)
        if needed and getattr(self, needed) < 1:
            yield f"lr_policy '{self.lr_policy}' needs a positive {needed}"
        if self.iter_size < 1:
            yield "iter_size must be at least 1"
        if self.type in ("AdaGrad", "RMSProp") and self.momentum:
            yield f"{self.type} takes no momentum"
        if self.type == ADAM_W and self.regularization_type != "L2":
            yield "AdamW has a weight decay of its own, and takes no regularization_type"
        if self.type == ADAM_W and max(self.momentum, self.momentum2) >= 1:
            yield "AdamW's momentum and momentum2 must be under 1"
        if self.type == "RMSProp" and not 0 <= self.rms_decay < 1:
            yield "rms_decay must be from 0 to under 1"

    @property
    def history_holds_rate(self) -> bool:
        """Whether its momentum is a sum of past steps. The other types keep raw gradients."""
        return self.type in ("SGD", "Nesterov")

    def stage_after(self, stage: int, iteration: int) -> int:
        """The multistep policy's `current_step`, which advances at most once an iteration."""
        return stage + (stage < len(self.stepvalue) and iteration >= self.stepvalue[stage])

    def rate(self, iteration: int, stage: int = 0) -> float:
        gamma = np.float64(self.gamma)
        factors = {
            "fixed": lambda: 1,
            "step": lambda: gamma ** (iteration // self.stepsize),
            "exp": lambda: gamma**iteration,
            "inv": lambda: (1 + gamma * iteration) ** -self.power,
            "multistep": lambda: gamma**stage,
            "poly": lambda: np.float64(1 - iteration / self.max_iter) ** self.power,
            "sigmoid": lambda: 1 / (1 + np.exp(-gamma * (iteration - self.stepsize))),
        }
        with np.errstate(all="ignore"):
            return float(self.base_lr * factors[self.lr_policy]())

    def reach(self, steps: int) -> float:
        """How far so many steps of SGD, or of Nesterov's, move a weight whose gradient is 1."""
        moved = history = 0.0
        for rate in self.rates(steps):
            history = self.momentum * history + rate
            moved += rate + self.momentum * history if self.type == "Nesterov" else history
        return moved

    def rates(self, steps: int) -> list[float]:
        rates, stage = [], 0
        for iteration in range(steps):
            stage = self.stage_after(stage, iteration)
            rates.append(self.rate(iteration, stage))
        return rates
