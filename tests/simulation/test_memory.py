"""A long run holds no more memory than a short one."""

import json

import pytest

from tests.support import Case, python

# In a process of its own: the heap that earlier tests leave would hide a leak, or feign one.
ROUNDS = """
import ctypes, json, sys, psutil

if sys.platform == "linux":
    # Linux merges pages into huge ones when it likes, and so adds memory that nobody asked for.
    PR_SET_THP_DISABLE = 41
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))

from fedcaffe.config.project import read_project
from fedcaffe.engines.engine import Engine
from fedcaffe.simulation.prepared.setup import prepare
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState

settings = {"layers.data.participants": 500, "cohort": 3, "attack.epochs": 2}
with Engine(workers=1, gpus=[]) as engine:
    simulation = prepare(read_project("solver.prototxt", settings=settings), engine)
    engine.open(simulation.workload)
    state, sizes = ServerState.first(simulation), []
    for _ in range(200):
        state = run_round(simulation, engine, state).state
        sizes.append(psutil.Process().memory_info().rss)
print(json.dumps(sizes))
"""


class Memory(Case):
    @pytest.mark.slow
    def test_it_is_flat_over_200_rounds_with_500_participants(self):
        self.project(train=1000, side=32)
        done = python("-c", ROUNDS)
        self.assertEqual(done.returncode, 0, done.stderr)
        sizes = json.loads(done.stdout)
        self.assertLess(sizes[-1] - sizes[20], 4 * 2**20)
