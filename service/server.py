"""Runs the service in this process, until it is told to stop."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, cast

import uvicorn

from demur.errors import DemurError
from demur.files import PathLike
from demur.service.app import create_app
from demur.service.fast_lane import FastLane
from demur.service.registry import Registry
from demur.service.settings import Settings

SHUTDOWN_SECONDS = 25
BACKLOG = 2_048
log = logging.getLogger("demur")


class PromptServer(uvicorn.Server):
    """Takes in every waiting connection ten times a second.

    uvloop accepts one for each turn of the loop. Under overload turns are long, and a health
    probe would wait for seconds behind a crowd that is still connecting.
    """

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener
        listener.setblocking(False)

    async def on_tick(self, counter: int) -> bool:
        lane = functools.partial(
            cast(Any, self.config.http),
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )
        loop, joining = asyncio.get_running_loop(), []
        with contextlib.suppress(OSError):
            for _ in range(BACKLOG):
                joining.append(loop.connect_accepted_socket(lane, self._listener.accept()[0]))
        await asyncio.gather(*joining, return_exceptions=True)
        return await super().on_tick(counter)


def serve(paths: Sequence[PathLike], settings: Settings) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with contextlib.closing(Registry(paths, settings)) as registry, _listen(settings) as listener:
        config = uvicorn.Config(
            create_app(registry),
            http=cast(Any, functools.partial(FastLane, registry.routes)),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=cast(int, settings.idle_seconds),
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        config.load()
        server = PromptServer(config, listener)
        # uvicorn raises the signal again after it has drained, and that is a clean exit.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        # The collector need not walk what start-up made, and a model's thread must yield soon.
        gc.freeze()
        gc.set_threshold(20_000)
        sys.setswitchinterval(0.001)
        host, port = listener.getsockname()[:2]
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
        raise DemurError(
            f"cannot listen on {settings.host}, port {settings.port}: {why}; "
            "choose another --host or --port"
        ) from error
