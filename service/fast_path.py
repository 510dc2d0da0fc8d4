"""Hands plain predict requests straight to `Batcher.predict`, with no ASGI scope or task.

Anything unusual goes down uvicorn's normal path, to FastAPI and then the same function.
"""

import asyncio
from typing import TYPE_CHECKING, ClassVar

import msgspec

from demur.service.batcher import SMALL_UPLOAD_BYTES, Batcher
from demur.service.jobs import Codec, Reply
from demur.service.logs import REQUEST_ID

if TYPE_CHECKING:
    from demur.service.http_protocol import HttpProtocol

UNUSUAL_HEADERS = frozenset({b"expect", b"transfer-encoding"})


class Exchange(msgspec.Struct):
    """One request on the fast path.

    It stands in for uvicorn's request cycle, so that uvicorn queues pipelined requests behind
    it and waits for it at shutdown.
    """

    connection: "HttpProtocol"
    route: tuple[Batcher, Codec]
    headers: dict[bytes, bytes]
    chunks: list[bytes]
    request_id: bytes
    started: float
    disconnected: bool = False
    response_started: bool = False
    response_complete: bool = False
    keep_alive: bool = True
    more_body: bool = True
    message_event: ClassVar[asyncio.Event] = asyncio.Event()

    def submit(self) -> None:
        batcher, codec = self.route
        body, self.chunks, self.more_body = b"".join(self.chunks), [], False
        batcher.predict(codec, self.headers, body, self)

    def has_left(self) -> bool:
        return self.connection.transport.is_closing()

    def reply(self, reply: Reply) -> None:
        self.response_started = self.response_complete = True
        self.connection.send(reply, self.keep_alive, self.request_id)
        if reply.status != 200 or self.connection.requests.everything:
            route = f"predict {self.route[0].model.name}"
            self.connection.requests.record(self.request_id, route, reply.status, self.started)


def begin_exchange(connection: "HttpProtocol", now: float) -> Exchange | None:
    """For the request whose head has just arrived, unless it needs the normal path."""
    headers, parser = dict(connection.headers), connection.parser
    if (
        (route := connection.service.fast_routes.get(connection.url)) is not None
        and (connection.cycle is None or connection.cycle.response_complete)
        and not connection.flow.write_paused
        and now < connection.deadline
        and UNUSUAL_HEADERS.isdisjoint(headers)
        and parser.get_method() == b"POST"
        and parser.should_keep_alive()
        and parser.get_http_version() == "1.1"
        and int(headers.get(b"content-length", 0)) <= SMALL_UPLOAD_BYTES
    ):
        request_id = headers[REQUEST_ID] = connection.requests.identify(headers.get(REQUEST_ID))
        return Exchange(connection, route, headers, [], request_id, now)
    return None
