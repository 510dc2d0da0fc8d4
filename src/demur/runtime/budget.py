"""Memory that threads share."""

import contextlib
import os
import threading
from collections.abc import Iterator


class Budget:
    """Threads wait their turn for a share of it. One that asks for more than all gets all."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._free, self._returned = self._size, threading.Condition()
        self._next_in_line = threading.Lock()

    @contextlib.contextmanager
    def share(self, size: int) -> Iterator[None]:
        size = min(size, self._size)
        with self._next_in_line, self._returned:
            self._returned.wait_for(lambda: size <= self._free)
            self._free -= size
        try:
            yield
        finally:
            with self._returned:
                self._free += size
                self._returned.notify()
