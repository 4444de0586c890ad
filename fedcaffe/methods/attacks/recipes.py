"""Published attacks that are a choice of trigger, training and sending, and plan nothing."""

from __future__ import annotations

from fedcaffe.methods.attacks.base import POISONING, Adversary


class BadNets(Adversary):
    """Poisoned data alone: a small patch, and the target label.

    Gu, Dolan-Gavitt and Garg, BadNets: Identifying Vulnerabilities in the Machine Learning Model
    Supply Chain, 2017.
    """

    defaults = {**POISONING, "layers.poison.trigger": "patch"}


class Blended(Adversary):
    """Poisoned data alone: a faint pattern over the whole image.

    x' = 0.8 x + 0.2 k, where k is fixed noise.
    Chen, Liu, Li, Lu and Song, Targeted Backdoor Attacks on Deep Learning Systems Using Data
    Poisoning, 2017.
    """

    defaults = {**POISONING, "layers.poison.trigger": "blend"}


class DBA(Adversary):
    """Each attacker plants one part of the poison layer's trigger, and the whole is tested.

    A single shot replaces the model; repeated ones are sent as trained.
    Xie, Huang, Chen and Li, DBA: Distributed Backdoor Attacks against Federated Learning, 2020.
    """

    defaults = {**POISONING, "attack.whole_trigger": False, "attack.rate_drops": True}
    single_shot_defaults = {"attack.sending": "replace"}


class ModelReplacement(Adversary):
    """Scales a poisoned update so that it takes the global model's place.

    Bagdasaryan, Veit, Hua, Estrin and Shmatikov, How To Backdoor Federated Learning, 2020.
    """

    defaults = {**POISONING, "attack.sending": "replace"}


class Durable(Adversary):
    """Plants the backdoor in parameters that clean training leaves alone, so that it lasts.

    Zhang et al., Neurotoxin: Durable Backdoors in Federated Learning, 2022.
    """

    defaults = {**POISONING, "attack.training": "neurotoxin"}


class LayerPoisoning(Adversary):
    """Poisons only the layers that the backdoor needs, and as many as the defence lets through.

    Zhuang, Yu, Wang, Hua, Li and Yuan, Backdoor Federated Learning by Poisoning Backdoor-Critical
    Layers, 2024.
    """

    defaults = {**POISONING, "attack.sending": "critical_layers"}


class LabelFlipping(Adversary):
    """All of an attacker's 3s become 7s. Attack success is the share of test 3s read as 7.

    Biggio, Nelson and Laskov, Poisoning Attacks against Support Vector Machines, 2012.
    """

    defaults = {
        **POISONING,
        "layers.poison.trigger": "label_flip",
        "layers.poison.sources": [3],
        "layers.poison.target": 7,
        "layers.poison.per_batch": 64,
    }


def _sending(name: str) -> dict[str, object]:
    return {"attack.training": [], "attack.sending": name}


class SignFlip(Adversary):
    """Untargeted: the attacker's own honest update, reversed."""

    defaults = _sending("sign_flip")


class Gaussian(Adversary):
    """Untargeted: noise in place of an update."""

    defaults = _sending("gaussian")


class ALIE(Adversary):
    """Untargeted: a shift that hides in the honest updates' spread."""

    defaults = _sending("alie")


class IPM(Adversary):
    """Untargeted: the honest mean, reversed."""

    defaults = _sending("ipm")


class SearchedALIE(Adversary):
    """Untargeted: ALIE, with the shift that moves a copy of the defence furthest."""

    defaults = _sending("optimal_alie")


class SearchedIPM(Adversary):
    """Untargeted: IPM, with the multiple that moves a copy of the defence furthest."""

    defaults = _sending("optimal_ipm")


class MinMax(Adversary):
    """Untargeted: a shift within the largest distance between honest updates."""

    defaults = _sending("min_max")


class MinSum(Adversary):
    """Untargeted: a shift within an honest update's summed distance to the others."""

    defaults = _sending("min_sum")


class FangKrum(Adversary):
    """Untargeted: made to be Krum's choice."""

    defaults = _sending("fang_krum")


class FangTrim(Adversary):
    """Untargeted: made to pull a median or a trimmed mean back."""

    defaults = _sending("fang_trim")


class Mimic(Adversary):
    """Untargeted: copies of one honest participant's update."""

    defaults = _sending("mimic")
