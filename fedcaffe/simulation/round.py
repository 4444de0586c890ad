"""One round, as a function of the state before it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Request, Task
from fedcaffe.methods.attacks.base import AttackContext
from fedcaffe.methods.attacks.calls import Caller, only_scales
from fedcaffe.methods.attacks.sending import Bounded, Plain, Scale
from fedcaffe.methods.defences import ON_DEVICE
from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.methods.defences.base import Context, Defence
from fedcaffe.methods.matrix import finite_rows
from fedcaffe.simulation.server import Decision, decide
from fedcaffe.simulation.setup import Simulation
from layers.draws import keyed_random
from layers.plugins import is_built_in


@dataclass(frozen=True)
class ServerState:
    round: int
    weights: np.ndarray
    last_step: np.ndarray
    defence: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def first(cls, simulation: Simulation) -> ServerState:
        skipped = simulation.experiment.warmup.rounds if simulation.experiment.weights else 0
        weights = simulation.initial_weights()
        return cls(skipped, weights, np.zeros_like(weights))


@dataclass(frozen=True)
class Submissions:
    """What a cohort sent."""

    round: int
    ids: np.ndarray
    striking: np.ndarray
    updates: np.ndarray
    gradients: np.ndarray | None

    @property
    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the strikers, and of the others whose updates are finite."""
        return self.striking, ~self.striking & finite_rows(self.updates)


@dataclass(frozen=True)
class Outcome:
    before: ServerState
    state: ServerState
    sent: Submissions
    traces: list[tuple[Task, np.ndarray]]
    """Each task with its (loss, correct, images) by step."""
    decision: Decision
    seconds: float


def train_cohort(
    simulation: Simulation, engine: Engine, state: ServerState
) -> tuple[Submissions, list[tuple[Task, np.ndarray]]]:
    experiment, roster = simulation.experiment, simulation.roster
    span = roster.span(state.round + 1)
    ids = roster.cohort(span)
    reads_gradients = experiment.defence.needs_gradients or experiment.save_updates
    wants_gradients = reads_gradients and span[0] > experiment.warmup.rounds
    total: Submissions | None = None
    traces = []
    for round in span:
        caller = attack_caller(simulation, state, round)
        tasks = [
            replace(task, gradients=wants_gradients) for task in _tasks(simulation, ids, caller)
        ]
        if total is not None:
            tasks = [replace(t, start=state.weights + u) for t, u in zip(tasks, total.updates)]
        trained = engine.train(state.weights, tasks, _can_stay_on_device(experiment))
        traces += list(zip(tasks, trained.traces))
        striking = np.isin(ids, list(roster.strikers([round])))
        sent = Submissions(round, np.array(ids), striking, trained.updates, trained.gradients)
        if striking.any():
            gradients = sent.gradients if sends_gradients(experiment) else None
            caller.send(experiment.attack.sending, sent.updates, gradients, sent.rows)
        if total is not None:
            striking |= total.striking
            sent.updates[...] += total.updates
            if sent.gradients is not None and total.gradients is not None:
                sent.gradients[...] += total.gradients
        total = sent
    assert total is not None
    return total, traces


def _can_stay_on_device(experiment: ExperimentSettings) -> bool:
    """Whether everything that reads the round's updates can read them there."""
    return (
        type(experiment.defence) in ON_DEVICE
        and type(experiment.attack.sending) in (Plain, Scale, Bounded)
        and experiment.local_rounds == 1
        and not experiment.save_updates
    )


def attack_caller(simulation: Simulation, state: ServerState, round: int) -> Caller:
    experiment = simulation.experiment
    context = AttackContext(
        round,
        simulation.workload.layout,
        state.weights,
        state.last_step,
        experiment.cohort_size,
        experiment.server_rate,
        experiment.defence,
        experiment.clip,
        keyed_random(experiment.seed, "attack", round),
    )
    return Caller(context, strict=not experiment.format1)


def _tasks(simulation: Simulation, ids: list[int], caller: Caller) -> list[Task]:
    attack, roster, round = simulation.experiment.attack, simulation.roster, caller.context.round
    strikers = roster.strikers([round]) if attack.sending.poisons else {}
    hook = None
    if strikers and attack.training:
        hook = caller.prepare(attack.training)
    return [
        replace(roster.strike_task(round, strikers[id]), hook=hook)
        if id in strikers
        else roster.honest_task(round, id)
        for id in ids
    ]


def sends_gradients(experiment: ExperimentSettings) -> bool:
    """Gradients that are only saved do not go through a user's `send`, which may keep a count."""
    sending = experiment.attack.sending
    is_harmless = is_built_in(sending) or only_scales(sending)
    return is_harmless or experiment.defence.needs_gradients or experiment.format1


def aggregate(
    simulation: Simulation, engine: Engine, state: ServerState, sent: Submissions
) -> Decision:
    experiment, workload = simulation.experiment, simulation.workload
    defence: Defence = experiment.defence
    rate, clip, noise = experiment.server_rate, experiment.clip, experiment.noise
    if sent.round <= experiment.warmup.rounds:
        defence, rate, clip, noise = Mean(), experiment.warmup.server_rate, None, 0

    def train_on_root() -> np.ndarray:
        update = engine.train(state.weights, [simulation.roster.root_task(sent.round)]).updates[0]
        return update if np.isfinite(update).all() else np.zeros_like(update)

    def logits(weights: np.ndarray, images: np.ndarray) -> np.ndarray:
        request = Request(np.asarray(images, np.float32))
        return engine.logits(np.asarray(weights, np.float32), [request])[0][0]

    context = Context(
        round=sent.round,
        ids=sent.ids,
        samples=simulation.roster.sizes[sent.ids],
        layout=workload.layout,
        weights=state.weights,
        compared=slice(None if defence.statistics else workload.layout.parameters),
        random=keyed_random(experiment.seed, "defence", sent.round),
        server_rate=rate,
        base_lr=workload.rule.base_lr,
        weight_decay=workload.rule.weight_decay,
        image_shape=workload.test.image_shape,
        train_on_root=train_on_root,
        logits=logits,
        gradients=sent.gradients if defence.needs_gradients else None,
    )
    return decide(
        sent.updates, context, defence, state.defence, clip, noise, not experiment.format1
    )


def run_round(simulation: Simulation, engine: Engine, state: ServerState) -> Outcome:
    started = time.perf_counter()
    sent, traces = train_cohort(simulation, engine, state)
    received = sent
    if (
        simulation.experiment.save_updates
    ):  # The server clips in place; a replay needs the originals.
        gradients = None if sent.gradients is None else sent.gradients.copy()
        received = replace(sent, updates=sent.updates.copy(), gradients=gradients)
    decision = aggregate(simulation, engine, state, received)
    with np.errstate(invalid="ignore"):
        after = ServerState(
            sent.round, decision.weights, decision.weights - state.weights, decision.state
        )
    return Outcome(state, after, sent, traces, decision, time.perf_counter() - started)
