"""A forked child has none of its parent's threads, and Polars would wait for its own for ever."""

import contextlib
import os
import sys
from pathlib import Path

from demur.errors import DemurError

_polars_has_threads = _polars_is_stuck = False


def polars_is_stuck() -> bool:
    return _polars_is_stuck


def require_polars(what: str) -> None:
    if _polars_is_stuck:
        raise DemurError(
            f"{what} takes Polars, which cannot run in a process that was forked after Polars "
            'was used; start the process with multiprocessing.get_context("spawn")'
        )


def _before_fork() -> None:
    global _polars_has_threads
    if "polars" in sys.modules and not _polars_has_threads:
        for name in Path("/proc/self/task").glob("*/comm"):
            # A thread may end meanwhile.
            with contextlib.suppress(OSError):
                _polars_has_threads |= name.read_bytes() == b"polars-0\n"


def _in_child() -> None:
    global _polars_is_stuck
    _polars_is_stuck = _polars_has_threads


if sys.platform == "linux":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
