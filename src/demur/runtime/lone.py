"""A second session for each model, with threads of its own, for a large instance that is alone."""

import os
import sys
from weakref import WeakKeyDictionary

from demur.runtime import devices
from demur.runtime.environment import cpu_limit

# An image's operators are too small for more.
MOST_THREADS = 8

_sessions: WeakKeyDictionary[object, devices.Session | None] = WeakKeyDictionary()


def lone_session(owner: object, graph: bytes) -> devices.Session | None:
    """None at the first call: opening a session takes far longer than it saves on one run."""
    if owner not in _sessions or cpu_limit() < 2:
        _sessions[owner] = None
    elif _sessions[owner] is None:
        _sessions[owner] = devices.cpu_session(graph, min(cpu_limit(), MOST_THREADS))
    return _sessions[owner]


if sys.platform == "linux":
    # A forked child would wait for threads that it does not have.
    os.register_at_fork(before=_sessions.clear)
