"""Fits the methods to their run: the options that follow it, and what each needs of it."""

from __future__ import annotations

from typing import Any

from fedcaffe.config import feed
from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.config.project import ProjectFiles
from fedcaffe.methods.clients.calls import private_keys
from fedcaffe.methods.defences.base import Defence, RunFacts
from fedcaffe.methods.defences.stages import check_stages
from fedcaffe.methods.repairs import Repair
from fedcaffe.nets.schema import TRAIN
from fedcaffe.nets.spec import require
from fedcaffe.nets.subsets import Subset
from fedcaffe.nets.workload import Workload
from fedcaffe.simulation.prepared.roster import Roster
from layers.data.batches import DataSettings, Source
from layers.data.partition import Natural
from layers.loading.plugins import calling
from layers.loading.settings import InputError, validate

NEEDS_FIXED_COHORT = "it follows each participant from round to round, and cohorts here are drawn"


def needing_fixed_cohort(experiment: ExperimentSettings) -> str | None:
    """The name of a defence that needs the same cohort in every round, if there is one."""
    needing = (each.name for each in experiment.defences.values() if each.needs_fixed_cohort)
    return next(needing, None)


def lacks_fixed_cohort(project: ProjectFiles) -> bool:
    """Whether its defence needs a fixed cohort, and its settings alone show that it has none."""
    experiment = project.experiment
    if experiment.cohort_mode == "fixed" or not needing_fixed_cohort(experiment):
        return False
    layers = [each for each in project.net_in(TRAIN).message.layer if feed.is_ours(each, feed.DATA)]
    data = feed.read_param_str(layers[0], "") if layers else {}
    with project.code:
        settings = validate(DataSettings, data, str(project.net.path))
    return not isinstance(settings.partition, Natural) and settings.participants > experiment.cohort


def fitted_defences(roster: Roster) -> tuple[ExperimentSettings, dict[str, Any]]:
    """The experiment with its defences' open options filled in, and those options by their keys."""
    experiment, workload = roster.experiment, roster.workload
    if (name := needing_fixed_cohort(experiment)) and not roster.is_fixed:
        raise InputError(f"{name} is not applicable: {NEEDS_FIXED_COHORT}; set cohort_mode: fixed")
    if not any(defence.left_to_the_run() for defence in experiment.defences.values()):
        return experiment, {}
    facts = RunFacts(
        most_strikers=roster.most_strikers(),
        cohort=experiment.cohort_size,
        rounds=experiment.rounds - experiment.warmup.rounds,
        base_lr=workload.rule.base_lr,
        parameters=workload.layout.parameters,
    )
    defences, derived = [], {}
    for key, defence in experiment.defences.items():
        with calling(defence, "defaults_for_run"):
            defaults = defence.defaults_for_run(facts)
        options = {option: defaults[option] for option in defence.left_to_the_run()}
        defences.append(defence.model_copy(update=options))
        derived.update({f"{key}.{option}": value for option, value in options.items()})
        facts = facts._replace(cohort=defences[-1].rows_passed_on(facts.cohort))
    try:
        check_stages(defences, experiment.cohort_size)
    except InputError as error:
        raise InputError(
            f"{error}. This run gives it {as_assignments(derived)}; set another value, or change "
            "the cohort or the attack"
        ) from error
    return experiment.with_defences(defences), derived


def as_assignments(derived: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in derived.items())


def shared_tensors(experiment: ExperimentSettings, workload: Workload) -> Subset:
    """The tensors that participants send, under the run's client."""
    client, layout = experiment.client, workload.layout
    with calling(client, "check"):
        client.check(layout, workload.rule.type)
    shared = Subset.without(layout, private_keys(client, layout))
    require(shared.layout.parameters, f"client {client.name} keeps every parameter, and sends none")
    return shared


def check_servers_methods(
    experiment: ExperimentSettings, workload: Workload, shared: Subset, source: Source
) -> None:
    """Let each defence, and any repair, refuse the net or the data."""
    defences = list(experiment.defences.values())
    methods: list[Defence | Repair | None] = [*defences, experiment.repair]
    for method in filter(None, methods):
        require(
            workload.train.data.holdout or not method.needs_root_set,
            f"{method.name} needs a root set: set "
            f"layers.{workload.train.data_layer.name}.holdout, to 100 for example",
        )
        with calling(method, "check_net"):
            method.check_net(shared.layout, workload.test.classes)
    for defence in defences:
        with calling(defence, "check_data"):
            defence.check_data(source.shape, source.labels[source.root_set])
