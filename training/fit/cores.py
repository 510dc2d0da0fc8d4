"""Keeps torch's threads from spinning while other processes want their cores.

Between operators, OpenMP's threads spin for milliseconds, which is quickest on free cores. On
shared ones, each spins for a partner that is not running, and a fit takes many times as long.
Fewer threads would change the fit's rounding, and OMP_WAIT_POLICY is read only as torch loads.
But GNU OpenMP stops spinning while it has more threads than cores, so idle ones are added.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

WATCH_SECONDS, YIELD_SECONDS = 0.1, 3.0
# Of its time, a thread that waits longer than this for a core is sharing it.
CROWDED = 0.15


@contextlib.contextmanager
def yielding_when_crowded() -> Iterator[None]:
    if sys.platform != "linux" or (threads := torch.get_num_threads()) < 2:
        yield
        return
    done = threading.Event()

    def watch() -> None:
        while not done.is_set():
            before = _seconds_waited()
            done.wait(WATCH_SECONDS)
            if _seconds_waited() - before > CROWDED * WATCH_SECONDS * min(threads, 4):
                (idle := threading.Thread(target=stop_spinning, args=[done])).start()
                idle.join()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def stop_spinning(until: threading.Event) -> None:
    """Give it a thread of its own: the idle threads last as long as that one does."""
    library = ctypes.CDLL(torch._C.__file__)
    if hasattr(library, "GOMP_parallel"):
        library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
    until.wait(YIELD_SECONDS)


def _seconds_waited() -> float:
    """By this process's threads, for a core."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").glob("*/schedstat"):
        # A thread may end meanwhile.
        with contextlib.suppress(OSError):
            nanoseconds += int(thread.read_bytes().split()[1])
    return nanoseconds / 1e9
