"""One round, as a function of the state before it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

import numpy as np

from fedcaffe.config.experiment import Experiment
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
from fedcaffe.simulation.study import Study
from layers.draws import keyed_random
from layers.plugins import is_built_in


@dataclass(frozen=True)
class State:
    round: int
    weights: np.ndarray
    last_step: np.ndarray
    defence: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def first(cls, study: Study) -> State:
        skipped = study.experiment.warmup.rounds if study.experiment.weights else 0
        weights = study.initial_weights()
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
    before: State
    state: State
    sent: Submissions
    traces: list[tuple[Task, np.ndarray]]
    """Each task with its (loss, correct, images) by step."""
    decision: Decision
    seconds: float


def train_cohort(
    study: Study, engine: Engine, state: State
) -> tuple[Submissions, list[tuple[Task, np.ndarray]]]:
    experiment, plan = study.experiment, study.plan
    span = plan.span(state.round + 1)
    ids = plan.cohort(span)
    reads_gradients = experiment.defence.needs_gradients or experiment.save_updates
    wants_gradients = reads_gradients and span[0] > experiment.warmup.rounds
    total: Submissions | None = None
    traces = []
    for round in span:
        caller = attack_caller(study, state, round)
        tasks = [replace(task, gradients=wants_gradients) for task in _tasks(study, ids, caller)]
        if total is not None:
            tasks = [replace(t, start=state.weights + u) for t, u in zip(tasks, total.updates)]
        trained = engine.train(state.weights, tasks, _can_stay_on_device(experiment))
        traces += list(zip(tasks, trained.traces))
        striking = np.isin(ids, list(plan.strikers([round])))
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


def _can_stay_on_device(experiment: Experiment) -> bool:
    """Whether everything that reads the round's updates can read them there."""
    return (
        type(experiment.defence) in ON_DEVICE
        and type(experiment.attack.sending) in (Plain, Scale, Bounded)
        and experiment.local_rounds == 1
        and not experiment.save_updates
    )


def attack_caller(study: Study, state: State, round: int) -> Caller:
    experiment = study.experiment
    context = AttackContext(
        round,
        study.model.layout,
        state.weights,
        state.last_step,
        experiment.cohort_size,
        experiment.server_rate,
        experiment.defence,
        experiment.clip,
        keyed_random(experiment.seed, "attack", round),
    )
    return Caller(context, strict=not experiment.format1)


def _tasks(study: Study, ids: list[int], caller: Caller) -> list[Task]:
    attack, plan, round = study.experiment.attack, study.plan, caller.context.round
    strikers = plan.strikers([round]) if attack.sending.poisons else {}
    hook = None
    if strikers and attack.training:
        hook = caller.prepare(attack.training)
    return [
        replace(plan.strike_task(round, strikers[id]), hook=hook)
        if id in strikers
        else plan.honest_task(round, id)
        for id in ids
    ]


def sends_gradients(experiment: Experiment) -> bool:
    """Gradients that are only saved do not go through a user's `send`, which may keep a count."""
    sending = experiment.attack.sending
    is_harmless = is_built_in(sending) or only_scales(sending)
    return is_harmless or experiment.defence.needs_gradients or experiment.format1


def aggregate(study: Study, engine: Engine, state: State, sent: Submissions) -> Decision:
    experiment, model = study.experiment, study.model
    defence: Defence = experiment.defence
    rate, clip, noise = experiment.server_rate, experiment.clip, experiment.noise
    if sent.round <= experiment.warmup.rounds:
        defence, rate, clip, noise = Mean(), experiment.warmup.server_rate, None, 0

    def train_on_root() -> np.ndarray:
        update = engine.train(state.weights, [study.plan.root_task(sent.round)]).updates[0]
        return update if np.isfinite(update).all() else np.zeros_like(update)

    def logits(weights: np.ndarray, images: np.ndarray) -> np.ndarray:
        request = Request(np.asarray(images, np.float32))
        return engine.logits(np.asarray(weights, np.float32), [request])[0][0]

    context = Context(
        round=sent.round,
        ids=sent.ids,
        samples=study.plan.sizes[sent.ids],
        layout=model.layout,
        weights=state.weights,
        compared=slice(None if defence.statistics else model.layout.parameters),
        random=keyed_random(experiment.seed, "defence", sent.round),
        server_rate=rate,
        base_lr=model.rule.base_lr,
        weight_decay=model.rule.weight_decay,
        image_shape=model.test.image_shape,
        train_on_root=train_on_root,
        logits=logits,
        gradients=sent.gradients if defence.needs_gradients else None,
    )
    return decide(
        sent.updates, context, defence, state.defence, clip, noise, not experiment.format1
    )


def run_round(study: Study, engine: Engine, state: State) -> Outcome:
    started = time.perf_counter()
    sent, traces = train_cohort(study, engine, state)
    received = sent
    if study.experiment.save_updates:  # The server clips in place; a replay needs the originals.
        gradients = None if sent.gradients is None else sent.gradients.copy()
        received = replace(sent, updates=sent.updates.copy(), gradients=gradients)
    decision = aggregate(study, engine, state, received)
    with np.errstate(invalid="ignore"):
        after = State(
            sent.round, decision.weights, decision.weights - state.weights, decision.state
        )
    return Outcome(state, after, sent, traces, decision, time.perf_counter() - started)
