"""Measures backdoors in federated learning, in simulation, on Caffe's files."""

import layers

if not hasattr(layers, "CAFFE_LAYERS"):
    raise ImportError(
        f"{getattr(layers, '__file__', None) or layers} hides FedCaffe's own `layers` package; "
        "rename it, and change `module:` in your prototxt to match"
    )

from fedcaffe import defences
from fedcaffe.errors import RunError
from fedcaffe.launch.callback import Round
from fedcaffe.launch.driver import train
from fedcaffe.launch.repairing import repair
from fedcaffe.launch.scoring import evaluate
from fedcaffe.launch.sweeps.stored import Sweep
from fedcaffe.launch.sweeps.sweep import sweep
from fedcaffe.methods.attacks.base import Adversary, AttackContext, Reserve, Sending, Strike
from fedcaffe.methods.clients.base import Client, ClientContext, Phase
from fedcaffe.methods.defences.base import Context, Defence, Mixing
from fedcaffe.methods.network import Network
from fedcaffe.methods.optimizers import ServerOptimizer
from fedcaffe.methods.repairs import Repair, RepairContext
from fedcaffe.methods.training import Training
from fedcaffe.ranking.rank import Ranking, rank
from fedcaffe.runs.reader import Run
from fedcaffe.version import __version__
from layers import InputError

__all__ = [
    "Adversary",
    "AttackContext",
    "Client",
    "ClientContext",
    "Context",
    "Defence",
    "InputError",
    "Mixing",
    "Network",
    "Phase",
    "Ranking",
    "Repair",
    "RepairContext",
    "Reserve",
    "Round",
    "Run",
    "RunError",
    "Sending",
    "ServerOptimizer",
    "Strike",
    "Sweep",
    "Training",
    "__version__",
    "defences",
    "evaluate",
    "rank",
    "repair",
    "sweep",
    "train",
]
