"""The built-in defences as classes, to call from a defence of your own or to subclass."""

from fedcaffe.methods.defences.averaging import (
    CenteredClip,
    Frozen,
    Mean,
    NormClip,
    RobustRate,
    WeakDP,
)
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

__all__ = [
    "AlignIns",
    "Bucketing",
    "Bulyan",
    "CAF",
    "CRFL",
    "CenteredClip",
    "CrowdGuard",
    "DPFedAvg",
    "DeepSight",
    "DnC",
    "FLAME",
    "FLARE",
    "FLDetector",
    "FLTrust",
    "FLWBC",
    "FedDLAD",
    "FoolsGold",
    "Frozen",
    "Indicator",
    "Krum",
    "LASA",
    "Lockdown",
    "MARS",
    "Mean",
    "Median",
    "MultiKrum",
    "MultiMetrics",
    "NNM",
    "NormClip",
    "RFA",
    "RFLBAT",
    "RobustRate",
    "SignGuard",
    "TrimmedMean",
    "WeakDP",
]
