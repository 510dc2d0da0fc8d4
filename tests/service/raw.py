"""HTTP by hand, for what client libraries will not send."""

import contextlib
import http.client
import json
import socket
import time
from urllib.parse import urlsplit

from tests.helpers import ORDINARY, Response


class Wire:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.file.close()
        self.socket.close()

    def read(self):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        return Response(status, headers, self.file.read(int(headers.get("content-length", 0))))

    def is_closed(self):
        """Waits for the end of the stream."""
        with contextlib.suppress(ConnectionResetError):
            return self.file.read(1) == b""
        return True


def body(rows=1):
    return json.dumps({"instances": [list(ORDINARY.values())] * rows}).encode()


def head(path, *headers, version="1.1"):
    return "\r\n".join([f"POST {path} HTTP/{version}", "Host: test", *headers, "", ""]).encode()


def request(path, rows=1, *headers, version="1.1"):
    content = body(rows)
    return head(path, f"Content-Length: {len(content)}", *headers, version=version) + content


def rows_in(response):
    assert response.status == 200, response.body
    return len(response.json()["predictions"])


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
