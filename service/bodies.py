"""What the routes other than predict share: their guards, and reading a body within the limit."""

from collections.abc import Callable
from typing import Any

from fastapi import Depends, Request

from demur.service.auth import from_another_site
from demur.service.errors import HttpError
from demur.service.jobs import Headers
from demur.service.limits import too_large
from demur.service.settings import Settings


def guarded(check: Callable[[Headers], HttpError | None]) -> Any:
    async def guard(request: Request) -> None:
        if (error := check(dict(request.scope["headers"]))) is not None:
            raise error

    return Depends(guard)


async def read_body(request: Request, settings: Settings) -> bytes:
    if (error := from_another_site(dict(request.scope["headers"]))) is not None:
        raise error
    body, most = bytearray(), settings.max_body_bytes
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large(most)
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large(most)
    return bytes(body)
