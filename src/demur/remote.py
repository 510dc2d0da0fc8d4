"""One JSON request to a running service."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Any

from demur.errors import DemurError

TIMEOUT_SECONDS = 60


def ask(url: str, body: bytes | None = None) -> Any:
    """GET, or POST if there is a body. It goes direct, never through a proxy."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with direct.open(request, timeout=TIMEOUT_SECONDS) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            said = error.read(300).decode(errors="replace")
        raise DemurError(f"{url} answered {error.code}: {said}") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DemurError(f"no JSON answer from {url}: {getattr(error, 'reason', error)}") from error
