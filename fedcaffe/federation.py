"""One round, as a function of the state before it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

import numpy as np

from fedcaffe.attacks.base import AttackContext, Hook
from fedcaffe.attacks.sending import Bounded, Plain, Scale, Scaling
from fedcaffe.defences import ON_DEVICE
from fedcaffe.defences.averaging import Mean
from fedcaffe.defences.base import Context, Defence
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.tasks import Request, Task
from fedcaffe.experiment import Experiment
from fedcaffe.matrix import finite_rows, scale_rows
from fedcaffe.server import Decision, decide
from fedcaffe.study import Study
from layers.draws import keyed_random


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


@dataclass(frozen=True)
class Outcome:
    before: np.ndarray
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
        context = _attack_context(study, state, round)
        tasks = [replace(task, gradients=wants_gradients) for task in _tasks(study, ids, context)]
        if total is not None:
            tasks = [replace(t, start=state.weights + u) for t, u in zip(tasks, total.updates)]
        trained = engine.train(state.weights, tasks, _can_stay_on_device(experiment))
        traces += list(zip(tasks, trained.traces))
        striking = np.isin(ids, list(plan.strikers([round])))
        sent = Submissions(round, np.array(ids), striking, trained.updates, trained.gradients)
        if striking.any():
            _shape_what_is_sent(sent, experiment, context)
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


def _attack_context(study: Study, state: State, round: int) -> AttackContext:
    experiment = study.experiment
    return AttackContext(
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


def _tasks(study: Study, ids: list[int], context: AttackContext) -> list[Task]:
    attack, plan, round = study.experiment.attack, study.plan, context.round
    strikers = plan.strikers([round]) if attack.sending.poisons else {}
    hook = None
    if strikers and attack.training:
        hook = Hook(tuple((training, training.prepare(context)) for training in attack.training))
    return [
        replace(plan.strike_task(round, strikers[id]), hook=hook)
        if id in strikers
        else plan.honest_task(round, id)
        for id in ids
    ]


def _shape_what_is_sent(sent: Submissions, experiment: Experiment, context: AttackContext) -> None:
    sending, rows = experiment.attack.sending, sent.striking
    honest = ~rows & finite_rows(sent.updates)
    matrices = [matrix for matrix in (sent.updates, sent.gradients) if matrix is not None]
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(sending, Scaling):
            factors = np.ones(len(rows))
            factors[rows] = sending.factors(sent.updates[rows], sent.updates[honest], context)
            for matrix in matrices:
                scale_rows(matrix, factors)
        else:
            for matrix in matrices:
                matrix[rows] = sending.send(matrix[rows], matrix[honest], context)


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
    return decide(sent.updates, context, defence, state.defence, clip, noise)


def run_round(study: Study, engine: Engine, state: State) -> Outcome:
    started = time.perf_counter()
    sent, traces = train_cohort(study, engine, state)
    received = sent
    if (
        study.experiment.save_updates
    ):  # The server clips in place, and a replay needs the originals.
        gradients = None if sent.gradients is None else sent.gradients.copy()
        received = replace(sent, updates=sent.updates.copy(), gradients=gradients)
    decision = aggregate(study, engine, state, received)
    with np.errstate(invalid="ignore"):
        after = State(
            sent.round, decision.weights, decision.weights - state.weights, decision.state
        )
    return Outcome(state.weights, after, sent, traces, decision, time.perf_counter() - started)
