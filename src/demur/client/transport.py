"""Requests to one service: its key, the timeouts and the retries."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

import msgspec
import urllib3

from demur.errors import DemurError, Unreachable, listed

KEY_VARIABLE = "DEMUR_API_KEY"
RETRY_STATUSES = 408, 429, 502, 503, 504
CONNECT_SECONDS, LONGEST_WAIT, CONNECTIONS = 5, 60, 16
_ROUTE = re.compile(r"(.*?)(?:/v1/models(?:/([^/]+?)(?::predict)?)?|/predict)?/*$", re.DOTALL)


class Refused(DemurError):
    """The service found fault with the request."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


def is_url(target: object) -> bool:
    return isinstance(target, str) and target.lower().startswith(("http://", "https://"))


class Connection:
    """It goes direct, never through a proxy, and follows no redirect, so the key stays put."""

    def __init__(
        self, url: str, api_key: str | None = None, timeout: float = 60, retries: int = 4
    ) -> None:
        if not is_url(url) or "@" in url.split("/")[2]:
            raise DemurError("the URL must be like http://127.0.0.1:8000, with no key in it")
        self.base, name = next(_ROUTE.finditer(url)).groups()
        self.named = unquote(name) if name else None
        key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            raise DemurError("an API key is plain ASCII on one line")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._pool = urllib3.PoolManager(
            maxsize=CONNECTIONS,
            timeout=urllib3.Timeout(connect=min(timeout, CONNECT_SECONDS), read=timeout),
            retries=urllib3.Retry(
                retries,
                allowed_methods=None,
                status_forcelist=RETRY_STATUSES,
                backoff_factor=0.25,
                backoff_jitter=0.25,
                retry_after_max=LONGEST_WAIT,
                raise_on_status=False,
            ),
        )

    def close(self) -> None:
        self._pool.clear()

    def ask(
        self,
        path: str,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
        decode: Callable[[bytes], Any] = msgspec.json.decode,
    ) -> Any:
        """GET, or POST if there is a body."""
        url, method = self.base + path, "GET" if body is None else "POST"
        headers = {"Content-Type": "application/json"} | self.headers | (headers or {})
        try:
            reply = self._pool.request(method, url, body, headers=headers, redirect=False)
        except urllib3.exceptions.LocationValueError as error:
            raise DemurError(f"{self.base} is not a URL") from error
        except urllib3.exceptions.HTTPError as error:
            raise Unreachable(f"no answer from {url}: {getattr(error, 'reason', error)}") from error
        if reply.status != 200:
            message = reply.data[:300].decode(errors="replace")
            with contextlib.suppress(ValueError, KeyError, TypeError):
                message = msgspec.json.decode(reply.data)["error"]
            message += f"; the client takes it from {KEY_VARIABLE}" * (reply.status == 401)
            message = f"{url} answered {reply.status}: {message}"
            transient = reply.status in RETRY_STATUSES or reply.status >= 500
            raise Unreachable(message) if transient else Refused(message, reply.status)
        try:
            return decode(reply.data)
        except ValueError:
            raise Unreachable(f"{url} does not answer as a demur server does") from None

    def model_names(self) -> list[str]:
        """The one that the URL names, or all that are served."""
        if self.named is not None:
            return [self.named]
        listing = self.ask("/v1/models", decode=msgspec.json.Decoder(_Listing).decode)
        return [model.name for model in listing.models]

    def only_model(self) -> str:
        if len(names := self.model_names()) != 1:
            raise DemurError(f"{self.base} serves {listed(names)}; add /v1/models/NAME to the URL")
        return names[0]


def model_path(name: str) -> str:
    return f"/v1/models/{quote(name, safe='')}"


class _Named(msgspec.Struct):
    name: str


class _Listing(msgspec.Struct):
    models: list[_Named]
