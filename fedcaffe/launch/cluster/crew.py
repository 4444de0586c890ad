"""The workers of one run, as actors on a Ray cluster.

A job is a function of its arguments and a model, so any actor may do it, and a lost one costs only
its time. A model is put into Ray's store once, from where each node fetches it once.
"""

from __future__ import annotations

import logging
import pickle
from collections import Counter, deque
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from fedcaffe.engines.crew import Crew, Job, Keep, RecentModels
from fedcaffe.engines.engine import Engine
from fedcaffe.engines.processes import answer_of
from fedcaffe.engines.worker import Habits
from fedcaffe.errors import RunError
from fedcaffe.launch.cluster.actor import Actor, Assignment, Equipment
from fedcaffe.launch.cluster.folders import OUTPUTS, pack
from fedcaffe.launch.cluster.session import RETRIES, Session
from fedcaffe.launch.study import Study
from fedcaffe.nets.spec import require
from fedcaffe.nets.workload import Workload
from fedcaffe.runs import participant_files, records
from fedcaffe.runs.checkpoint import CHECKPOINT
from fedcaffe.simulation.prepared.resources import needs, require_driver_fits
from fedcaffe.simulation.prepared.setup import Simulation
from fedcaffe.version import __version__

log = logging.getLogger("fedcaffe")

_CLOSING_SECONDS = 5


class RayCrew(Crew):
    """It joins the cluster at once. `open` needs the run's `folder` to have its files."""

    place, may_replace_workers = " on Ray", True

    def __init__(self, address: str, simulation: Simulation, engine: Engine, folder: Path) -> None:
        workload, experiment = simulation.workload, simulation.experiment
        is_one_set = len(set(simulation.checksums().values())) == 1
        require(is_one_set, "--ray needs the same data set in both phases")
        require_driver_fits(workload, experiment)
        _, memory = needs(workload, experiment, bool(engine.gpus))
        self._session = session = Session(address, engine.kind, engine.gpus, memory, "a worker")
        self._simulation, self._folder, self._engine_name = simulation, folder, engine.name
        self._ray, self._class, self.gpus = session.ray, session.remote(Actor), session.gpus
        room = max(session.room(), 1)
        self.size = engine.workers or min(room, experiment.cohort_size)
        if self.size > room:
            log.warning("So far the cluster has room for %d of the %d workers", room, self.size)
        self._models = RecentModels(self._ray.put)
        self._opening: dict[Any, Any] = {}
        """By the call that opens it, each actor that is not ready yet."""
        self._ready: list[Any] = []
        self._equipment: list[Equipment] = []
        self._failed_starts = 0

    def open(self, workload: Workload) -> None:
        simulation, dataset = self._simulation, self._simulation.source.dataset
        progress = [CHECKPOINT, participant_files.FOLDER, *records.empty_tables(simulation)]
        (files,) = pack([self._folder], [*OUTPUTS, *progress])
        data = dataset.checksum, self._ray.put(dataset.arrays)
        given = self._engine_name, self._session.gpus, files, Study.of(simulation)
        self._assignment = self._ray.put(Assignment(*given, *data))
        for _ in range(self.size):
            self._start_actor()
        while not self._ready:
            self._opened(self._next_to_end([]))

    def _start_actor(self) -> None:
        actor = self._class.remote()
        self._opening[actor.open.remote(__version__, self._assignment)] = actor

    def _next_to_end(self, running: list[Any]) -> Any:
        call = self._session.next_to_end([*self._opening, *running])
        if call is None:
            raise RunError(self._session.lack())
        return call

    def _opened(self, call: Any) -> None:
        actor = self._opening.pop(call)
        try:
            reply = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self._failed_starts += 1
            if self._failed_starts > self.size + RETRIES:
                raise RunError(f"workers keep failing to start on the cluster: {error}") from error
            self._replace(actor)
            return
        self._ready.append(actor)
        equipment = answer_of(pickle.loads(reply))
        if equipment not in self._equipment:
            self._equipment.append(equipment)
            if len(self._equipment) > 1:
                log.warning(
                    "Nodes differ in processor or libraries, so the last digits depend on which "
                    "trains whom: %s and %s",
                    *(self._equipment[0], equipment),
                )

    def _replace(self, actor: Any) -> None:
        self._ray.kill(actor)
        self._start_actor()

    def _lose(self, actor: Any) -> None:
        if actor in self._ready:
            log.warning("A worker was lost, and others do its work again")
            self._ready.remove(actor)
            self._failed_starts = 0
            self._replace(actor)

    def run(self, models: Sequence[np.ndarray], jobs: Sequence[Job], keep: Keep) -> None:
        stored = self._models.published(models)
        waiting = deque(range(len(jobs)))
        losses: Counter[int] = Counter()
        running: dict[Any, tuple[Any, int]] = {}
        while waiting or running:
            for actor in self._free(running, len(waiting)):
                index = waiting.popleft()
                job = pickle.dumps(jobs[index]._replace(model=0), pickle.HIGHEST_PROTOCOL)
                running[actor.work.remote(stored[jobs[index].model], job)] = actor, index
            call = self._next_to_end(list(running))
            if call in self._opening:
                self._opened(call)
                continue
            actor, index = running.pop(call)
            try:
                reply = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                losses[index] += 1
                if losses[index] > RETRIES:
                    raise RunError(f"each worker that took one job has died: {error}") from error
                self._lose(actor)
                waiting.appendleft(index)
            else:
                keep(index, answer_of(pickle.loads(reply)))

    def _free(self, running: dict[Any, tuple[Any, int]], waiting: int) -> list[Any]:
        """An actor for each job to send now.

        A second job in its queue hides the network's delay. At the end it would leave others idle.
        """
        busy = Counter(actor for actor, _ in running.values())
        free = [actor for actor in self._ready if not busy[actor]]
        if waiting > 2 * len(self._ready):
            free += [actor for actor in self._ready if busy[actor] < 2]
        return free[:waiting]

    def habits(self) -> list[Habits]:
        found = []
        for actor, call in [(actor, actor.habits.remote()) for actor in self._ready]:
            try:
                found.append(answer_of(pickle.loads(self._ray.get(call))))
            except self._ray.exceptions.RayError:
                self._lose(actor)
        return found

    def versions(self) -> dict[str, str]:
        return self._equipment[0].versions

    def close(self) -> None:
        if closing := [actor.close.remote() for actor in self._ready]:
            self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        for actor in [*self._ready, *self._opening.values()]:
            self._ray.kill(actor)
        self._ready, self._opening = [], {}
        self._assignment, self._models = None, RecentModels(self._ray.put)  # It frees Ray's store.
        self._session.close()
