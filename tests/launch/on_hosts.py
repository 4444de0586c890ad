"""Inside the test's namespaces: a sweep, or single runs, on separate hosts of which one is lost."""

import gc
import json
import logging
import sys
import threading
import time
from pathlib import Path

import ray

import fedcaffe
from benchmarks.hosts import ADDRESS, Hosts
from fedcaffe.cli import main
from fedcaffe.launch.cluster.crew import RayCrew
from fedcaffe.launch.sweeps import cluster


def sweep(hosts):
    def lose_one_when_both_are_busy():
        while not list(Path("work/out").rglob("checkpoint.npz")):
            time.sleep(0.05)
        while ray.available_resources().get("CPU"):
            time.sleep(0.05)
        hosts.lose(1)
        print("lost a host in the middle of a run", flush=True)

    threading.Thread(target=lose_one_when_both_are_busy, daemon=True).start()
    cluster.SLICE_SECONDS = 1
    return main(["sweep", "work/s.yaml", "--ray", ADDRESS, "--out", "work/out"])


def train(hosts):
    """The last run loses a host. In each, both workers have started by the second round."""
    cases = json.loads(Path("work/cases.json").read_text())
    logging.basicConfig(level=logging.WARNING)
    for name, settings in cases.items():

        def on_round(round, name=name):
            crews = (each for each in gc.get_objects() if type(each) is RayCrew)
            for crew in crews if round.number == 1 else ():
                ray.get(list(crew._opening))
            if round.number == 3 and name == list(cases)[-1]:
                hosts.lose(1)

        fedcaffe.train(
            "work", settings=settings, ray=ADDRESS, out=f"work/{name}", on_round=on_round
        )
    command = ["train", "--solver", "work", "--ray", ADDRESS, "--out", "work/faulty"]
    return main([*command, "--set", "attack.training=faulty:Faulty"]) != 1


if __name__ == "__main__":
    started = Hosts(hidden=[Path("work").absolute()])
    started.add()
    started.add()
    sys.exit({"sweep": sweep, "train": train}[sys.argv[1]](started))
