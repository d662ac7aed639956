"""The one thread that does this process's GPU work.

A captured CUDA graph belongs to a thread, and an allocation on any other thread would break a capture under way.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any

from d3_decide.errors import DeviceError

# Not an executor, whose lock makes it unsafe to use from a finaliser.
_jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
_starting = threading.Lock()


def on_gpu_thread[Result](work: Callable[[], Result]) -> Result:
    with _starting:
        process, thread = _started()
    if process != os.getpid():
        raise DeviceError("CUDA does not survive a fork; make the engine after forking, or use the spawn method")
    if thread is threading.current_thread():
        return work()
    future: Future[Result] = Future()
    _jobs.put((work, future))
    return future.result()


def release_later(held: list[Any]) -> None:
    """Has the GPU thread drop these last references, before any work that is asked of it afterwards."""
    _jobs.put((held.clear, Future()))


@cache
def _started() -> tuple[int, threading.Thread]:
    thread = threading.Thread(target=_serve, name="d3-cuda", daemon=True)
    thread.start()
    return os.getpid(), thread


def _serve() -> None:
    while True:
        _do(*_jobs.get())


def _do(work: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
