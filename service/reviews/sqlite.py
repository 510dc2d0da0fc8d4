"""The review database in a SQLite file."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from demur.errors import DemurError

# Random keys touch a page each, so the cache and the log between checkpoints hold about 32 MB.
PRAGMAS = (
    *("journal_mode=WAL", "synchronous=FULL", "secure_delete=FAST"),
    *("cache_size=-32000", "wal_autocheckpoint=8000"),
)


class Sqlite:
    has_replicas = False
    insert, elements = staticmethod(sqlite.insert), staticmethod(sa.func.json_each)

    def __init__(self, url: sa.URL, seconds: float, create: bool) -> None:
        self._path = path = Path(str(url.database))
        if not path.is_file():
            if not create or path.exists() or not path.parent.is_dir():
                raise DemurError(f"there is no {'folder for the ' * create}database file {path}")
            # It will hold requests' data.
            path.touch(0o600)
        self._opened = path.stat()
        # The driver then begins no transaction by itself.
        options = {"timeout": seconds, "isolation_level": None}
        self.engine = sa.create_engine(url, hide_parameters=True, connect_args=options)
        # SQLite has one writer, and its own waiting is by ever longer sleeps.
        self._write_lock, self._failed = threading.Lock(), 0.0

        # A new connection would make an empty file in place of a deleted one.
        sa.event.listen(self.engine, "do_connect", lambda *_: self._check_file())

        @sa.event.listens_for(self.engine, "connect")
        def configure(connection: Any, record: object) -> None:
            for pragma in PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")

    def reading(self) -> sa.Connection:
        self._check_file()
        return self.engine.connect()

    @contextlib.contextmanager
    def writing(self, is_one_statement: bool) -> Iterator[sa.Connection]:
        asked = time.monotonic()
        with self._write_lock:
            # Or each writer in the line would wait out the same lock in turn.
            if self._failed > asked:
                raise OSError("it is locked, or cannot be written")
            try:
                with self.engine.begin() as connection:
                    # Each call into SQLite waits for the event loop to hand over the interpreter.
                    if not is_one_statement:
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                    yield connection
                    self._check_file()
            except sa.exc.OperationalError:
                self._failed = time.monotonic()
                raise

    def lock_schema(self, connection: sa.Connection) -> None:
        """Every transaction already holds the file's one lock."""

    def encoding(self, connection: sa.Connection) -> str:
        return str(connection.exec_driver_sql("PRAGMA encoding").scalar())

    def _check_file(self) -> None:
        """Writes to a deleted file succeed, and are lost when it is closed."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), self._opened):
                return
        raise OSError("its file was deleted or replaced; restart the service")
