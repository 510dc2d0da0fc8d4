"""The one thread that talks to the GPU, for all of a process's models.

ONNX Runtime keeps a CUDA graph for the thread that captured it. And while one is being captured,
no other thread may take or free memory on the GPU, as a model does when it is loaded or dropped.
"""

import os
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from demur.errors import DemurError

Result = TypeVar("Result")

_NAME = "demur-gpu"
_jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any] | None]] = queue.SimpleQueue()
_starting = threading.Lock()
_process: int | None = None


def call(work: Callable[[], Result]) -> Result:
    """Jobs run in the order of their calls, so keep each one short."""
    if _process != os.getpid():
        _start()
    if threading.current_thread().name == _NAME:
        return work()
    future: Future[Result] = Future()
    _jobs.put((work, future))
    return future.result()


def release(held: list[Any]) -> None:
    """Empties the list on the thread. A finalizer may call this, since it takes no lock."""
    _jobs.put((held.clear, None))


def _start() -> None:
    global _process
    with _starting:
        if _process is None:
            threading.Thread(target=_serve, name=_NAME, daemon=True).start()
            _process = os.getpid()
    if _process != os.getpid():
        raise DemurError("a forked process cannot use its parent's GPU; start it by `spawn`")


def _serve() -> None:
    while True:
        _do(*_jobs.get())


def _do(work: Callable[[], Any], future: Future[Any] | None) -> None:
    future = future or Future()
    try:
        future.set_result(work())
    except Exception as error:
        # Its frames would carry a session off to the caller's thread.
        traceback.clear_frames(error.__traceback__)
        future.set_exception(error)
