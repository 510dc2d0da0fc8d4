"""uvicorn's HTTP/1.1 connection, with limits on time, memory, head size and pipelining."""

import asyncio
import math
import socket
import time
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from demur.service.errors import HttpError
from demur.service.fast_path import KNOWN_HEADS, Exchange, Head, plain_head, remember
from demur.service.half_close import StartedTransport
from demur.service.jobs import Reply, error_reply
from demur.service.memory import SMALL_UPLOAD_BYTES, Memory
from demur.service.state import Service

MOST_HEAD_BYTES = 64 << 10
MOST_PIPELINED = 2_048
# A longer write goes out at once, and not at the end of the loop's turn. A head alone waits.
MOST_BUFFERED_BYTES = 256
MOST_COPIED_BYTES = 64 << 10
# Roughly what Python takes for a header and for a pipelined request, and what is not counted.
HEADER_BYTES, PIPELINED_BYTES, FREE_BYTES = 150, 4 << 10, 8 << 10


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, service: Service, memory: Memory, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.service, self.requests, self._memory = service, service.requests, memory
        self._request_seconds = service.settings.request_seconds
        self._begun = math.inf
        """When the request that is arriving began to."""
        self._head: Head | None = None
        """Its head, if it is on the fast path."""
        self._chunks: list[bytes] = []
        self._running: RequestResponseCycle | Exchange | None = None
        """The request to answer next."""
        self._held_back: tuple[RequestResponseCycle, Any] | None = None
        self._ended = False
        """No more requests are read."""
        self._last_words: HttpError | None = None
        self._lines: tuple[object, object, bytes] = (None, None, b"")
        self._active, self._unsent, self._head_bytes = time.monotonic(), 0, 0
        self._request_bytes = self._unread_bytes = 0
        self._holds = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(MOST_BUFFERED_BYTES, 0)
        delay = min(self.timeout_keep_alive, self._request_seconds)
        self._watchdog = self.loop.call_later(delay, self._close_if_stalled)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        # uvicorn tells only the newest of several pipelined requests, and not the running one.
        if self._running is not None:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)
        # The requests refer to this connection, and the collector may not run for long.
        self.cycle = self._running = self._held_back = None  # type: ignore[assignment]
        self.headers, self._chunks, self._head, self.scope = [], [], None, cast(Any, None)
        self.pipeline.clear()
        self._memory.hold(self, 0, 0)

    # Reading

    def data_received(self, data: bytes) -> None:
        if self._ended:
            return
        self._active = time.monotonic()
        if self.timeout_keep_alive_task is not None:
            self._unset_keepalive_if_required()
        if self._begun != math.inf:
            self._parse(data)
            return
        text, blank_line, body = data.partition(b"\r\n\r\n")
        head = KNOWN_HEADS.get(text)
        if head and len(body) == head.length and blank_line and (exchange := self._exchange(head)):
            batcher, codec = exchange.route
            batcher.predict(codec, head.headers, body, exchange)
            return
        self._head = None
        self._parse(data)
        # The data was then this one request, and nothing else.
        if (head := self._head) and self._begun == math.inf and len(body) == head.length:
            remember(text, head)

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._request_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                # Clients that offer HTTP/2 expect an answer in HTTP/1.1 if it is declined.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._end(HttpError(400, "the request is not valid HTTP/1.1"))
                return
        if self._head_bytes > MOST_HEAD_BYTES:
            self._end(HttpError(431, "the request's headers are over 64 KB"))
        self._count_memory()

    def _exchange(self, head: Head) -> Exchange | None:
        """Starts the request on the fast path, unless it must wait its turn."""
        if self._running is not None or self._unread_bytes or self._active >= self.deadline:
            return None
        given, requests = head.request_id, self.requests
        request_id = requests.new_id() if given is None else requests.identify(given)
        exchange = Exchange(self, self.service.fast_routes[head.url], request_id, self._active)
        self.cycle = self._running = exchange  # type: ignore[assignment]
        return exchange

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method().replace(b"CONNECT", b"GET")
        lines = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%s %s HTTP/1.1" % (method, self.url), *lines, b"", b""])

    def on_message_begin(self) -> None:
        self.url, self.headers, self._head = b"", [], None
        self._begun = self._active

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if (head := plain_head(self)) and (exchange := self._exchange(head)):
            self._head, exchange.more_body = head, True
            return
        if len(self.pipeline) >= MOST_PIPELINED:
            self.transport.abort()
        url, headers = self.url, self.headers
        super().on_message_begin()
        self.url = url
        for name, value in headers:
            super().on_header(name, value)
        super().on_headers_complete()
        # Trailers must not join the headers of a request that has already started.
        self.headers = list(self.headers)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._head is None:
            super().on_body(body)
        else:
            self._chunks.append(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._begun = 0, math.inf
        if self._head is not None:
            exchange = cast(Exchange, self.cycle)
            body, self._chunks, exchange.more_body = b"".join(self._chunks), [], False
            batcher, codec = exchange.route
            batcher.predict(codec, self._head.headers, body, exchange)
        elif not self.parser.should_upgrade():
            super().on_message_complete()

    # Ending

    def eof_received(self) -> bool:  # type: ignore[override]
        """A client may close its side after its request, and still wait for the reply."""
        if not self._ended:
            self._end(None)
        if (running := self._running) is None or self.transport.is_closing():
            return False
        if not running.response_started and not isinstance(self.transport, StartedTransport):
            self.transport = cast(asyncio.Transport, StartedTransport(self.transport))
            if isinstance(running, RequestResponseCycle):
                running.transport = self.transport
        return True

    def _end(self, error: HttpError | None) -> None:
        """Answers the requests that are whole, then says what was wrong, and closes."""
        self._ended, self._last_words, self._chunks, self.headers = True, error, [], []
        if self.pipeline and self.cycle.more_body:
            self.pipeline.popleft()
        if self._running is None or self._running.more_body:
            self._close()
        else:
            self._begun = math.inf

    def _close(self) -> None:
        if (error := self._last_words) is None or self.transport.is_closing():
            self.transport.close()
            return
        request_id = self.requests.new_id()
        self.service.unrouted_errors[error.status] += 1
        self.requests.record(request_id, "", error.status, min(self._begun, self._active))
        self.send(error_reply(error), False, request_id)

    def evict(self) -> None:
        if self._unread_bytes or (self._running is not None and not self._running.more_body):
            self.transport.abort()
            self.headers = []
            self.pipeline.clear()
        else:
            self._end(HttpError(429, "too many requests are arriving at once; retry shortly"))

    def _close_if_stalled(self) -> None:
        """One timer for a client that stops sending or reading, in place of one per request."""
        unsent, running = self.transport.get_write_buffer_size(), self._running
        server_is_working = running is not None and not running.more_body
        if unsent != self._unsent or (server_is_working and not unsent):
            self._active, self._unsent = time.monotonic(), unsent
        now = time.monotonic()
        if self.pipeline and self._begun < now:
            self._begun = now
        left = self._active + self.timeout_keep_alive - now
        to_arrive = min(self._begun, now) + self._request_seconds - now
        if left <= 0 or (to_arrive <= 0 and self.transport.is_closing()):
            self.transport.abort()
            return
        if to_arrive <= 0:
            message = f"the request took over {self._request_seconds:g} s to arrive"
            self._end(HttpError(408, message))
        delay = max(min(left, to_arrive), 0.05)
        self._watchdog = self.loop.call_later(delay, self._close_if_stalled)

    # Replying

    def send(self, reply: Reply, keep_alive: bool, request_id: bytes) -> None:
        transport, defaults = self.transport, self.server_state.default_headers
        if transport.is_closing():
            return
        if self._lines[0] is not defaults or self._lines[1] is not reply.headers:
            lines = b"".join(b"%s: %s\r\n" % header for header in (*defaults, *reply.headers))
            self._lines = defaults, reply.headers, lines
        status, lines, body = STATUS_LINE[reply.status], self._lines[2], reply.body
        closing = b"" if keep_alive else b"connection: close\r\n"
        parts = status, lines, closing, request_id, len(body)
        head = b"%s%s%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n" % parts
        if len(body) <= MOST_COPIED_BYTES:
            transport.write(head + body)
        else:
            transport.write(head)
            transport.write(body)
        if not keep_alive:
            transport.close()
        elif self.pipeline or self._ended or self._holds:
            self.on_response_complete()
        else:
            self._active, self._running, self._request_bytes = time.monotonic(), None, 0

    def on_response_complete(self) -> None:
        self._active, self._running = time.monotonic(), None
        if self._ended and not self.pipeline:
            self._close()
        super().on_response_complete()
        if self._running is None and self._begun == math.inf:
            self.headers, self.scope, self._head = [], cast(Any, None), None
            self.cycle, self._request_bytes = cast(Any, None), 0
        self._count_memory()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        """A connection holds one reply at most, so its next request waits until that is read."""
        self._running = cycle
        if self._unread_bytes:
            self._held_back = cycle, app
        else:
            super()._start_asgi_task(cycle, app)

    def pause_writing(self) -> None:
        super().pause_writing()
        # The transport keeps all of a reply until the last of it is sent.
        own = self.transport.get_extra_info("socket")
        sent = own.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        self._unread_bytes = sent + self.transport.get_write_buffer_size()
        self._count_memory()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_bytes, held_back, self._held_back = 0, self._held_back, None
        self._count_memory()
        if held_back is not None:
            self._start_asgi_task(*held_back)

    def _count_memory(self) -> None:
        """A body counts here until the batcher counts it: once it is whole, or large."""
        size = HEADER_BYTES * len(self.headers or ())
        if self._begun != math.inf or self._held_back is not None:
            size += min(self._request_bytes, 2 * SMALL_UPLOAD_BYTES)
        for cycle, _ in self.pipeline:
            headers = cast(list[object], cycle.scope["headers"])
            size += PIPELINED_BYTES + HEADER_BYTES * len(headers) + len(cycle.body)
        holds = size > FREE_BYTES or self._unread_bytes > 0
        if (holds or self._holds) and self in self.connections:
            self._holds = holds
            self._memory.hold(self, size * holds, self._unread_bytes)
