"""Sends prepared requests over kept-alive connections, and times the replies."""

import array
import asyncio
import collections
import itertools
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httptools

from demur.errors import DemurError

if sys.platform == "win32":
    from asyncio import run as run_loop
else:
    from uvloop import run as run_loop

# How long requests still unanswered at the end may take before they count as timed out.
GRACE_SECONDS = 10.0
RECONNECT_SECONDS = 0.05
# Timers fire up to a millisecond late, so the scheduler polls through the last stretch.
POLL_SECONDS = 0.0015
BUSY_SHARE, ROUND_TRIP_SHARE, LATE_SECONDS, LATE_SHARE = 0.85, 0.15, 0.005, 0.01


@dataclass
class Load:
    latencies: "array.array[float]" = field(default_factory=lambda: array.array("d"))
    """Of successful requests, in seconds."""
    errors: collections.Counter[str] = field(default_factory=collections.Counter)
    seconds: float = 0.0
    generator_limited: bool = False


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, run: "_Run") -> None:
        self._run, self._parser = run, httptools.HttpResponseParser(self)
        self.started: float | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def send(self, started: float) -> None:
        self.started = started
        self.transport.write(next(self._run.requests))

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_message_complete(self) -> None:
        run, now, status = self._run, time.perf_counter(), self._parser.get_status_code()
        if self.started is None:
            return
        if status == 200:
            run.load.latencies.append(now - self.started)
        else:
            run.load.errors[str(status)] += 1
        self.started, run.last_reply = None, now
        if self._parser.should_keep_alive():
            run.free(self, now)
        else:
            self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._run.lost(self)


class _Run:
    def __init__(self, url: str, headers: dict[str, str], bodies: Sequence[bytes]) -> None:
        self._address = address = urlsplit(url)
        head = f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\n".encode()
        head += "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        head += b"Content-Type: application/json\r\nContent-Length: "
        self.requests = itertools.cycle([head + b"%d\r\n\r\n%s" % (len(b), b) for b in bodies])
        self.load, self.last_reply = Load(), 0.0
        self._connections: set[_Connection] = set()
        self._idle: collections.deque[_Connection] = collections.deque()
        self._reconnecting: set[asyncio.Task[None]] = set()
        self._start = self._end = 0.0
        self._rate: float | None = None
        self._due = self._sent = 0

    async def measure(self, connections: int, seconds: float, rate: float | None) -> Load:
        try:
            async with asyncio.timeout(GRACE_SECONDS):
                opened = [await self._open() for _ in range(connections)]
        except OSError as error:
            raise DemurError(f"cannot open {connections} connections: {error!s:.200}") from error
        cpu, self._start, self._rate = time.thread_time(), time.perf_counter(), rate
        self._end = self._start + seconds
        for connection in opened:
            self.free(connection, time.perf_counter())
        if rate is None:
            await asyncio.sleep(seconds)
            # With few connections, its own time is a large part of each round trip long before
            # it is busy.
            share = min(BUSY_SHARE, ROUND_TRIP_SHARE * connections)
            self.load.generator_limited = time.thread_time() - cpu > share * seconds
        else:
            total = math.ceil(rate * seconds - 1e-9)
            await self._schedule(rate, total)
            seconds = total / rate
        while self._unanswered() and time.perf_counter() < self._end + GRACE_SECONDS:
            await asyncio.sleep(0.005)
        self.load.errors += {"timeout": self._unanswered()}
        self.load.seconds = max(seconds, self.last_reply - self._start)
        self._end = self._due = 0
        for connection in list(self._connections):
            connection.started = None
            connection.transport.abort()
        return self.load

    def free(self, connection: _Connection, now: float) -> None:
        if self._rate is None and now < self._end:
            connection.send(now)
        elif self._rate is not None and self._sent < self._due:
            # Timed from when it was due, so that a server that falls behind cannot hide it.
            connection.send(self._start + self._sent / self._rate)
            self._sent += 1
        else:
            self._idle.append(connection)

    def lost(self, connection: _Connection) -> None:
        self._connections.discard(connection)
        if connection.started is not None:
            self.load.errors["connection"] += 1
        if connection in self._idle:
            self._idle.remove(connection)
        if time.perf_counter() < self._end:
            task = asyncio.create_task(self._reconnect())
            self._reconnecting.add(task)
            task.add_done_callback(self._reconnecting.discard)

    async def _open(self) -> _Connection:
        secure = self._address.scheme == "https"
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self),
            self._address.hostname or "",
            self._address.port or (443 if secure else 80),
            ssl=secure or None,
        )
        self._connections.add(connection)
        return connection

    async def _reconnect(self) -> None:
        while time.perf_counter() < self._end:
            try:
                self.free(await self._open(), time.perf_counter())
                return
            except OSError:
                self.load.errors["connection"] += 1
                await asyncio.sleep(RECONNECT_SECONDS)

    async def _schedule(self, rate: float, total: int) -> None:
        late = 0
        while self._due < total:
            now = time.perf_counter()
            due = min(total, int((now - self._start) * rate) + 1)
            late += max(0, min(due, int((now - LATE_SECONDS - self._start) * rate)) - self._due)
            self._due = due
            while self._idle and self._sent < due:
                self.free(self._idle.popleft(), now)
            wait = self._start + due / rate - time.perf_counter() - POLL_SECONDS
            await asyncio.sleep(max(wait, 0) if due < total else 0)
        self.load.generator_limited = late > LATE_SHARE * total

    def _unanswered(self) -> int:
        waiting = sum(connection.started is not None for connection in self._connections)
        return waiting + max(0, self._due - self._sent)


def generate(
    url: str,
    headers: dict[str, str],
    bodies: Sequence[bytes],
    connections: int,
    seconds: float,
    rate: float | None = None,
) -> Load:
    """Each connection sends again as soon as it is answered or, given a rate, on a schedule."""
    return run_loop(_Run(url, headers, bodies).measure(connections, seconds, rate))
