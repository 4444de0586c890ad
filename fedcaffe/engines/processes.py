"""Objects that live in child processes, called by method name.

`multiprocessing` would import the user's main script again in each child, and its children
outlive a driver that is killed.
"""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Callable, Iterable, Sequence, TypeVar

import numpy as np
import psutil

from fedcaffe.errors import RunError
from layers.loading.plugins import PluginError, blame
from layers.loading.settings import InputError

T = TypeVar("T")
R = TypeVar("R")

_BOOT = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from fedcaffe.engines.processes import serve
serve()
"""
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # glibc would hand each step's activations back to the kernel, and fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}
_GRACE_SECONDS = 2
_F_SETPIPE_SZ = 1031  # Python 3.8 has no name for it.
_PIPE_BYTES = 2**20


class Local:
    """The same interface as `Child`, in this process."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._target = factory()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._target, method)(*arguments)

    def close(self) -> None:
        self._target.close()


class Child:
    def __init__(self, factory: Callable[[], Any], **environment: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, json.dumps(sys.path), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT, **environment},
            start_new_session=True,  # Ctrl-C is for the driver to handle.
        )
        self._requests: Any = self._process.stdin
        self._answers: Any = self._process.stdout
        for pipe in (self._requests, self._answers):
            _widen(pipe)
        _send(self._requests, factory)

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            _send(self._requests, (method, arguments))
            reply = _received(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise RunError(f"a worker process died ({cause})") from error
        return answer_of(reply)

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for stream in (self._requests, self._answers):
            with suppress(OSError):
                stream.close()


def share_out(hosts: Sequence[Any], items: Iterable[T], work: Callable[[Any, T], R]) -> list[R]:
    """`work(host, item)` for each item, on whichever host is free. Results keep their order."""
    if len(hosts) == 1:
        return [work(hosts[0], item) for item in items]
    waiting = list(enumerate(items))[::-1]
    results: list[Any] = [None] * len(waiting)

    def drain(host: Any) -> None:
        while True:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            results[index] = work(host, item)

    threads = ThreadPoolExecutor(len(hosts))
    try:
        others = [threads.submit(drain, host) for host in hosts if not isinstance(host, Local)]
        for host in (host for host in hosts if isinstance(host, Local)):
            drain(host)  # On this thread, as libraries keep their settings by thread.
        done, _ = wait(others, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()
    finally:
        waiting.clear()
        threads.shutdown(wait=False)
    return results


def _send(stream: Any, message: Any) -> None:
    """Arrays follow the pickle as they lie in memory, which saves two copies of each."""
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(message, 5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    stream.write(pickle.dumps((content, [view.nbytes for view in views])))
    for view in views:
        stream.write(view)
    stream.flush()


def _received(stream: Any) -> Any:
    content, sizes = pickle.load(stream)
    buffers = [np.empty(size, np.uint8) for size in sizes]
    for buffer in buffers:
        if stream.readinto(buffer) < len(buffer):
            raise EOFError
    return pickle.loads(content, buffers=buffers)


def _widen(pipe: Any) -> None:
    """The usual 64 kB make both ends wait for each other dozens of times for one update."""
    if sys.platform == "linux":
        import fcntl

        with suppress(PermissionError):  # The user has too many wide pipes.
            fcntl.fcntl(pipe, _F_SETPIPE_SZ, _PIPE_BYTES)


def attempted(work: Callable[[], Any]) -> tuple[Any, Any]:
    """A reply for another process: the result, or the failure in a form that can be pickled."""
    try:
        return work(), None
    except Exception as error:
        return None, _portable(error)


def answer_of(reply: tuple[Any, Any]) -> Any:
    """The result in a reply. It raises the failure, if there was one."""
    answer, failure = reply
    if failure is None:
        return answer
    kind, message, original = failure
    raise kind(message) from original


def _portable(error: Exception) -> tuple[type, str, BaseException]:
    kinds = (PluginError, InputError, RunError, MemoryError)
    expected = next((kind for kind in kinds if isinstance(error, kind)), None)
    unexpected = f"{blame(error) or 'a worker raised'}:\n{traceback.format_exc()}"
    message = str(error) if expected else unexpected
    original = (error.__cause__ or error) if expected else error
    try:
        return expected or RunError, message, pickle.loads(pickle.dumps(original))
    except Exception:  # Users' exceptions need not survive pickling.
        return expected or RunError, message, RuntimeError(repr(original))


class _Terminated(BaseException):
    """Not SystemExit, which would be taken for a plug-in's."""


def _terminate(*_: Any) -> None:
    raise _Terminated


def _end_with_driver(pid: int) -> None:
    """The driver need not be the parent: a Windows virtual environment puts a launcher between."""
    with suppress(psutil.NoSuchProcess):
        driver = psutil.Process(pid)
        while driver.is_running() and driver.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def serve() -> None:
    """A child's main loop. What users' code prints goes to stderr, clear of the answers."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, _terminate)
    threading.Thread(target=_end_with_driver, args=(int(sys.argv[2]),), daemon=True).start()
    requests: Any = sys.stdin.buffer
    target = None

    def answer() -> Any:
        nonlocal target
        method, arguments = _received(requests)
        target = target or factory()
        return getattr(target, method)(*arguments)

    try:
        factory = _received(requests)
        while requests.peek(1):
            _send(answers, attempted(answer))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if target is not None:
            target.close()
        sys.stdout.flush()
        os._exit(0)  # Unloading PyTorch takes longer than the driver should wait.
