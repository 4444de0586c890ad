"""Names settings that will do nothing in a run.

They are not refused, because the same files serve a plain Caffe solver, or other cells of a sweep.
"""

from __future__ import annotations

from typing import Iterator

from fedcaffe.config.feed import DATA, is_ours, read_param_str
from fedcaffe.config.project import ProjectFiles
from fedcaffe.methods.defences.averaging import Mean
from fedcaffe.methods.defences.coordinates import Median, TrimmedMean
from fedcaffe.methods.defences.distances import RFA
from fedcaffe.nets.schema import TRAIN, Message, enum_name
from fedcaffe.nets.solver import ADAM_W
from fedcaffe.nets.workload import Workload
from fedcaffe.simulation.prepared.roster import Roster
from layers.data.partition import Classes, Equal, Natural

_POLICY_FIELDS = {
    "gamma": ("step", "exp", "inv", "multistep", "sigmoid"),
    "power": ("inv", "poly"),
    "stepsize": ("step", "sigmoid"),
    "stepvalue": ("multistep",),
}
_TYPE_FIELDS = {
    "momentum2": ("Adam", ADAM_W),
    "rms_decay": ("RMSProp",),
    "delta": ("Adam", ADAM_W, "AdaGrad", "RMSProp", "AdaDelta"),
}
_REPLACED_FIELDS = {"random_seed": "--seed", "snapshot": "save_rounds", "device_id": "--gpu"}
_TRAINING_ONLY = (
    "participants",
    "participant",
    "partition",
    "alpha",
    "holdout",
    "withheld",
    "flip",
    "crop_padding",
)


def idle_settings(project: ProjectFiles, roster: Roster, skipped_rounds: int) -> Iterator[str]:
    workload = roster.workload
    yield from _solver_fields(project.solver)
    yield from _unreached_rates(workload, roster.most_steps)
    yield from _experiment_keys(roster, skipped_rounds)
    yield from _overrides(project, roster)
    train, test = workload.train.data, workload.test.data
    if isinstance(train.partition, Natural):
        layers = [layer for layer in project.net_in(TRAIN).message.layer if is_ours(layer, DATA)]
        given = read_param_str(layers[0], "").get("participants", train.participants)
        if given != train.participants:
            yield f"participants has no effect: the data has {train.participants} owners"
    for key in _TRAINING_ONLY:  # One layer may serve both phases.
        if key in test.model_fields_set and getattr(test, key) != getattr(train, key):
            yield f"The TEST data layer's {key} has no effect: test images are scored as they are"


def _solver_fields(solver: Message) -> Iterator[str]:
    given = {field.name for field, value in solver.ListFields() if value}
    for chosen, fields in ((solver.lr_policy, _POLICY_FIELDS), (solver.type, _TYPE_FIELDS)):
        for field, users in fields.items():
            if field in given and chosen not in users:
                yield f"The solver's {field} has no effect under '{chosen}'"
    for field, replacement in _REPLACED_FIELDS.items():
        if field in given:
            yield f"The solver's {field} has no effect in a federated run; use {replacement}"
    if "solver_mode" in given and enum_name(solver, "solver_mode") == "GPU":
        yield "The solver's solver_mode has no effect in a federated run; use --gpu"


def _unreached_rates(workload: Workload, most_steps: int) -> Iterator[str]:
    rule = workload.rule
    milestones = {
        "step": ("stepsize", [rule.stepsize]),
        "sigmoid": ("stepsize", [rule.stepsize]),
        "multistep": ("stepvalue", rule.stepvalue),
        "poly": ("max_iter", [rule.max_iter - 1]),
    }
    field, steps = milestones.get(rule.lr_policy, ("", []))
    if any(step >= most_steps for step in steps):
        value = list(rule.stepvalue) if field == "stepvalue" else getattr(rule, field)
        yield (
            f"The solver's {field} {value} is never reached: the solver restarts each round, and "
            f"a participant takes at most {most_steps} steps. To lower the rate over rounds, set "
            "rate_schedule"
        )


def _overrides(project: ProjectFiles, roster: Roster) -> Iterator[str]:
    """Those given in a command or a sweep. A preset's files hold them for its other experiments."""
    side, attack = roster.workload.train, roster.experiment.attack
    partition = side.data.partition
    is_given = f"layers.{side.data_layer.name}.alpha" in project.overridden
    if is_given and type(partition) in (Equal, Classes, Natural):
        yield f"The data layer's alpha has no effect under partition: {partition.name}"
    if "attack.interval" in project.overridden and attack.shots == "multi":
        yield "attack.interval has no effect under attack.shots: multi"


def _experiment_keys(roster: Roster, skipped_rounds: int) -> Iterator[str]:
    experiment, attack = roster.experiment, roster.experiment.attack
    trained = range(skipped_rounds + 1, roster.span(experiment.rounds)[-1] + 1)
    for key in ("save_rounds", "cohorts"):
        if outside := [round for round in getattr(experiment, key) if round not in trained]:
            yield f"{key}: this run does not train rounds {outside!s:.80}"
    if roster.attackers and attack.training and not attack.sending.poisons:
        yield f"attack.training has no effect: {attack.sending.name} attackers train honestly"
    for stage in list(experiment.defences.values())[:-1]:
        if type(stage) in (Mean, RFA, Median, TrimmedMean):
            yield f"{stage.name} has no effect as a stage: it gives nearly every update some weight"
    if attack.extra_data:
        choosing = set(attack.method.reserve_options)
        for key in attack.method.model_dump(include=choosing, exclude_defaults=True):
            yield f"attack.method.{key} has no effect: attack.extra_data gives the images"
