"""Runs an experiment from its files to its run folder."""

from __future__ import annotations

import datetime
import logging
import math
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from threadpoolctl import threadpool_limits

from fedcaffe.config.own_code import require_as_handed
from fedcaffe.config.project import Data, read_project, run_name
from fedcaffe.config.recorded import recorded_in
from fedcaffe.engines.engine import Engine, parse_gpus
from fedcaffe.errors import RunError
from fedcaffe.launch.callback import OnRound, ask
from fedcaffe.launch.cluster.crew import RayCrew
from fedcaffe.nets.spec import require
from fedcaffe.runs import records
from fedcaffe.runs.files import default_folder
from fedcaffe.runs.reader import UNREPAIRED, Run
from fedcaffe.runs.resolved import SOLVER
from fedcaffe.runs.resuming import refuse_lost_protocol
from fedcaffe.runs.writer import RunWriter, drop_set_aside, open_run, save_final
from fedcaffe.simulation.prepared.resources import USE_LESS
from fedcaffe.simulation.prepared.setup import Simulation, prepare
from fedcaffe.simulation.rounds.evaluation import is_due
from fedcaffe.simulation.rounds.oversight import Oversight, hidden_state_of
from fedcaffe.simulation.rounds.repairing import is_repair_due, repaired
from fedcaffe.simulation.rounds.round import final_weights, run_round, scores_of
from fedcaffe.simulation.rounds.scores import Scores
from fedcaffe.simulation.rounds.state import Outcome, ServerState
from layers.loading.plugins import blame
from layers.loading.settings import InputError
from layers.poisoning.triggers import WHOLE
from layers.user_code.trust import trusting

log = logging.getLogger("fedcaffe")

_SHARED_CHECKPOINT_SECONDS = 60
_METHODS = ("defence", "attack.method", "client", "repair")


def train(
    solver: str | Path | None = None,
    params: str | Path | None = None,
    *,
    engine: str = "auto",
    gpu: str | int | Sequence[int] | None = None,
    workers: int | None = None,
    data: Data = None,
    weights: str | Path | None = None,
    rounds: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    train_warmup: bool = False,
    model: Any = None,
    defence: Any = None,
    attack: Any = None,
    client: Any = None,
    repair: Any = None,
    on_round: OnRound | None = None,
    trust_code: bool = False,
    ray: str | None = None,
) -> Run:
    """Run `fedcaffe train`. The arguments are its flags; `settings` holds the `--set` keys.

    `model` is that setting. Here it may also be a module, or a class or function that makes one.
    `defence`, `client` and `repair` are those settings, and `attack` is `attack.method`. Here each
    may also be a class or an instance, as may any plug-in in `settings`.
    `data` may also be a function, which is called with each `split`.
    `on_round` is called with each `Round`, and may return further columns for `metrics.csv`.
    """
    require(on_round is None or callable(on_round), "on_round must be a function of the round")
    if resume and out is not None and solver is None and params is None:
        solver = Run(out).path / SOLVER
    methods = {"defence": defence, "attack": attack, "client": client, "repair": repair}
    shortcuts = {"weights": weights, "rounds": rounds, "seed": seed, "model": model}
    settings = with_shortcuts(settings, **shortcuts, **methods)
    folder = default_folder(run_name(solver, params), resume) if out is None else Path(out)
    recorded = recorded_in(folder) if resume else None
    files = solver, params, settings, data, train_warmup
    with trusting(trust_code), ExitStack() as stack:
        project = read_project(*files, recorded=recorded)
        require_as_handed(project.code, settings)
        stack.enter_context(project.code)
        if resume:
            refuse_lost_protocol(project, folder)
        chosen = stack.enter_context(Engine(engine, parse_gpus(gpu), workers))
        simulation = prepare(project, chosen, fits_this_machine=ray is None)
        for notice in simulation.notices():
            log.info(notice)
        for warning in simulation.warnings():
            log.warning(warning)
        # Whatever can refuse the run does so before it has a folder, which Ray's actors then need.
        if ray is None:
            chosen.open(simulation.workload)
        else:
            chosen.hire(RayCrew(ray, simulation, chosen, folder))
        with open_run(simulation, folder, resume) as writer:
            if ray is not None:
                chosen.open(simulation.workload)
            log.info("Writing %s, with %s", folder, chosen.description())
            finish(writer, chosen, advance([writer], chosen, on_round=on_round))
    return Run(folder)


