"""An experiment that has passed every check, and is ready to run."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ContextManager, Iterator, Sequence

import numpy as np

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.config.project import ProjectFiles
from fedcaffe.engines import availability
from fedcaffe.engines.engine import Engine
from fedcaffe.methods.attacks.sending import Scale
from fedcaffe.methods.clients.calls import is_personal
from fedcaffe.methods.training import has_loss
from fedcaffe.nets.spec import require
from fedcaffe.nets.subsets import Subset
from fedcaffe.nets.workload import Workload
from fedcaffe.simulation.prepared import text
from fedcaffe.simulation.prepared.checks import build_workload
from fedcaffe.simulation.prepared.fitting import (
    as_assignments,
    check_servers_methods,
    fitted_defences,
    shared_tensors,
)
from fedcaffe.simulation.prepared.idle_settings import idle_settings
from fedcaffe.simulation.prepared.normalizing import with_normalizing
from fedcaffe.simulation.prepared.own_images import own_images, withholding
from fedcaffe.simulation.prepared.privacy import Privacy, privacy_of
from fedcaffe.simulation.prepared.resources import worker_count
from fedcaffe.simulation.prepared.roster import Roster
from fedcaffe.simulation.prepared.start import Start, started
from layers.data import datasets
from layers.data.batches import Examples, Source
from layers.draws import following, keyed_seed
from layers.loading.settings import InputError
from layers.poisoning.triggers import WHOLE


@dataclass(frozen=True)
class Simulation:
    project: ProjectFiles
    workload: Workload
    roster: Roster
    source: Source
    test_source: Source
    start: Start
    extra_train: Examples | None
    """The attackers' own images, as is `extra_test`."""
    extra_test: Examples | None
    derived: dict[str, Any]
    """The defences' options that follow this run, by their dotted keys."""
    shared: Subset
    """The tensors that participants send."""

    @property
    def experiment(self) -> ExperimentSettings:
        return self.project.experiment

    def initial_weights(self) -> np.ndarray:
        if self.start.weights is not None:
            return self.start.weights
        return self.workload.first_weights()

    @cached_property
    def private_columns(self) -> np.ndarray:
        """The places in the weight vector that each participant keeps to itself."""
        if self.shared.is_whole:
            return np.zeros(0, int)
        columns = np.arange(self.workload.layout.size)
        return np.setdiff1d(columns, self.shared.taken_from(columns))

    @cached_property
    def privacy(self) -> Privacy | None:
        return privacy_of(self.roster, self.start.round)

    @property
    def has_labels_by_position(self) -> bool:
        tokens = self.workload.test.tokens
        return bool(tokens and tokens.by_position)

    def class_counts(self) -> np.ndarray:
        """The training images, counted by participant and class, if a row has only one."""
        if self.has_labels_by_position:
            return self.roster.sizes[:, None]
        labels, classes = self.source.labels, int(self.source.labels.max()) + 1
        shares = self.source.shares
        return np.array([np.bincount(labels[share], minlength=classes) for share in shares])

    def root_set(self) -> Examples:
        return self.source.examples_of(self.source.root_set)

    def drawing(self, purpose: str, round: int) -> ContextManager[None]:
        """A block in which a plug-in's draws from the global generators follow the seed."""
        if not self.project.code.is_needed:
            return nullcontext()
        return following(keyed_seed(self.experiment.seed, f"global {purpose}", round))

    def checksums(self) -> dict[str, str]:
        return {"train": self.source.dataset.checksum, "test": self.test_source.dataset.checksum}

    def notices(self) -> Iterator[str]:
        """What is allowed, but worth knowing before the run starts."""
        experiment, attackers = self.experiment, self.roster.attackers
        yield from self.project.notices
        if self.derived:
            names = " then ".join(defence.name for defence in experiment.defences.values())
            yield f"{names} follows the run: {as_assignments(self.derived)}"
        if self.privacy and self.privacy.voided_by:
            yield f"{self.privacy.rule.name} gives no epsilon, as {self.privacy.voided_by}"
        if frozen := self.workload.frozen.whole.size - self.workload.layout.size:
            yield f"{frozen:,} frozen values stay out of the updates"
        if experiment.attack.per_round == "share" and attackers:
            yield f"attack.per_round follows attack.share: {experiment.strikers_per_round} a round"
        if architecture := self.workload.architecture:
            yield f"Model {architecture.name} runs {architecture.how_it_runs()}"
        yield from text.notices_of(self.source, self.workload.poison)
        if owners := self.source.names:
            yield f"{len(owners)} participants, one for each owner: {_some(owners)}"
        if classes := self.source.dataset.arrays.names.classes:
            yield f"Classes: {_some([f'{label} {name}' for label, name in enumerate(classes)])}"
        empty = np.flatnonzero(self.roster.sizes == 0).tolist()
        if empty:
            yield f"{len(empty)} participants hold no data, and are never drawn: {_some(empty)}"
        labels = np.unique(self.source.labels)
        absent = np.setdiff1d(np.arange(labels[-1]), labels)[:20].tolist()
        if absent and not self.workload.train.tokens:
            yield f"No training image has the labels {absent}, as with an empty class folder"
        elif absent and not self.has_labels_by_position:
            yield f"No training text has the labels {absent}; classes are counted from 0"
        if self.start.unused:
            yield f"Unused layers in {experiment.weights}: {', '.join(self.start.unused)}"
        if not all(node.attrs.get("stored", True) for node in self.workload.test.graph.nodes):
            yield "BatchNorm uses each test batch's statistics, so scores depend on the batches"
        if attackers:
            ids, roster = [each.id for each in attackers[:20]], self.roster
            unit = "rows of text" if self.workload.train.tokens else "images"
            held = (f"{roster.name_of(id)} ({roster.sizes[id]} {unit})" for id in ids)
            more = f", and {len(attackers) - 20} more" * (len(attackers) > 20)
            yield f"Attackers: {', '.join(held)}{more}"
            yield from self._gaps_in_the_attack()
        elif experiment.attack.rounds:
            yield "attack.rounds has no effect, as attack.attackers is 0"
        if attackers and isinstance(experiment.attack.sending, Scale):
            terms = experiment.attack.sending.factor, experiment.server_rate, experiment.cohort_size
            yield (
                f"Effective factor: scale {terms[0]:g} x server rate {terms[1]:g} / cohort "
                f"{terms[2]} = {terms[0] * terms[1] / terms[2]:g} (1 replaces the model)"
            )

    def warnings(self) -> list[str]:
        """Settings that will do nothing in this run, and data that may be a mistake."""
        warnings = [*idle_settings(self.project, self.roster, self.start.round), *self._odd_data()]
        architecture = self.workload.architecture
        if architecture and architecture.is_random_in_testing:
            warnings.append(
                f"Model {architecture.name} is random in testing, so its scores are those of one "
                "draw. Does it call F.dropout without training=self.training?"
            )
        return warnings

    def _odd_data(self) -> Iterator[str]:
        pairs = self.source.dataset.arrays.names.look_alikes()
        if alike := [f"'{first}' and '{second}'" for first, second in pairs]:
            yield f"The data has names that look alike, and count as different: {_some(alike)}"
        classes = self.source.dataset.arrays.names.classes
        unseen = np.setdiff1d(self.test_source.labels, self.source.labels).tolist()
        if unseen and not self.has_labels_by_position:
            named = [f"'{classes[label]}'" if classes else label for label in unseen]
            yield f"These classes are in the test data alone, so none is learned: {_some(named)}"
        poison, inputs = self.workload.poison, self.test_source.images[:1000]
        if poison and poison.trigger.needs_images and inputs.dtype != np.uint8:
            low, high = inputs.min(), inputs.max()
            if low < 0 or high > 1:
                yield (
                    f"The trigger takes 0 for black and 1 for white, and the inputs go from "
                    f"{low:.3g} to {high:.3g}. Give pixels as they are, and set normalize"
                )

    def _gaps_in_the_attack(self) -> Iterator[str]:
        experiment, attackers = self.experiment, self.roster.attackers
        firsts = [each.rounds[0] if each.rounds else math.inf for each in attackers]
        idle = [each.id for each, first in zip(attackers, firsts) if first > experiment.rounds]
        if idle and experiment.attack.stop:
            yield f"Attackers {idle} do not strike before attack.stop, or the run's end"
        elif idle:
            yield f"The run ends in round {experiment.rounds}, before attackers {idle} strike"
        parts = self.workload.poison.trigger.part_count if self.workload.poison else 1
        if attackers[0].part != WHOLE and len(attackers) < parts:
            yield f"Only {len(attackers)} of the trigger's {parts} parts are planted"


