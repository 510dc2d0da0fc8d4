"""A real `demur serve` on loopback, for as long as a block runs."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from demur.errors import DemurError

LISTENING = "Listening on "


@dataclass
class LocalServer:
    url: str
    process: subprocess.Popen[str]
    log: list[str]


@contextlib.contextmanager
def local_server(
    arguments: Sequence[object], port: int = 0, command: Sequence[str] = ()
) -> Iterator[LocalServer]:
    """`arguments` follow `serve`. `command` starts demur, by default with this Python."""
    start = [*(command or (sys.executable, "-m", "demur")), "serve", *map(str, arguments)]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    # Settings that are meant for a real service, such as its review database, stay out.
    variables = {n: value for n, value in os.environ.items() if not n.startswith("DEMUR_")}
    with subprocess.Popen(
        [*start, *address], stderr=subprocess.PIPE, text=True, env=variables
    ) as process:
        lines = iter(process.stderr or ())
        log: list[str] = []
        reader = threading.Thread(target=log.extend, args=(lines,), daemon=True)
        try:
            for line in lines:
                log.append(line)
                if LISTENING in line:
                    break
            else:
                why = log[-1].strip().removeprefix("demur: ") if log else "the server did not start"
                raise DemurError(why)
            reader.start()
            yield LocalServer(json.loads(line)["message"].removeprefix(LISTENING), process, log)
        finally:
            process.terminate()
            process.wait()
            if reader.is_alive():
                reader.join()
