"""The built-in defences, by name."""

from __future__ import annotations

from fedcaffe.methods.defences.averaging import (
    CenteredClip,
    Frozen,
    Mean,
    NormClip,
    RobustRate,
    WeakDP,
)
from fedcaffe.methods.defences.base import Defence
from fedcaffe.methods.defences.caf import CAF
from fedcaffe.methods.defences.clustering import FLAME, DeepSight
from fedcaffe.methods.defences.coordinates import Median, TrimmedMean
from fedcaffe.methods.defences.crowdguard import CrowdGuard
from fedcaffe.methods.defences.distances import RFA, Bulyan, DnC, Krum, MultiKrum
from fedcaffe.methods.defences.feddlad import FedDLAD
from fedcaffe.methods.defences.fl_wbc import FLWBC
from fedcaffe.methods.defences.flare import FLARE
from fedcaffe.methods.defences.fldetector import FLDetector
from fedcaffe.methods.defences.indicator import Indicator
from fedcaffe.methods.defences.lasa import LASA
from fedcaffe.methods.defences.lockdown import Lockdown
from fedcaffe.methods.defences.mars import MARS
from fedcaffe.methods.defences.mixing import NNM, Bucketing
from fedcaffe.methods.defences.multi_metrics import MultiMetrics
from fedcaffe.methods.defences.private import DPFedAvg
from fedcaffe.methods.defences.rflbat import RFLBAT
from fedcaffe.methods.defences.signs import AlignIns, SignGuard
from fedcaffe.methods.defences.similarity import FLTrust, FoolsGold
from fedcaffe.methods.defences.whole_model import CRFL

DEFENCES: dict[str, type[Defence]] = {
    "mean": Mean,
    "rfa": RFA,
    "foolsgold": FoolsGold,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
    "multi_krum": MultiKrum,
    "bulyan": Bulyan,
    "norm_clip": NormClip,
    "weak_dp": WeakDP,
    "centered_clip": CenteredClip,
    "robust_lr": RobustRate,
    "fltrust": FLTrust,
    "flame": FLAME,
    "dnc": DnC,
    "deepsight": DeepSight,
    "crfl": CRFL,
    "indicator": Indicator,
    "alignins": AlignIns,
    "multi_metrics": MultiMetrics,
    "fldetector": FLDetector,
    "flare": FLARE,
    "rflbat": RFLBAT,
    "lockdown": Lockdown,
    "signguard": SignGuard,
    "fl_wbc": FLWBC,
    "lasa": LASA,
    "mars": MARS,
    "feddlad": FedDLAD,
    "caf": CAF,
    "crowdguard": CrowdGuard,
    "dp_fedavg": DPFedAvg,
    "frozen": Frozen,
    "nnm": NNM,
    "bucketing": Bucketing,
}
