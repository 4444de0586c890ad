"""The built-in values of `attack.method`."""

from __future__ import annotations

from fedcaffe.methods.attacks import recipes
from fedcaffe.methods.attacks.a3fl import A3FL
from fedcaffe.methods.attacks.base import Adversary, AttackContext, Configured, Strike
from fedcaffe.methods.attacks.cerberus import Cerberus
from fedcaffe.methods.attacks.chameleon import Chameleon
from fedcaffe.methods.attacks.iba import IBA
from fedcaffe.methods.attacks.natural import EdgeCase, Semantic
from fedcaffe.methods.state import MethodState
from layers.poisoning.triggers import WHOLE


class Easing(Adversary):
    """Lowers the rate once the backdoor works, as DBA does on LOAN (Xie et al., 2020).

    s = attack success of the global model, with the whole trigger on the strikers' own data
    rate = attack.rate / (50 if s > 0.6, 5 if s > 0.2, else 1)
    """

    def plan(self, context: AttackContext, state: MethodState) -> tuple[Strike, MethodState]:
        if context.trigger is None:
            return Strike(), state
        inputs, labels = context.own_data()
        triggered = context.trigger.draw(inputs[labels != context.target], WHOLE)
        hits = context.network.logits(context.weights, triggered).argmax(axis=1) == context.target
        success = hits.sum() / max(len(hits), 1)
        return Strike(rate_factor=0.02 if success > 0.6 else 0.2 if success > 0.2 else 1), state


ADVERSARIES: dict[str, type[Adversary]] = {
    "configured": Configured,
    "easing": Easing,
    "badnets": recipes.BadNets,
    "dba": recipes.DBA,
    "model_replacement": recipes.ModelReplacement,
    "blended": recipes.Blended,
    "neurotoxin": recipes.Durable,
    "a3fl": A3FL,
    "iba": IBA,
    "cerberus": Cerberus,
    "chameleon": Chameleon,
    "critical_layers": recipes.LayerPoisoning,
    "edge_case": EdgeCase,
    "semantic": Semantic,
    "label_flip": recipes.LabelFlipping,
    "sign_flip": recipes.SignFlip,
    "gaussian": recipes.Gaussian,
    "alie": recipes.ALIE,
    "ipm": recipes.IPM,
    "optimal_alie": recipes.SearchedALIE,
    "optimal_ipm": recipes.SearchedIPM,
    "min_max": recipes.MinMax,
    "min_sum": recipes.MinSum,
    "fang_krum": recipes.FangKrum,
    "fang_trim": recipes.FangTrim,
    "mimic": recipes.Mimic,
}
