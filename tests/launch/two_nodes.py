"""Inside the test's namespaces: starts two Ray nodes on loopback, sweeps, and kills the second.

The nodes come from `ray.cluster_utils`, because `ray start` adds no node while Ray is held to
loopback by RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

from fedcaffe.cli import main
from fedcaffe.launch.sweeps import cluster

HERE = Path.cwd()


def tell(name, text=""):
    Path(f"{name}.writing").write_text(str(text))
    Path(f"{name}.writing").rename(f"{name}.told")


def hear(name):
    deadline = time.monotonic() + 120
    while not Path(f"{name}.told").exists():
        assert time.monotonic() < deadline, f"no {name} came"
        time.sleep(0.05)
    return Path(f"{name}.told").read_text()


def serve_nodes():
    nodes = Cluster()

    def add(name, **options):
        (HERE / name).mkdir()
        os.environ.update(FEDCAFFE_CACHE=str(HERE / name / "cache"), TMPDIR=str(HERE / name))
        return nodes.add_node(num_cpus=1, object_store_memory=10**8, **options)

    add("head", include_dashboard=False)
    tell("address", nodes.address)
    # A driver attaches to any node of its machine, and must not pick the one that will die.
    hear("connection")
    tell("raylet", add("second").all_processes["raylet"][0].process.pid)
    time.sleep(600)


def kill_when_busy(raylet):
    while True:
        runs = [path.parent.parent for path in Path("second").glob("fedcaffe-*/0/checkpoint.npz")]
        if any(not (run / "1").exists() for run in runs):  # Not the warm-up that two runs share.
            for process in [raylet, *raylet.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            print("killed a node in the middle of a run", flush=True)
            return
        time.sleep(0.05)


def sweep():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # The nodes see an empty folder in place of the one with the files, the data and the results.
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none work && exec "$@"', "sh"]
    subprocess.Popen([*hidden, sys.executable, "-m", __spec__.name, "nodes"])
    connect = ray.init

    def connect_and_wait_for_the_second_node(**options):
        connect(**options)
        tell("connection")
        raylet = psutil.Process(int(hear("raylet")))
        threading.Thread(target=kill_when_busy, args=(raylet,), daemon=True).start()

    ray.init = connect_and_wait_for_the_second_node
    cluster.SLICE_SECONDS = 1
    return main(["sweep", "work/s.yaml", "--ray", hear("address"), "--out", "work/out"])


if __name__ == "__main__":
    sys.exit(serve_nodes() if sys.argv[1:] else sweep())
