"""The service's log: one JSON object a line. It never holds a key or a request's data."""

import datetime
import itertools
import json
import logging
import re
import secrets
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

REQUEST_ID = b"x-request-id"
FAILURES_PER_SECOND = 20
_GIVEN_ID = re.compile(rb"[\w.:-]{1,64}")

log = logging.getLogger("demur")


class Formatter(logging.Formatter):
    def __init__(self, plain: bool) -> None:
        super().__init__()
        self._plain = plain

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = dict(getattr(record, "fields", {}))
        # An exception's own words may quote the request, so only its kind and place are kept.
        if record.exc_info and record.exc_info[0]:
            frames = traceback.extract_tb(record.exc_info[2])
            fields["exception"] = record.exc_info[0].__name__
            fields["traceback"] = [f"{Path(f.filename).name}:{f.lineno} {f.name}" for f in frames]
        message = record.getMessage().strip()
        if self._plain:
            return " ".join([message, *(f"{name}={value}" for name, value in fields.items())])
        head = {"time": moment(record.created), "level": record.levelname.lower()}
        return json.dumps(head | {"message": message} | fields)


class RequestLog:
    """Names each request, and logs the ones that fail or, if asked, all."""

    def __init__(self, everything: bool) -> None:
        self.everything = everything
        pattern = secrets.token_hex(6).encode() + b"-%x"
        self.new_id: Callable[[], bytes] = map(pattern.__mod__, itertools.count()).__next__
        self._second, self._written = 0, 0

    def identify(self, given: bytes | None) -> bytes:
        if given is not None and _GIVEN_ID.fullmatch(given):
            return given
        return self.new_id()

    def record(self, request_id: bytes, route: str, status: int, started: float) -> None:
        """`route` is one of the service's own, never the path that was asked for."""
        now = time.monotonic()
        if int(now) != self._second:
            self._second, self._written = int(now), 0
        self._written += status >= 400
        if self.everything or (status >= 400 and self._written <= FAILURES_PER_SECOND):
            fields = {"request_id": request_id.decode(), "route": route, "status": status}
            fields["ms"] = round((now - started) * 1e3, 2)
            level = logging.ERROR if status >= 500 else logging.INFO
            log.log(level, "Answered", extra=with_fields(**fields))


def with_fields(**fields: object) -> dict[str, object]:
    return {"fields": fields}


def moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="milliseconds")


def start_logging() -> None:
    """Plain words in a terminal."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(plain=sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
