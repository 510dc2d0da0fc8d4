"""Hands plain predict requests straight to `Batcher.predict`, with no ASGI scope or task.

Anything unusual goes down uvicorn's normal path, to FastAPI and then the same function.
"""

import asyncio
import math
import time
from typing import Any, ClassVar, cast

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from demur.service.batcher import SMALL_UPLOAD_BYTES, Batcher
from demur.service.errors import HttpError
from demur.service.jobs import Codec, Reply, error_reply
from demur.service.logs import REQUEST_ID
from demur.service.registry import Registry

UNUSUAL_HEADERS = frozenset({b"expect", b"transfer-encoding"})
MOST_HEAD_BYTES = 64 << 10
MOST_PIPELINED = 2_048


class Exchange(msgspec.Struct):
    """One request on the fast path.

    It stands in for uvicorn's request cycle, so that uvicorn queues pipelined requests behind
    it and waits for it at shutdown.
    """

    connection: "HttpProtocol"
    route: tuple[Batcher, Codec]
    fields: dict[bytes, bytes]
    chunks: list[bytes]
    request_id: bytes
    started: float
    disconnected: bool = False
    response_started: bool = False
    response_complete: bool = False
    keep_alive: bool = True
    more_body: bool = True
    message_event: ClassVar[asyncio.Event] = asyncio.Event()

    def has_left(self) -> bool:
        return self.connection.transport.is_closing()

    def reply(self, reply: Reply) -> None:
        self.response_started = self.response_complete = True
        self.connection.send(reply, self.keep_alive, self.request_id)
        if reply.status != 200 or self.connection.requests.everything:
            route = f"predict {self.route[0].model.name}"
            self.connection.requests.record(self.request_id, route, reply.status, self.started)


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, registry: Registry, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._registry, self._routes, self.requests = registry, registry.routes, registry.requests
        self._request_seconds = registry.settings.request_seconds
        self._begun = math.inf
        """When the request that is arriving began to."""
        self._exchange: Exchange | None = None
        self._running: RequestResponseCycle | None = None
        self._heads: tuple[object, object, bytes] = (None, None, b"")
        self._active, self._unsent, self._head_bytes = time.monotonic(), 0, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watchdog = self.loop.call_later(
            min(self.timeout_keep_alive, self._request_seconds), self._close_if_stalled
        )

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

    def _reject(self, refusal: HttpError) -> None:
        request_id = self.requests.identify(None)
        self._registry.metrics.unrouted_errors[refusal.status] += 1
        self.requests.record(request_id, "", refusal.status, min(self._begun, self._active))
        self.send(error_reply(refusal), False, request_id)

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
        route, fields, parser = self._routes.get(self.url), dict(self.headers), self.parser
        if parser.should_upgrade():
            return
        if (
            route is not None
            and (self.cycle is None or self.cycle.response_complete)
            and not self.flow.write_paused
            and self._active < self.deadline
            and UNUSUAL_HEADERS.isdisjoint(fields)
            and parser.get_method() == b"POST"
            and parser.should_keep_alive()
            and parser.get_http_version() == "1.1"
            and int(fields.get(b"content-length", 0)) <= SMALL_UPLOAD_BYTES
        ):
            request_id = fields[REQUEST_ID] = self.requests.identify(fields.get(REQUEST_ID))
            self._exchange = Exchange(self, route, fields, [], request_id, self._active)
            self.cycle = cast(Any, self._exchange)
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
        if (exchange := self._exchange) is None:
            if not self.parser.should_upgrade():
                super().on_message_complete()
            return
        batcher, codec = exchange.route
        body, exchange.chunks, exchange.more_body = b"".join(exchange.chunks), [], False
        batcher.predict(codec, exchange.fields, body, exchange)

    def send(self, reply: Reply, keep_alive: bool, request_id: bytes) -> None:
        if self.transport.is_closing():
            return
        defaults = self.server_state.default_headers
        if self._heads[0] is not defaults or self._heads[1] is not reply.headers:
            lines = b"".join(b"%s: %s\r\n" % header for header in (*defaults, *reply.headers))
            self._heads = defaults, reply.headers, lines
        closing = b"" if keep_alive else b"connection: close\r\n"
        parts = (
            STATUS_LINE[reply.status],
            self._heads[2],
            closing,
            request_id,
            len(reply.body),
            reply.body,
        )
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
        our_turn = whole or bool(self.pipeline)
        if unsent != self._unsent or (our_turn and not unsent):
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
            self._reject(
                HttpError(408, f"the request took over {self._request_seconds:g} s to arrive")
            )
        self._watchdog = self.loop.call_later(
            max(min(left, to_arrive), 0.05), self._close_if_stalled
        )
