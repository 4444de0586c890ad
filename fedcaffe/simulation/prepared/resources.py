"""Estimates a run's memory, and how many workers this machine can give it."""

from __future__ import annotations

import math
from typing import Sequence

from fedcaffe.config.experiment import ExperimentSettings
from fedcaffe.engines.machine import address_space_left, available_bytes, cores
from fedcaffe.methods.attacks.base import Searching, Sending
from fedcaffe.methods.attacks.sending import Plain
from fedcaffe.methods.clients.calls import keeps_state
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.defences.clustering import DeepSight
from fedcaffe.methods.defences.similarity import FoolsGold
from fedcaffe.nets.workload import Workload
from layers.loading.plugins import is_built_in
from layers.loading.settings import InputError

USE_LESS = "lower --workers, the cohort, the batch size or the net's size"
_INTERPRETER_BYTES = 300 * 2**20
_VECTORS = 18
_FROZEN_COPIES = 4
_PAIRWISE_TABLES = 10
_CLIENT_MATRICES = 5


def round_bytes(workload: Workload, experiment: ExperimentSettings) -> int:
    """The driver's arrays at a round's peak."""
    cohort, attack = experiment.cohort_size, experiment.attack
    defences = list(experiment.defences.values())
    kinds = 2 if experiment.needs_gradients or experiment.save_updates else 1
    # Each is how many matrices of updates exist at once, at one stage of the round.
    collecting = 2 * kinds + _CLIENT_MATRICES * keeps_state(experiment.client)
    sending = kinds + _copies_in_sending(attack.sending) if attack.count or attack.share else 0
    # Beside what was sent: the finite rows, a user's own copy, what is saved, and each stage's.
    is_copied = not all(map(is_built_in, defences))
    aggregating = kinds * (2 + 2 * is_copied + experiment.save_updates + len(defences) - 1)
    carried = 2 * kinds + 2 if experiment.local_rounds > 1 else 0
    matrices = max(max(collecting, sending) + carried, aggregating)
    updates = 4 * workload.layout.size * (matrices * cohort + _VECTORS)
    own = sum(_defence_bytes(defence, workload, cohort) for defence in defences)
    return updates + 8 * _PAIRWISE_TABLES * cohort**2 + own


def _copies_in_sending(sending: Sending) -> int:
    """Of the honest rows and the strikers', with arithmetic on them and any copy of the defence."""
    if isinstance(sending, Searching):
        return 8
    return 1 if isinstance(sending, Plain) else 4


def _defence_bytes(defence: Defence, workload: Workload, cohort: int) -> int:
    if not isinstance(defence, (FoolsGold, DeepSight)):
        return 0
    last_layer = 8 * math.prod(workload.layout.output_layer()[0].shape)
    if isinstance(defence, FoolsGold):
        return last_layer * 4 * cohort
    an_image = 16 * math.prod(workload.test.image_shape) + 40 * cohort * workload.test.classes
    return last_layer * 2 * cohort + defence.images * an_image


def needs(
    workload: Workload, experiment: ExperimentSettings, on_gpu: bool = False
) -> tuple[int, int]:
    """Bytes for the driver, and for each worker."""
    training = 8 * 4 * workload.layout.size + 2 * workload.train.activation_bytes()
    working = training + workload.test.activation_bytes()
    frozen = _FROZEN_COPIES * 4 * (workload.frozen.whole.size - workload.layout.size)
    pretrained = workload.architecture.outside_bytes if workload.architecture else 0
    return (
        _INTERPRETER_BYTES + frozen + round_bytes(workload, experiment),
        _INTERPRETER_BYTES
        + frozen
        + pretrained
        + (8 * 4 * workload.layout.size if on_gpu else working),
    )


def worker_count(
    workload: Workload,
    experiment: ExperimentSettings,
    asked: int | None,
    gpus: Sequence[int] | None,
    whole_runs: bool = False,
) -> int:
    """How many workers to start. With `whole_runs`, each is also a driver."""
    driver, worker = needs(workload, experiment, bool(gpus))
    most = experiment.cohort_size
    if whole_runs:
        driver, worker, most = _INTERPRETER_BYTES, driver + worker - _INTERPRETER_BYTES, cores()
    fitting = max((available_bytes() - driver) // worker, 1)
    count = asked or len(gpus or ()) or min(cores(), most, fitting)
    _require_memory(experiment, driver, worker, count)
    return count


def require_driver_fits(workload: Workload, experiment: ExperimentSettings) -> None:
    """Refuse a run that is too large for this machine, even with its workers elsewhere."""
    _require_memory(experiment, *needs(workload, experiment), count=0)


def _require_memory(experiment: ExperimentSettings, driver: int, worker: int, count: int) -> None:
    available, advice = available_bytes(), USE_LESS
    if any(isinstance(defence, DeepSight) for defence in experiment.defences.values()):
        advice += ", or defence.images"
    if driver - _INTERPRETER_BYTES > address_space_left():
        raise InputError(
            f"the run needs about {driver / 2**30:,.1f} GiB of memory in one process, which is "
            f"over what `ulimit -v` allows; {advice}"
        )
    if driver + count * worker > available:
        raise InputError(
            f"the run needs about {(driver + count * worker) / 2**30:,.1f} GiB of memory "
            f"({driver / 2**30:,.1f} for the driver, {worker / 2**30:,.1f} for each of "
            f"{count} workers), and {available / 2**30:.1f} GiB is free; {advice}"
        )
