"""The memory that all models' requests and all connections share."""

import collections
import ctypes
import platform
import threading
import time
from typing import NamedTuple, Protocol

from demur.service.settings import Settings

# A body up to this size counts as its connection's. A model with a short queue always takes it.
SMALL_UPLOAD_BYTES = 256 << 10
# Past this, a request for a large reply gets a 429.
MOST_UNREAD_BYTES = 64 << 20
# While that is so, a client has this long to read its reply.
READ_SECONDS = 10
# Past this, connections are dropped, first those that have held memory for longest.
MOST_HELD_BYTES = 160 << 20
# All models together hold as much as this many full queues.
FULL_QUEUES = 3
# glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
MALLOC_SETTINGS = {-3: 4 << 20, -1: 16 << 20}


def return_freed_memory() -> None:
    """Left to itself, glibc lets each thread keep what its largest request once took."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, size)


class Holder(Protocol):
    def evict(self) -> None: ...


class _Held(NamedTuple):
    since: float
    received: int
    unread: int


class Memory:
    """Only the event loop changes the counts."""

    def __init__(self, settings: Settings) -> None:
        self.most_queued = int(settings.max_queue_mb * 2**20)
        self.queued = collections.defaultdict[str, int](int)
        """Bytes that wait for each model, by name, so its versions share one limit."""
        self._most_uploading = max(self.most_queued, settings.max_body_bytes)
        self.uploading = 0
        """Bytes received of bodies that are not yet whole."""
        self.in_hand = 0
        """Bytes of all models' requests that are queued or running."""
        self.large_turn = threading.Lock()
        """A large request or reply takes 20 times its size as Python objects, so they take turns.

        That work holds the interpreter's lock, so nothing is lost. No model runs in a turn.
        """
        self._holders: dict[Holder, _Held] = {}
        self._received = self._unread = 0

    def has_no_room_for(self, size: int) -> bool:
        uploads_are_full = size > SMALL_UPLOAD_BYTES and self.uploading > self._most_uploading
        return uploads_are_full or self.in_hand >= FULL_QUEUES * self._most_uploading

    @property
    def replies_are_unread(self) -> bool:
        return self._unread > MOST_UNREAD_BYTES

    def hold(self, holder: Holder, received: int, unread: int) -> None:
        """All that a connection now holds: of requests, and of a reply that is not yet read."""
        before = self._holders.get(holder) or _Held(time.monotonic(), 0, 0)
        self._received += received - before.received
        self._unread += unread - before.unread
        if not (received or unread):
            self._holders.pop(holder, None)
            return
        self._holders[holder] = _Held(before.since, received, unread)
        while self._received + self._unread > MOST_HELD_BYTES and len(self._holders) > 1:
            self._evict(next(iter(self._holders)))

    def evict_slow_readers(self) -> None:
        """Otherwise a few clients that never read would get every large request refused."""
        late = time.monotonic() - READ_SECONDS
        for holder, held in list(self._holders.items()) if self.replies_are_unread else ():
            if held.unread and held.since < late and self.replies_are_unread:
                self._evict(holder)

    def _evict(self, holder: Holder) -> None:
        self.hold(holder, 0, 0)
        holder.evict()