def with_shortcuts(settings: Mapping[str, Any] | None, **flags: Any) -> dict[str, Any]:
    arguments = (settings or {}).get("model")
    if isinstance(arguments, Mapping) and not isinstance(flags.get("model"), (Mapping, type(None))):
        flags["model"] = {**arguments, "name": flags["model"]}
    flags["attack.method"] = flags.pop("attack", None)
    given = {key: value for key, value in flags.items() if value is not None}
    # A method comes first, so that `settings` may hold its options.
    methods = {key: given.pop(key) for key in _METHODS if key in given}
    for key in methods.keys() & {key.replace(".name", "") for key in settings or {}}:
        raise InputError(f"{key} is given twice, as an argument and in settings; give it once")
    return {**methods, **(settings or {}), **given}


def advance(
    writers: Sequence[RunWriter],
    engine: Engine,
    until: int | None = None,
    seconds: float = math.inf,
    on_round: OnRound | None = None,
    before_round: Callable[[], None] | None = None,
) -> ServerState:
    """Run rounds, and record each with every writer that lacks it.

    Several writers must be runs that train alike up to `until`. They may be measured differently.
    """
    leader = min(writers, key=lambda writer: writer.round)
    simulation, state = leader.simulation, leader.state()
    for notice in filter(None, [writer.note_engine(engine) for writer in writers]):
        log.warning(notice)
    last, first, started = until or simulation.experiment.rounds, state.round, time.monotonic()
    # Copies of one checkpoint for a hundred runs would take longer than the round.
    pause, saved = _SHARED_CHECKPOINT_SECONDS * (len(writers) > 1), started
    out_of_time = False
    with threadpool_limits(1), simulation.project.code:
        if hidden_state_of(state):
            _catch_up(simulation, engine, state)
        oversight = Oversight(simulation, engine)
        while state.round < last and not out_of_time:
            with _naming_the_round(state.round + 1, leader.folder):
                if before_round:
                    before_round()
                outcome = run_round(simulation, engine, state)
                scores, is_stopped = _record(outcome, leader, writers, engine, on_round)
                state = oversight.after(outcome)
                last = state.round if is_stopped else last
                now = time.monotonic()
                # After a pause, a run with hidden state would have to begin again.
                out_of_time = now - started > seconds and not hidden_state_of(state)
                if now - saved >= pause or state.round >= last or out_of_time:
                    for writer in (writer for writer in writers if writer.round == state.round):
                        state = writer.checkpoint(state)
                    saved = now
                if is_stopped:
                    leader.end_here()
            left = (now - started) / (state.round - first) * max(last - state.round, 0)
            log.info(_progress(state.round, last, scores, leader, left))
    return state


@contextmanager
def _naming_the_round(round: int, folder: Path) -> Iterator[None]:
    kept = f"The last checkpoint is kept, and --resume continues {folder}"
    try:
        yield
    except MemoryError as error:
        raise RunError(f"round {round}: out of memory ({error}); {USE_LESS}\n{kept}") from error
    except (RunError, OSError) as error:
        cause = blame(error) or error
        raise RunError(f"round {round}: {cause}\n{kept}") from error.__cause__ or error


def _catch_up(simulation: Simulation, engine: Engine, reached: ServerState) -> None:
    """Repeat a resumed run's rounds, for the values that the user's code keeps for itself."""
    log.warning(
        "Your code keeps %s outside its state, so rounds up to %d are trained again to restore it",
        *(hidden_state_of(reached), reached.round),
    )
    state = ServerState.first(simulation)
    while state.round < reached.round:
        state = run_round(simulation, engine, state).state
        weights = final_weights(simulation, engine, state)
        if is_due(simulation, state.round):
            scores_of(simulation, engine, replace(state, weights=weights))


