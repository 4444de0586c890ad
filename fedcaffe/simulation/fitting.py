"""Fits a defence to its run: the options that follow the run, and the cohorts that it needs."""

from __future__ import annotations

from typing import Any

from fedcaffe.config import feed
from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.config.project import ProjectFiles
from fedcaffe.methods.defences.base import RunFacts
from fedcaffe.nets.schema import TRAIN
from fedcaffe.simulation.roster import Roster
from layers.batches import DataSettings
from layers.partition import Natural
from layers.plugins import calling
from layers.settings import InputError, validate

NEEDS_FIXED_COHORT = "it follows each participant from round to round, and cohorts here are drawn"


def lacks_fixed_cohort(project: ProjectFiles) -> bool:
    """Whether its defence needs a fixed cohort, and its settings alone show that it has none."""
    experiment = project.experiment
    if not experiment.defence.needs_fixed_cohort or experiment.cohort_mode == "fixed":
        return False
    layers = [each for each in project.net_in(TRAIN).message.layer if feed.is_ours(each, feed.DATA)]
    data = feed.read_param_str(layers[0], "") if layers else {}
    with project.code:
        settings = validate(DataSettings, data, str(project.net.path))
    return not isinstance(settings.partition, Natural) and settings.participants > experiment.cohort


def fitted_defence(roster: Roster) -> tuple[ExperimentSettings, dict[str, Any]]:
    """The experiment with its defence's open options filled in, and those options."""
    experiment, workload = roster.experiment, roster.workload
    defence = experiment.defence
    if defence.needs_fixed_cohort and not roster.is_fixed:
        raise InputError(
            f"{defence.name} is not applicable: {NEEDS_FIXED_COHORT}; set cohort_mode: fixed"
        )
    if not defence.left_to_the_run():
        return experiment, {}
    facts = RunFacts(
        most_strikers=roster.most_strikers(),
        cohort=experiment.cohort_size,
        rounds=experiment.rounds - experiment.warmup.rounds,
        base_lr=workload.rule.base_lr,
        parameters=workload.layout.parameters,
    )
    with calling(defence, "defaults_for_run"):
        defaults = defence.defaults_for_run(facts)
    derived = {key: defaults[key] for key in defence.left_to_the_run()}
    defence = defence.model_copy(update=derived)
    try:
        with calling(defence, "check"):
            defence.check(experiment.cohort_size)
    except InputError as error:
        raise InputError(
            f"{error}. This run gives it {as_assignments(derived)}; set another value, or change "
            "the cohort or the attack"
        ) from error
    return experiment.model_copy(update={"defence": defence}), derived


def as_assignments(derived: dict[str, Any]) -> str:
    return ", ".join(f"defence.{key}={value}" for key, value in derived.items())
