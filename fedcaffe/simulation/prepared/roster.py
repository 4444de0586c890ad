"""Who trains in a round, and how. It follows from the settings and the round's number alone."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from fedcaffe.config.experiment import MAX_ROUNDS, ExperimentSettings
from fedcaffe.engines.tasks import RateDrops, Task
from fedcaffe.nets.spec import require
from fedcaffe.nets.workload import Workload
from layers.data.batches import ROOT_SET, Examples, TrainingSet
from layers.draws import keyed_random
from layers.loading.settings import InputError, suggest
from layers.poisoning.triggers import WHOLE

_NO_POISON = (
    "attack.attackers: the net has no PoisonDataLayer; to a net with Caffe's own data layers, "
    "layers.poison.target adds one. An adaptive attack without a trigger needs aim: accuracy"
)


@dataclass(frozen=True)
class Attacker:
    id: int
    part: int
    rounds: Sequence[int]

    def strikes_in(self, rounds: Sequence[int]) -> bool:
        return any(round in self.rounds for round in rounds)


class Roster:
    def __init__(
        self,
        experiment: ExperimentSettings,
        workload: Workload,
        sizes: np.ndarray,
        names: Sequence[str] = (),
    ) -> None:
        self.experiment, self.workload, self.sizes = experiment, workload, sizes
        self._names = names
        holders = np.flatnonzero(sizes)
        fixed = self._holders("cohort_ids", experiment.cohort_ids or [])
        require(
            experiment.cohort_size <= len(holders),
            f"cohort is {experiment.cohort_size}, but {len(holders)} participants hold images",
        )
        self._eligible = holders
        if experiment.cohort_mode == "fixed":
            self._eligible = np.array(fixed or holders[: experiment.cohort])
        self.attackers = self._choose_attackers()
        self._check_schedule()
        self._check_cohorts()
        self.most_steps = most = self._steps(sizes.max(), experiment.local_epochs)
        require(
            workload.rule.lr_policy != "poly" or most <= workload.rule.max_iter,
            f"lr_policy 'poly' reaches zero at max_iter, and a participant takes {most} steps",
        )

    def name_of(self, id: int) -> int | str:
        return self._names[id] if self._names else id

    def _holders(self, key: str, given: Sequence[int | str]) -> list[int]:
        ids, last = [self._id_of(key, each) for each in given], len(self.sizes) - 1
        require(len(set(ids)) == len(ids), f"{key}: lists a participant twice")
        for id in ids:
            require(
                0 <= id <= last, f"{key}: there is no participant {id}; ids go from 0 to {last}"
            )
            require(self.sizes[id], f"{key}: participant {id} holds no images")
        return ids

    def _id_of(self, key: str, given: int | str) -> int:
        if isinstance(given, str) and given in self._names:
            return self._names.index(given)
        if isinstance(given, int) or (given.isdecimal() and not self._names):
            return int(given)
        hint = suggest(given, self._names) or "; they have names under partition: natural only"
        raise InputError(f"{key}: there is no participant '{given}'{hint}")

    def _choose_attackers(self) -> list[Attacker]:
        attack, poison = self.experiment.attack, self.workload.poison
        drawn = keyed_random(self.experiment.seed, "attackers").permutation(self._eligible)
        if isinstance(attack.attackers, list) and not attack.share:
            ids = self._holders("attack.attackers", attack.attackers)
            outside = sorted(set(ids) - set(self._eligible))
            require(not outside, f"attack.attackers: {outside} are not in the fixed cohort")
        elif attack.share:
            count = math.floor(attack.share * len(self.sizes) + 0.5)
            fits = 0 < count <= len(self._eligible)
            require(
                fits, f"attack.share: gives {count} attackers, of {len(self._eligible)} possible"
            )
            ids = drawn[:count].tolist()
        else:
            count = len(self._eligible)
            require(attack.count <= count, f"attack.attackers: only {count} can take part")
            distances = np.abs(self.sizes[self._eligible] - self.sizes.mean())
            nearest = self._eligible[np.argsort(distances, kind="stable")]
            ids = (drawn if attack.pick == "random" else nearest)[: attack.count].tolist()
        poisons = bool(ids) and attack.sending.poisons
        require(poison or not poisons, _NO_POISON)
        parts = poison.trigger.part_count if poison else 1
        whole = attack.whole_trigger or not poisons or 1 in (len(ids), parts)
        require(
            whole or attack.share or len(ids) <= parts,
            f"attack.attackers: {len(ids)} attackers, but the trigger has {parts} parts; set the "
            f"poison layer's trigger.split={len(ids)}, or attack.whole_trigger=true",
        )
        turns = [parts - 1] if len(ids) == 1 else range(len(ids))
        return [
            Attacker(id, WHOLE if whole else index % parts, self._strike_rounds(index, turn))
            for index, (id, turn) in enumerate(zip(ids, turns))
        ]

    def _strike_rounds(self, index: int, turn: int) -> Sequence[int]:
        attack = self.experiment.attack
        start = attack.start or self.experiment.warmup.rounds + 1
        stop = attack.stop or 2 * MAX_ROUNDS
        if attack.rounds is None and attack.shots == "multi":
            return range(start, stop + 1)
        listed = [start + turn * attack.interval] if attack.rounds is None else attack.rounds[index]
        return sorted(round for round in listed if round <= stop)

    def _check_schedule(self) -> None:
        experiment = self.experiment
        first = min((each.rounds[0] for each in self.attackers if each.rounds), default=math.inf)
        require(
            first > experiment.warmup.rounds,
            f"attack: a strike in round {first} falls in the {experiment.warmup.rounds} clean "
            "rounds; set attack.start or warmup.rounds",
        )
        attack, per_round = experiment.attack, experiment.strikers_per_round
        if self.attackers and attack.stop:
            require(first < math.inf, f"attack.stop: nobody has struck by round {attack.stop}")
        if self.attackers and per_round:
            most = min(len(self.attackers), experiment.cohort)
            least = max(experiment.cohort - (len(self._eligible) - len(self.attackers)), 1)
            fits = least <= per_round <= most
            require(fits, f"attack.per_round: must be from {least} to {most} here, not {per_round}")
        if experiment.cohort_mode == "scheduled" and len(self.attackers) > experiment.cohort:
            # Multi-shot attackers all start together, so their first round stands for the rest.
            listed = [
                a.rounds[:1] if isinstance(a.rounds, range) else a.rounds for a in self.attackers
            ]
            for round in sorted({round for rounds in listed for round in rounds}):
                count = len(self.strikers(self.span(round)))
                require(
                    count <= experiment.cohort,
                    f"attack: {count} strike in round {round}, more than the cohort; set "
                    "attack.per_round, or cohort_mode: random",
                )

    def _check_cohorts(self) -> None:
        for round, ids in self.experiment.cohorts.items():
            where, span = f"cohorts: round {round}", self.span(round)
            self._holders(where, ids)
            require(round == span[0], f"{where} keeps the cohort of {span[0]}, by local_rounds")
            left_out = sorted(set(self.strikers(span)) - set(ids))
            require(
                not left_out or self.experiment.cohort_mode == "random",
                f"{where} lacks its strikers {left_out}; list them, or set cohort_mode: random, "
                "under which attackers strike only when they are in the cohort",
            )

    def span(self, round: int) -> range:
        """The rounds that are trained locally, and aggregated, together with this one."""
        warmup, length = self.experiment.warmup.rounds, self.experiment.local_rounds
        if round <= warmup:
            return range(round, round + 1)
        first = round - (round - warmup - 1) % length
        return range(first, first + length)

    def strikers(self, rounds: Sequence[int]) -> dict[int, Attacker]:
        """Those that strike in any of these rounds of one span, if they are in its cohort."""
        span, per_round = self.span(rounds[0]), self.experiment.strikers_per_round
        due = [each for each in self.attackers if each.strikes_in(span)]
        if per_round and len(due) > per_round:
            order = keyed_random(self.experiment.seed, "strikers", span[0]).permutation(len(due))
            due = [due[index] for index in order[:per_round]]
        return {each.id: each for each in due if each.strikes_in(rounds)}

    def cohort(self, span: range) -> list[int]:
        experiment = self.experiment
        if experiment.cohort_mode == "fixed":
            return sorted(self._eligible.tolist())
        if span[0] in experiment.cohorts:
            return sorted(experiment.cohorts[span[0]])
        put_in = list(self.strikers(span)) if experiment.cohort_mode == "scheduled" else []
        if experiment.draws_each and span[0] > experiment.warmup.rounds:
            return sorted({*put_in, *self._joining(span[0], bool(put_in))})
        order = keyed_random(experiment.seed, "cohort", span[0]).permutation(self._eligible)
        if put_in and experiment.attack.per_round:  # The other attackers stay out, if they can.
            is_attacker = np.isin(order, [each.id for each in self.attackers])
            order = order[np.argsort(is_attacker, kind="stable")]
        candidates = dict.fromkeys(put_in + order[: experiment.cohort].tolist())
        return sorted(list(candidates)[: experiment.cohort])

    def _joining(self, round: int, has_strikers: bool) -> list[int]:
        """Those that Poisson sampling draws."""
        draws = keyed_random(self.experiment.seed, "joining", round).rand(len(self._eligible))
        ids = self._eligible[draws < self.chance]
        if has_strikers and self.experiment.attack.per_round:  # The other attackers stay out.
            ids = np.intersect1d(ids, self.honest_ids())
        return list(ids.tolist())

    @property
    def chance(self) -> float:
        """The share of the participants that a cohort holds."""
        return self.experiment.cohort_size / len(self._eligible)

    @property
    def eligible_count(self) -> int:
        """How many participants may be in a cohort."""
        return len(self._eligible)

    def honest_ids(self) -> np.ndarray:
        """Those of them that are no attackers."""
        return np.setdiff1d(self._eligible, [attacker.id for attacker in self.attackers])

    @property
    def is_fixed(self) -> bool:
        """Whether every round has the same cohort."""
        return len(self._eligible) == self.experiment.cohort_size

    def most_strikers(self) -> int:
        """The most that strike in one cohort of the run."""
        experiment, most = self.experiment, 0
        possible = experiment.strikers_per_round or experiment.cohort_size
        round = experiment.warmup.rounds + 1
        while round <= experiment.rounds and most < min(possible, len(self.attackers)):
            span = self.span(round)
            if strikers := self.strikers(span):
                most = max(most, len(strikers.keys() & self.cohort(span)))
            round = span.stop
        return most

    def epoch_steps(self, images: int) -> int:
        return self._steps(images, 1)

    def _batches(self, images: int) -> int:
        return math.ceil(images / self.workload.train.data.batch_size)

    def _steps(self, images: int, epochs: int) -> int:
        batches, iter_size = self._batches(images), self.workload.rule.iter_size
        return math.ceil(batches / iter_size) * epochs

    def _task(self, round: int, participant: int, images: int, epochs: int) -> Task:
        batches = self._batches(images)
        steps, factor = self._steps(images, epochs), self.rate_factor(round)
        return Task(round, participant, steps, epochs, epoch_batches=batches, rate_factor=factor)

    def rate_factor(self, round: int) -> float:
        return self.experiment.rate_schedule.at(round)

    def honest_task(self, round: int, participant: int, epochs: int | None = None) -> Task:
        epochs = epochs or self.experiment.local_epochs
        return self._task(round, participant, self.sizes[participant], epochs)

    def strike_task(
        self,
        round: int,
        attacker: Attacker,
        extra: Examples | None = None,
        epochs: int | None = None,
    ) -> Task:
        attack = self.experiment.attack
        images = self.sizes[attacker.id] + (len(extra.labels) if extra else 0)
        epochs = epochs or attack.epochs or self.experiment.local_epochs
        drops = [-(-epochs * fifths // 5) for fifths in (1, 4)] if attack.rate_drops else []
        rate = self.workload.rule.base_lr if attack.rate is None else attack.rate
        drop_steps = tuple(self._steps(images, epoch) for epoch in drops)
        schedule = RateDrops(rate, drop_steps, attack.momentum_drops)
        task = self._task(round, attacker.id, images, epochs)
        task = replace(task, part=attacker.part, schedule=schedule, training_set=TrainingSet(extra))
        return task if attack.rate is None else replace(task, rate_factor=1)

    def task_on(self, round: int, examples: Examples, epochs: int | None = None) -> Task:
        """Training on these images alone: by default, for as long as a participant of mean size."""
        images = len(examples.labels)
        if epochs is None:
            images = int(self.sizes[self.sizes > 0].mean())
            epochs = self.experiment.local_epochs * self.experiment.local_rounds
        task = self._task(round, ROOT_SET, images, epochs)
        return replace(task, training_set=TrainingSet(examples, own=False))
