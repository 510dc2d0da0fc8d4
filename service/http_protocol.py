"""uvicorn's HTTP/1.1 connection, with limits on time, head size and pipelining."""

import asyncio
import math
import time
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from demur.service.errors import HttpError
from demur.service.fast_path import Exchange, begin_exchange
from demur.service.jobs import Reply, error_reply
from demur.service.state import Service

MOST_HEAD_BYTES = 64 << 10
MOST_PIPELINED = 2_048


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, service: Service, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.service, self.requests = service, service.requests
        self._request_seconds = service.settings.request_seconds
        self._begun = math.inf
        """When the request that is arriving began to."""
        self._exchange: Exchange | None = None
        self._running: RequestResponseCycle | None = None
        self._heads: tuple[object, object, bytes] = (None, None, b"")
        self._active, self._unsent, self._head_bytes = time.monotonic(), 0, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        delay = min(self.timeout_keep_alive, self._request_seconds)
        self._watchdog = self.loop.call_later(delay, self._close_if_stalled)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        # uvicorn tells only the newest of several pipelined requests, and not the running one.
        if self._running is not None:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._active = time.monotonic()
        self._head_bytes += len(data)
        if self.timeout_keep_alive_task is not None:
            self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                # Clients that offer HTTP/2 expect an answer in HTTP/1.1 if it is declined.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._reject(HttpError(400, "the request is not valid HTTP/1.1"))
                return
        if self._head_bytes > MOST_HEAD_BYTES:
            self._reject(HttpError(431, "the request's headers are over 64 KB"))

    def _reject(self, error: HttpError) -> None:
        request_id = self.requests.identify(None)
        self.service.unrouted_errors[error.status] += 1
        self.requests.record(request_id, "", error.status, min(self._begun, self._active))
        self.send(error_reply(error), False, request_id)

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method().replace(b"CONNECT", b"GET")
        lines = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%s %s HTTP/1.1" % (method, self.url), *lines, b"", b""])

    def on_message_begin(self) -> None:
        self.url, self.headers, self._exchange = b"", [], None
        self._begun = self._active

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._exchange = exchange = begin_exchange(self, self._active)
        if exchange is not None:
            self.cycle = exchange  # type: ignore[assignment]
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
        if self._exchange is None:
            super().on_body(body)
        else:
            self._exchange.chunks.append(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._begun = 0, math.inf
        if self._exchange is not None:
            self._exchange.submit()
        elif not self.parser.should_upgrade():
            super().on_message_complete()

    def send(self, reply: Reply, keep_alive: bool, request_id: bytes) -> None:
        if self.transport.is_closing():
            return
        defaults = self.server_state.default_headers
        if self._heads[0] is not defaults or self._heads[1] is not reply.headers:
            lines = b"".join(b"%s: %s\r\n" % header for header in (*defaults, *reply.headers))
            self._heads = defaults, reply.headers, lines
        status, lines, body = STATUS_LINE[reply.status], self._heads[2], reply.body
        closing = b"" if keep_alive else b"connection: close\r\n"
        parts = status, lines, closing, request_id, len(body), body
        self.transport.write(b"%s%s%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s" % parts)
        self._active = time.monotonic()
        if not keep_alive:
            self.transport.close()
        elif self.pipeline:
            self.on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self._active, self._running = time.monotonic(), None
        super().on_response_complete()

    def _close_if_stalled(self) -> None:
        """One timer for a client that stops sending or reading, in place of one per request."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        whole = cycle is not None and not cycle.response_complete and not cycle.more_body
        server_is_working = whole or bool(self.pipeline)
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
            self._reject(HttpError(408, message))
        delay = max(min(left, to_arrive), 0.05)
        self._watchdog = self.loop.call_later(delay, self._close_if_stalled)