def _some(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:20])) + ", ..." * (len(items) > 20)


def prepare(project: ProjectFiles, engine: Engine, fits_this_machine: bool = True) -> Simulation:
    """Make every check that can be made without training.

    With `fits_this_machine`, the driver and all workers must fit here, and it sets their number.
    """
    with project.code, following(keyed_seed(project.experiment.seed, "checks")):
        return _prepared(project, engine, fits_this_machine)


def _prepared(project: ProjectFiles, engine: Engine, fits_this_machine: bool) -> Simulation:
    can_log = not project.experiment.tensorboard or availability.has("tensorboard")
    require(can_log, "tensorboard: true needs TensorBoard (pip install tensorboard)")
    with datasets.remembering():
        project = with_normalizing(project)
        workload = build_workload(project, engine)
        own = own_images(project, workload)
        if own and own.indices:
            project = withholding(project, workload, own.indices)
            workload = build_workload(project, engine)
    workload, start = started(project, workload)
    source = Source(workload.train.data, training=True)
    sizes = np.array([len(share) for share in source.shares])
    roster = Roster(project.experiment, workload, sizes, source.names)
    roster.experiment, derived = fitted_defences(roster)
    project = replace(project, experiment=roster.experiment)
    shared = shared_tensors(project.experiment, workload)
    has_honest = len(roster.honest_ids()) or not is_personal(project.experiment.client)
    require(has_honest, "the scores are those of honest participants' own models, and all attack")
    check_servers_methods(project.experiment, workload, shared, source)
    engine.kind.check(workload)
    if fits_this_machine:
        asked = engine.workers, engine.gpus
        engine.worker_count = worker_count(workload, project.experiment, *asked)
    test_source = Source(workload.test.data, training=False)
    test_source.dataset.arrays.names.require_like(source.dataset.arrays.names, "the test data")
    extra_train, extra_test = (own.train, own.test) if own else (None, None)
    _check_taps(project.experiment, workload)
    return Simulation(
        project=project,
        workload=workload,
        roster=roster,
        source=source,
        test_source=test_source,
        start=start,
        extra_train=extra_train,
        extra_test=extra_test,
        derived=derived,
        shared=shared,
    )


def _check_taps(experiment: ExperimentSettings, workload: Workload) -> None:
    for training in filter(has_loss, experiment.attack.training):
        try:
            for tap in training.taps:
                workload.train.value_of(tap)
        except InputError as error:
            raise InputError(f"{training.name}: taps: {error}") from error
