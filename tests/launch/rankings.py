"""A tiny table, and methods and results for it."""

from pathlib import Path

from fedcaffe.ranking.results import Result
from tests.support import Case

TABLE = """\
solver: solver.prototxt
seeds: [1]
set: {attack: {stop: 2, epochs: 1}, rounds: 3}
grid:
  defence:
    mean: {}
    "=a<b>&|": {defence: median}
  attack:
    none: {attack.attackers: 0}
    badnets: {attack.method: badnets}
"""
MINE = """
import numpy as np
import fedcaffe

class Mine(fedcaffe.Defence):
    share: float = 1

    def aggregate(self, updates, context, state):
        weights = np.full(len(updates), self.share / len(updates))
        return weights @ updates, weights, state
"""
PARTITION = """
import layers

class Dealt(layers.Partition):
    def split(self, labels, participants, alpha, seed):
        return np.array_split(np.arange(len(labels)), participants)
"""
RANK = ["rank", "table.yaml", "--workers", 1]


def result(defence="mean", attack="none", accuracy=0.9, success=None, **others):
    fields = dict.fromkeys(["lifespan", "attackers_stopped", "honest_wronged", "auc"])
    fields.update(seed=1, protocol="sha256:1", data="sha256:2", version="1", engine="torch on cpu")
    fields.update(outlasts_run=False, accuracy_curve={1: 0.5, 2: accuracy}, success_curve={})
    named = {"defence": defence, "attack": attack, "accuracy": accuracy, "attack_success": success}
    return Result(**{**fields, **named, **others})


class TableCase(Case):
    def setUp(self):
        super().setUp()
        self.project()
        self.write("table.yaml", TABLE)

    def ran(self, folder):
        return sorted(
            str(run.parent.relative_to(f"{folder}/sweep/runs"))
            for run in Path(folder).rglob("run.json")
        )
