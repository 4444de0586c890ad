"""Trains the project in the working directory, killing it at random moments until it is done.

Drivers are forked from here, which has imported everything, so that 50 kills take seconds.
"""

import json
import os
import random
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil

from fedcaffe.cli import main
from fedcaffe.engines.engine import choose_kind
from fedcaffe.runs import files

KILLS = 50
RUN = Path("killed")
dice = random.Random(0)


def start(workers, dies_in_a_checkpoint):
    pid = os.fork()
    if pid:
        return pid
    if dies_in_a_checkpoint:
        sync = os.fsync

        def cut_short(descriptor):
            partial = RUN / f"checkpoint.npz{files.PARTIAL}"
            if partial.exists() and os.path.samestat(os.fstat(descriptor), partial.stat()):
                os.ftruncate(descriptor, dice.randrange(partial.stat().st_size))
                os.kill(os.getpid(), signal.SIGKILL)
            sync(descriptor)

        os.fsync = cut_short
    sys.stdout = sys.stderr = open("log", "a")  # noqa: SIM115
    flags = [
        "--solver",
        ".",
        "--gpu",
        "none",
        "--workers",
        str(workers),
        "--out",
        str(RUN),
        "--resume",
    ]
    status = main(["train", *flags, "--rounds", "100000"])
    sys.stdout.flush()
    os._exit(status)


def checkpoint_time():
    path = RUN / "checkpoint.npz"
    return path.stat().st_mtime_ns if path.exists() else 0


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.002)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_once(kind):
    before = checkpoint_time()
    pid = start(2 if "worker" in kind else 1, kind == "checkpoint")
    if kind not in ("start", "checkpoint"):
        wait_for(lambda: checkpoint_time() != before)
    time.sleep(dice.uniform(0, 0.1 if kind == "start" else 0.03))
    children = psutil.Process(pid).children()
    if kind == "worker":
        dice.choice(children).kill()
    elif kind != "checkpoint":
        os.kill(pid, signal.SIGINT if "Ctrl-C" in kind else signal.SIGKILL)
    wait_for(lambda: is_gone(psutil.Process(pid)))
    status = os.waitpid(pid, 0)[1]
    wait_for(lambda: all(map(is_gone, children)))
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)


if __name__ == "__main__":
    # A shell starts background commands with Ctrl-C ignored, and the drivers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_torch = choose_kind("auto").name == "torch"
    import_module(
        "fedcaffe.engines.pytorch.backend" if is_torch else "fedcaffe.engines.caffe.backend"
    )
    kinds = ["worker", "worker", "driver of workers", "driver of workers", "Ctrl-C with workers"]
    kinds += ["checkpoint", "start"] * 8
    kinds += ["driver"] * (KILLS - 4 - len(kinds))
    dice.shuffle(kinds)
    print(json.dumps([(kind, kill_once(kind)) for kind in ["start"] * 4 + kinds]))
