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
        self.engine = sa.create_engine(url, hide_parameters=True, connect_args={"timeout": seconds})
        # SQLite has one writer, and its own waiting is by ever longer sleeps.
        self._write_lock, self._failed = threading.Lock(), 0.0

        @sa.event.listens_for(self.engine, "connect")
        def configure(connection: Any, record: object) -> None:
            for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=FAST"):
                connection.execute(f"PRAGMA {pragma}")

    def reading(self) -> sa.Connection:
        self._check_file()
        return self.engine.connect()

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        asked = time.monotonic()
        with self._write_lock:
            # Or each writer in the line would wait out the same lock in turn.
            if self._failed > asked:
                raise OSError("it is locked, or cannot be written")
            try:
                with self.reading() as connection, connection.begin():
                    yield connection
                    self._check_file()
            except sa.exc.OperationalError:
                self._failed = time.monotonic()
                raise

    def lock_schema(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def encoding(self, connection: sa.Connection) -> str:
        return str(connection.exec_driver_sql("PRAGMA encoding").scalar())

    def _check_file(self) -> None:
        """Writes to a deleted file succeed, and are lost when it is closed."""
        if not (self._path.exists() and os.path.samestat(self._path.stat(), self._opened)):
            raise OSError("its file was deleted or replaced; restart the service")
