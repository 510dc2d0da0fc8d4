"""Puts load on a loopback URL with wrk, from a core of its own."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SERVER_CORE, CLIENT_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
SCRIPT = """
local file = io.open("{body}", "rb")
wrk.method = "POST"
{headers}
{sending}
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1000,
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""
ONE_BODY = 'wrk.body = file:read("*a")'
BODIES_IN_TURN = """
local requests, at = {}, 0
function init()
  for line in file:lines() do requests[#requests + 1] = wrk.format(nil, nil, nil, line) end
end
function request() at = at % #requests + 1 return requests[at] end
"""


class Load(NamedTuple):
    per_second: float
    median_ms: float


@contextlib.contextmanager
def on_core(core: int) -> Iterator[None]:
    """This thread, and whatever it starts, has one core."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [core])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def wrk(
    url: str, body: bytes | list[bytes], headers: dict[str, str], connections: int, seconds: int = 1
) -> Load:
    with tempfile.TemporaryDirectory() as folder, on_core(CLIENT_CORE):
        content, script = Path(folder, "body"), Path(folder, "post.lua")
        several = isinstance(body, list)
        content.write_bytes(b"\n".join(body) if several else body)
        lines = "\n".join(f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items())
        script.write_text(
            SCRIPT.format(
                body=content, headers=lines, sending=BODIES_IN_TURN if several else ONE_BODY
            )
        )
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=20s", "-s", script]
        printed = subprocess.check_output([*command, url], text=True)
    per_second, median_ms, errors = map(float, printed.splitlines()[-1].split())
    if errors:
        raise RuntimeError(f"{errors:.0f} requests to {url} failed")
    return Load(per_second, median_ms)
