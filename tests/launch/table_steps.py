"""A sketch of what each entry of the stored tables does to the model, in two short rounds.

`python -m tests.launch.table_steps` stores them anew.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

import fedcaffe
from fedcaffe.launch.sweeps.grid import read_sweep
from tests.support import ROOT

STORED = ROOT / "tests/fixtures/table_steps.json"
NOT_APPLICABLE = ("fldetector", "lockdown")
# Its other entries are those of the blind table, or rounding alone moves them by the tolerance.
ONLY_IN_STANDARD = {"lasa", "caf", "crowdguard", "dp_fedavg", "norm_clip then median"}
ONLY_IN_STANDARD |= {"frozen", "badnets_updates"}
SHORT = {"rounds": 3, "layers.data.dataset": "mnist_sample", "evaluation.images": 20}
SHORT_STANDARD = {
    **SHORT,
    "warmup.rounds": 1,
    "attack.stop": 3,
    "layers.data.participants": 600,
    "layers.data.batch_size": 8,
    "layers.poison.per_batch": 3,
}


def _crossing(table, attack, settings):
    """Every defence against one attack, and every attack against the mean."""
    grid = read_sweep(table, seeds=[1], settings=settings)
    chosen = (cell for cell in grid.cells() if {"mean", attack} & set(cell.labels))
    return {" ".join([table, *c.labels]): c for c in chosen if c.labels[0] not in NOT_APPLICABLE}


def cells():
    blind = _crossing("blind", "dba", SHORT_STANDARD)
    standard = _crossing("standard", "dba", SHORT_STANDARD)
    added = {name: cell for name, cell in standard.items() if set(cell.labels) & ONLY_IN_STANDARD}
    return {**blind, **added, **_crossing("untargeted", "alie", SHORT)}


def sketch(cell, folder):
    """The attacked rounds' step along fixed random directions, which keep relative distances."""
    weights = []
    fedcaffe.train(
        cell.solver,
        cell.params,
        settings=cell.settings,
        engine="torch",
        workers=1,
        out=folder,
        on_round=lambda round: weights.append(round.weights.copy()),
    )
    step = weights[-1] - weights[0]
    return np.random.RandomState(0).standard_normal((6, len(step))) @ step


if __name__ == "__main__":
    lines = []
    for name, cell in cells().items():
        with tempfile.TemporaryDirectory() as scratch:
            found = [float(f"{value:.5g}") for value in sketch(cell, Path(scratch))]
        lines.append(f" {json.dumps(name)}: {json.dumps(found)}")
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
