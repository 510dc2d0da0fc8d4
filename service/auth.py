"""Who may predict, and who may review."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Callable, Iterable
from typing import Any

from fastapi import Depends, Request

from demur.errors import DemurError
from demur.service.errors import HttpError
from demur.service.jobs import Headers
from demur.service.settings import Settings

SHORTEST_KEY = 16
_LOCAL_NAME = re.compile(rb"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_HOW = "send it as Authorization: Bearer KEY"


class Access:
    def __init__(self, settings: Settings) -> None:
        self.api_keys = _keys(settings.api_keys, "--api-keys")
        self.review_keys = _named_keys(settings.review_keys)
        """Each with its reviewer's name, if it has one."""
        self._no_auth = settings.no_auth
        if set(self.api_keys) & set(self.review_keys):
            raise DemurError("--api-keys and --review-keys must have no key in common")
        if settings.no_auth and (self.api_keys or self.review_keys):
            raise DemurError("give keys or --no-auth, not both")
        if not (self.api_keys or settings.no_auth or _is_loopback(settings.host)):
            raise DemurError(
                f"other machines could reach {settings.host or 'every address'}; "
                "set DEMUR_API_KEYS, or say --no-auth"
            )
        if self.review_keys and not self.api_keys:
            raise DemurError("review keys need DEMUR_API_KEYS too, or anyone could read the cases")
        if settings.reviews and self.api_keys and not self.review_keys:
            raise DemurError("--reviews with API keys needs DEMUR_REVIEW_KEYS too")

    def to_predict(self, headers: Headers) -> HttpError | None:
        if self.api_keys:
            return _check_key(headers, self.api_keys, "an API key")
        return from_another_site(headers) if b"origin" in headers else None

    def to_read(self, headers: Headers) -> HttpError | None:
        """Models and decisions, which both kinds of key may see."""
        if self.api_keys:
            return _check_key(headers, [*self.api_keys, *self.review_keys], "a key")
        return None

    def to_review(self, headers: Headers) -> HttpError | None:
        if self.review_keys:
            return _check_key(headers, self.review_keys, "a review key")
        return None

    def to_see_cases(self, headers: Headers) -> HttpError | None:
        """Without keys, a site could point its own name at loopback and then read the cases."""
        if self.api_keys or self._no_auth or _LOCAL_NAME.fullmatch(headers.get(b"host", b"")):
            return None
        return HttpError(
            403, "without keys, reviews answer only at localhost; set keys or --no-auth"
        )

    def is_review_key(self, key: bytes) -> bool:
        return _is_one_of(key, self.review_keys)

    def named_reviewer(self, headers: Headers) -> str | None:
        """The name that the request's review key carries, if any."""
        return self.review_keys.get(given_key(headers))


def guarded(check: Callable[[Headers], HttpError | None]) -> Any:
    async def guard(request: Request) -> None:
        if (error := check(dict(request.scope["headers"]))) is not None:
            raise error

    return Depends(guard)


def from_another_site(headers: Headers) -> HttpError | None:
    """Browsers say where a request was started, and other clients say nothing."""
    site, origin = headers.get(b"sec-fetch-site"), headers.get(b"origin")
    if site is not None:
        foreign = site not in (b"same-origin", b"none")
    else:
        foreign = origin is not None and origin.partition(b"://")[2] != headers.get(b"host")
    return HttpError(403, "requests from other sites' pages are refused") if foreign else None


def _keys(text: str, option: str) -> list[bytes]:
    keys = text.replace(",", " ").split()
    if not all(len(key) >= SHORTEST_KEY and key.isascii() for key in keys) or (text and not keys):
        raise DemurError(
            f"{option}: a key is at least {SHORTEST_KEY} ASCII characters, and a space or a "
            "comma starts another; make one with: openssl rand -hex 24"
        )
    return [key.encode() for key in keys]


def _named_keys(text: str) -> dict[bytes, str | None]:
    keys = _keys(re.sub(r"[^\s,:]*:", "", text), "--review-keys")
    names = [entry.rpartition(":")[0] or None for entry in text.replace(",", " ").split()]
    if len(keys) != len(names) or len(set(zip(keys, names, strict=True))) > len(set(keys)):
        raise DemurError("--review-keys: write NAME:KEY, and give each reviewer a key of their own")
    return dict(zip(keys, names, strict=True))


def given_key(headers: Headers) -> bytes:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return (headers.get(b"x-api-key") or (key if scheme.lower() == b"bearer" else b"")).strip()


def _check_key(headers: Headers, keys: Iterable[bytes], what: str) -> HttpError | None:
    if _is_one_of(given := given_key(headers), keys):
        return None
    return HttpError(401, f"{'that is not' if given else 'this needs'} {what}; {_HOW}")


def _is_one_of(given: bytes, keys: Iterable[bytes]) -> bool:
    return sum(hmac.compare_digest(given, key) for key in keys) > 0


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, 0) if host else []
    except (OSError, UnicodeError) as error:
        raise DemurError(f"cannot listen on {host}: no such address") from error
    return bool(addresses) and all(ipaddress.ip_address(a[4][0]).is_loopback for a in addresses)