def _record(
    outcome: Outcome,
    leader: RunWriter,
    writers: Sequence[RunWriter],
    engine: Engine,
    on_round: OnRound | None,
) -> tuple[Scores | None, bool]:
    """Score and record a round. It gives the scores, and whether `on_round` has stopped the run."""
    state = outcome.state
    weights = final_weights(leader.simulation, engine, state)
    measured: dict[str, tuple[Scores, float]] = {}

    def rows_of(writer: RunWriter, with_scores: bool) -> tuple[records.RowsByTable, Scores | None]:
        if with_scores and writer.measuring not in measured:
            started = time.perf_counter()
            found = scores_of(writer.simulation, engine, replace(state, weights=weights))
            measured[writer.measuring] = found, time.perf_counter() - started
        scores, seconds = measured[writer.measuring] if with_scores else (None, 0.0)
        return records.rows(writer.simulation, outcome, scores, outcome.seconds + seconds), scores

    is_stopped = False
    for writer in (writer for writer in writers if writer.round < state.round):
        rows, scores = rows_of(writer, is_due(writer.simulation, state.round))
        own: Mapping[str, Any] = {}
        if on_round:
            own, is_stopped = ask(on_round, writer.simulation, engine, weights, rows)
        if is_stopped:
            rows, scores = rows_of(writer, with_scores=True)
        if is_repair_due(writer.simulation, state.round) or (
            is_stopped and writer.simulation.experiment.repair
        ):
            rows[records.REPAIR] = _repair_rows(writer, engine, replace(state, weights=weights))
        writer.record(outcome, weights, rows, own)
    for warning in records.warnings(outcome, scores):
        log.warning("Round %d: %s", state.round, warning)
    return scores, is_stopped


def _repair_rows(writer: RunWriter, engine: Engine, state: ServerState) -> list[list[Any]]:
    simulation = writer.simulation
    kept = repaired(simulation, engine, state.weights, state.round)
    writer.repaired = {state.round: kept}
    before, after = (
        scores_of(simulation, engine, replace(state, weights=w)) for w in (state.weights, kept)
    )
    log.info("Round %d, repaired:  %s", state.round, "  ".join(_rates(after)))
    return records.repair_rows(simulation, state.round, before, after)


def _rates(scores: Scores) -> list[str]:
    rates = {"accuracy": scores.clean, "attack success": scores.triggered.get(WHOLE)}
    return [f"{name} {tally.rate or 0:6.1%}" for name, tally in rates.items() if tally]


def _progress(round: int, last: int, scores: Scores | None, writer: RunWriter, left: float) -> str:
    parts = [f"round {round:{len(str(last))}}/{last}"]
    if scores:
        parts += _rates(scores)
    parts.append(f"{datetime.timedelta(seconds=int(left))} left")
    roster = writer.simulation.roster
    span = roster.span(round)
    strikers = sorted(set(roster.strikers(span)) & set(roster.cohort(span)))
    return "  ".join(parts + [f"strike by {', '.join(map(str, strikers))}"] * bool(strikers))


def finish(writer: RunWriter, engine: Engine, state: ServerState) -> None:
    simulation, run = writer.simulation, Run(writer.folder)
    with threadpool_limits(1), simulation.project.code:
        weights = final_weights(simulation, engine, state)
        if simulation.experiment.repair:
            writer.save_model(UNREPAIRED, weights)
            if state.round not in writer.repaired:
                writer.repaired[state.round] = repaired(simulation, engine, weights, state.round)
            weights = writer.repaired[state.round]
        save_final(writer.folder, simulation.workload, weights)
        if span := run.lifespan:
            log.info("The backdoor's lifespan: %s", span)
        if simulation.experiment.report:
            # Matplotlib is slow to import, and workers never need it.
            from fedcaffe.runs.report import exhibits, pages

            with simulation.drawing("exhibits", state.round):
                exhibits.save(simulation, engine, replace(state, weights=weights), writer.folder)
            log.info("Report: %s", pages.write_run_report(run, writer.folder))
    drop_set_aside(writer.folder)
