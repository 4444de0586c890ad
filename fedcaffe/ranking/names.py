"""The names under which papers know the methods."""

from __future__ import annotations

THREAT_NAMES = {"blind": "blind", "rule": "knows the rule", "updates": "sees the updates"}
ATTACKERS = {
    "blind": "a blind attacker",
    "rule": "an attacker that knows the rule",
    "updates": "an attacker that also sees the honest updates",
}

_PUBLISHED = {
    "mean": "FedAvg",
    "frozen": "Frozen",
    "norm_clip": "Norm clipping",
    "weak_dp": "Weak DP",
    "dp_fedavg": "DP-FedAvg",
    "centered_clip": "Centered clipping",
    "robust_lr": "RLR",
    "median": "Median",
    "trimmed_mean": "Trimmed mean",
    "multi_krum": "Multi-Krum",
    "multi_metrics": "Multi-metrics",
    "fl_wbc": "FL-WBC",
    "indicator": "BackdoorIndicator",
    "fine_tune": "Fine-tuning",
    "prune": "Pruning",
    "none": "No attack",
    "model_replacement": "Model replacement",
    "critical_layers": "Critical layers",
    "edge_case": "Edge case",
    "label_flip": "Label flipping",
    "sign_flip": "Sign flipping",
    "min_max": "Min-Max",
    "min_sum": "Min-Sum",
    "fang_krum": "Fang (Krum)",
    "fang_trim": "Fang (trim)",
    "optimal_alie": "Optimal ALIE",
    "optimal_ipm": "Optimal IPM",
}
_CAPITALISED = """
    A3FL AlignIns ALIE BadNets Blended Bucketing Bulyan CAF Cerberus Chameleon CRFL CrowdGuard DBA
    DeepSight Ditto DnC FedBN FedDLAD FedProx FedRep FLAME FLARE FLDetector FLTrust FoolsGold
    Gaussian IBA IPM Krum LASA Lockdown MARS Mimic Neurotoxin NNM RFA RFLBAT SCAFFOLD Semantic
    SignGuard
"""
_PUBLISHED.update({name.lower(): name for name in _CAPITALISED.split()})


def published_name(label: str) -> str:
    """A built-in method's name in its paper, for each part of `a then b`. Other text stays."""
    parts = label.split(" then ")
    if not any(part in _PUBLISHED for part in parts):
        return label
    return " + ".join(_PUBLISHED.get(part, part) for part in parts)
