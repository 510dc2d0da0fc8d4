"""Tells a client that has only stopped sending from one that has gone."""

import asyncio
import socket
from typing import Any

# Every reply starts so.
START = b"HTTP/1.1 "
FIRST_CHECK_SECONDS, LONGEST_CHECK_SECONDS = 0.005, 1.0


class StartedTransport:
    """Sends the start of the next reply early. A client that has gone resets the connection."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._sent = transport, len(START)
        transport.write(START)
        asyncio.get_running_loop().call_soon(self._check, FIRST_CHECK_SECONDS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._transport.write(data[self._sent :])
        self._sent = 0

    def _check(self, delay: float) -> None:
        """The event loop no longer reads from the socket, so it would not see the reset."""
        if self._transport.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            later = min(2 * delay, LONGEST_CHECK_SECONDS)
            asyncio.get_running_loop().call_later(delay, self._check, later)
