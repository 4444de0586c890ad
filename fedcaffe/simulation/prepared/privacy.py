"""The privacy that a run under `dp_fedavg` has spent, where its guarantee holds."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from fedcaffe.methods.attacks.sending import Honest, Plain, Replace, Scale
from fedcaffe.methods.attacks.untargeted import Gaussian, SignFlip
from fedcaffe.methods.clients.calls import keeps_state
from fedcaffe.methods.defences.private import DPFedAvg
from fedcaffe.simulation.prepared.roster import Roster
from layers.loading.plugins import is_built_in

# The orders of Renyi privacy that are tried. At whole ones its sum is exact.
_ORDERS = [*range(2, 65), 96, 128, 256, 512]
_FROM_OWN_DATA = (Plain, Honest, Scale, Replace, SignFlip, Gaussian)


class Privacy(NamedTuple):
    roster: Roster
    rule: DPFedAvg
    voided_by: str | None
    """Why there is no guarantee, if there is none."""

    def epsilon(self, round: int) -> float | None:
        """For one honest participant's presence or absence, after this round."""
        if self.voided_by:
            return None
        steps = round // self.roster.experiment.local_rounds
        accountant = _accountant(self.roster.chance, self.rule.noise_multiplier)
        *_, upper_bound = accountant.compute_epsilon(self.rule.delta, [steps])
        return max(float(upper_bound), 0)


def privacy_of(roster: Roster, first_round: int) -> Privacy | None:
    """None under any other rule. `first_round` is the last that the starting weights stand for."""
    experiment = roster.experiment
    *stages, rule = experiment.defences.values()
    if not isinstance(rule, DPFedAvg):
        return None
    attack = experiment.attack
    is_apart = is_built_in(attack.method) and type(attack.sending) in _FROM_OWN_DATA
    is_watched = roster.attackers and not is_apart
    reasons = {
        "its class is not the built-in one": type(rule) is not DPFedAvg,
        "the warm-up learns from the participants without noise": experiment.warmup.rounds,
        "the starting weights are an earlier run's": first_round,
        "a stage lets one update change what becomes of the others": stages,
        "cohorts are listed, and not drawn": experiment.cohorts,
        "the client keeps state between rounds": keeps_state(experiment.client),
        "what the strikers send may depend on the other participants": is_watched,
        "the model has buffers that get noise only if training moves them": (
            roster.workload.layout.resting
        ),
    }
    return Privacy(roster, rule, next((reason for reason in reasons if reasons[reason]), None))


@lru_cache(maxsize=16)
def _accountant(chance: float, noise_multiplier: float) -> Any:
    from prv_accountant import PoissonSubsampledGaussianMechanism  # Takes a second to import.
    from prv_accountant.other_accountants import RDP

    return RDP([PoissonSubsampledGaussianMechanism(chance, noise_multiplier)], _ORDERS)
