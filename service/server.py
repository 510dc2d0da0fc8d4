"""Runs the service in this process, until it is told to stop."""

import asyncio
import contextlib
import functools
import gc
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import uvicorn

from demur.errors import DemurError
from demur.io.files import PathLike
from demur.model import load
from demur.service.app import create_app
from demur.service.auth import Access
from demur.service.batcher import Batcher
from demur.service.http_protocol import HttpProtocol
from demur.service.logs import log, start_logging
from demur.service.memory import Memory, return_freed_memory
from demur.service.registry import Registry
from demur.service.settings import Settings
from demur.service.state import Service

SHUTDOWN_SECONDS = 25
# At shutdown, an open connection has this long to deliver a request that is on its way.
LAST_CALL_SECONDS = 1.0
BACKLOG = 2_048


class Server(uvicorn.Server):
    """Takes in every waiting connection ten times a second, and before it stops listening.

    uvloop accepts one for each turn of the loop. Under overload turns are long, and a health
    probe would wait for seconds behind a crowd that is still connecting.
    """

    def __init__(self, config: uvicorn.Config, listener: socket.socket, service: Service) -> None:
        super().__init__(config)
        self._listener, self._service = listener, service
        listener.setblocking(False)

    async def main_loop(self) -> None:
        service = self._service
        tasks = [asyncio.create_task(service.registry.watch(service.update_routes))]
        if (writer := service.writer) is not None:
            tasks.append(asyncio.create_task(writer.maintain()))
        await super().main_loop()
        for task in tasks:
            task.cancel()

    async def on_tick(self, counter: int) -> bool:
        await self._join(self._waiting())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Draining")
        self._service.draining = self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
        await self._wait(self._service.settings.drain_seconds, lambda: True)
        waiting = self._waiting()
        for server in self.servers:
            server.close()
        self._listener.close()
        await self._join(waiting)
        await self._wait(LAST_CALL_SECONDS, lambda: bool(self.server_state.connections))
        await super().shutdown(sockets)

    async def _wait(self, seconds: float, while_: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and while_() and not self.force_exit:
            await asyncio.sleep(0.02)

    def _waiting(self) -> list[socket.socket]:
        accepted = []
        with contextlib.suppress(OSError):
            for _ in range(BACKLOG):
                accepted.append(self._listener.accept()[0])
        return accepted

    async def _join(self, accepted: list[socket.socket]) -> None:
        shared = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        protocol = functools.partial(cast(Any, self.config.http), **shared)
        loop = asyncio.get_running_loop()
        joining = [loop.connect_accepted_socket(protocol, client) for client in accepted]
        await asyncio.gather(*joining, return_exceptions=True)


def serve(paths: Sequence[PathLike], settings: Settings) -> None:
    start_logging()
    return_freed_memory()
    access, memory = Access(settings), Memory(settings)
    with contextlib.ExitStack() as stack:
        writer = None
        if settings.reviews is not None:
            from demur.service.reviews.writer import ReviewWriter

            writer = stack.enter_context(contextlib.closing(ReviewWriter(settings)))

        def load_batcher(path: Path, replaces: Batcher | None) -> Batcher:
            return Batcher(load(path, settings.device), settings, access, memory, writer, replaces)

        service = Service(settings, access, Registry(paths, load_batcher), writer)
        listener = stack.enter_context(_listen(settings))
        config = uvicorn.Config(
            create_app(service),
            http=cast(Any, functools.partial(HttpProtocol, service, memory)),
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
        server = Server(config, listener, service)
        # uvicorn raises the signal again after it has drained, and that is a clean exit.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        # The collector need not walk what start-up made, and a model's thread must yield soon.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)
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
