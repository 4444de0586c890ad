"""One round, as a function of the state before it."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

import numpy as np

from fedcaffe.engines.engine import Engine
from fedcaffe.methods.clients.calls import is_personal
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.simulation.rounds.clients import own_model
from fedcaffe.simulation.rounds.cohort import train_cohort
from fedcaffe.simulation.rounds.evaluation import evaluate
from fedcaffe.simulation.rounds.scores import Scores
from fedcaffe.simulation.rounds.server import Server
from fedcaffe.simulation.rounds.state import ADVERSARY, Outcome, ServerState


def run_round(simulation: Simulation, engine: Engine, state: ServerState) -> Outcome:
    started = time.perf_counter()
    round = simulation.roster.span(state.round + 1)[-1]
    server = Server(simulation, engine, round)
    broadcast = server.broadcast(server.calibrate(state))
    hooks = server.local_hooks(broadcast)
    with simulation.drawing("cohort", round):
        sent, traces, planned, unmoved, struck = train_cohort(simulation, engine, broadcast, hooks)
    # The server clips in place, and a replay needs the originals.
    received = sent.copy() if simulation.experiment.save_updates else sent
    decision, after = server.aggregate(planned, received, unmoved)
    if struck:
        with simulation.drawing("observing", round):
            after = struck.observe(after)
    with np.errstate(invalid="ignore"):
        after = replace(after, round=round, last_step=after.weights - state.weights)
    return Outcome(broadcast, after, sent, traces, decision, time.perf_counter() - started)


def final_weights(simulation: Simulation, engine: Engine, state: ServerState) -> np.ndarray:
    """The model that is scored and saved."""
    return Server(simulation, engine, state.round).finalize(state)


def scores_of(simulation: Simulation, engine: Engine, state: ServerState) -> Scores:
    """Score the state's weights. Under a personal client, score the participants' own models."""
    server, adversary = Server(simulation, engine, state.round), state.of(ADVERSARY)
    with simulation.drawing("scores", state.round):
        scores = evaluate(simulation, engine, state.weights, adversary, server.voters(state))
        if not is_personal(simulation.experiment.client):
            return scores
        if state.round <= simulation.experiment.warmup.rounds:
            return replace(scores, of_global=scores)
        voters, model = server.voters(state), partial(own_model, simulation, state)
        own = evaluate(simulation, engine, state.weights, adversary, voters, model)
        return replace(own, of_global=scores)
