"""Hands plain predict requests straight to `Batcher.predict`, with no ASGI scope or task.

Anything unusual goes down uvicorn's normal path, to FastAPI and then the same function.
"""

import asyncio
from typing import TYPE_CHECKING, ClassVar

import msgspec

from demur.service.batcher import Batcher
from demur.service.jobs import Codec, Headers, Reply
from demur.service.logs import REQUEST_ID
from demur.service.memory import SMALL_UPLOAD_BYTES

if TYPE_CHECKING:
    from demur.service.http_protocol import HttpProtocol

UNUSUAL_HEADERS = frozenset({b"expect", b"transfer-encoding"})
MOST_KNOWN_HEADS, LONGEST_KNOWN_HEAD = 1_024, 2_048


class Head(msgspec.Struct, gc=False):
    """Of a plain request."""

    url: bytes
    headers: Headers
    length: int
    """Of the body."""
    request_id: bytes | None


KNOWN_HEADS: dict[bytes, Head] = {}
"""By their text. A client sends the same few again and again, so each is parsed once."""


class Exchange(msgspec.Struct, gc=False):
    """One request on the fast path.

    It stands in for uvicorn's request cycle, so that uvicorn queues pipelined requests behind
    it and waits for it at shutdown.
    """

    connection: "HttpProtocol"
    route: tuple[Batcher, Codec]
    request_id: bytes
    started: float
    more_body: bool = False
    disconnected: bool = False
    response_started: bool = False
    response_complete: bool = False
    keep_alive: bool = True
    message_event: ClassVar[asyncio.Event] = asyncio.Event()

    def has_left(self) -> bool:
        return self.connection.transport.is_closing()

    def reply(self, reply: Reply) -> None:
        connection = self.connection
        self.response_started = self.response_complete = True
        connection.send(reply, self.keep_alive, self.request_id)
        if reply.status != 200 or connection.requests.everything:
            route = f"predict {self.route[0].model.name}"
            connection.requests.record(self.request_id, route, reply.status, self.started)


def plain_head(connection: "HttpProtocol") -> Head | None:
    """The head that has just been parsed, unless its request needs the normal path."""
    headers, parser = dict(connection.headers), connection.parser
    if (
        connection.url in connection.service.fast_routes
        and UNUSUAL_HEADERS.isdisjoint(headers)
        and parser.get_method() == b"POST"
        and parser.should_keep_alive()
        and parser.get_http_version() == "1.1"
        and (length := int(headers.get(b"content-length", 0))) <= SMALL_UPLOAD_BYTES
    ):
        return Head(connection.url, headers, length, headers.get(REQUEST_ID))
    return None


def remember(text: bytes, head: Head) -> None:
    if head.request_id is None and len(text) <= LONGEST_KNOWN_HEAD:
        if len(KNOWN_HEADS) >= MOST_KNOWN_HEADS:
            KNOWN_HEADS.clear()
        KNOWN_HEADS[text] = head
