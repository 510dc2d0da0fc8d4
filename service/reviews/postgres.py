"""The review database in PostgreSQL, where every wait has a limit.

Settings last for one transaction and nothing is prepared, so a transaction pooler may be used.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from demur.service.errors import CommitUnknown

MIGRATION_LOCK = int.from_bytes(b"demur")
CONNECT_SECONDS, CHECKS = 5, 20
LIMITS = "statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"
_STATUS = sa.text("SELECT pg_xact_status(CAST(:id AS xid8))")
_TERMINATE = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE backend_xid = CAST(CAST(:id AS xid8) AS xid)"
)


class Connection(psycopg.Connection[Any]):
    """Gives up on a silent server. TCP does not, while a stuck process or proxy keeps it open."""

    seconds: float = CONNECT_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        deadline = time.monotonic() + self.seconds
        try:
            return super().wait(gen, interval, timeout or self.seconds)
        except Exception:
            if time.monotonic() < deadline:
                raise
        self.pgconn.finish()
        raise psycopg.OperationalError(f"it did not answer within {self.seconds:g} s")


class Postgres:
    has_replicas = True
    insert = staticmethod(postgresql.insert)

    def __init__(self, url: sa.URL, seconds: float) -> None:
        defaults = {"connect_timeout": CONNECT_SECONDS, "client_encoding": "utf8"}
        options = {name: value for name, value in defaults.items() if name not in url.query}
        self.engine = sa.create_engine(
            url,
            hide_parameters=True,
            pool_pre_ping=True,
            use_native_hstore=False,
            connect_args=options | {"prepare_threshold": None},
        )
        limits = ", ".join(f"set_config('{name}', '{seconds}s', true)" for name in LIMITS)
        self._begin_reading = sa.text(f"SELECT {limits}")
        self._begin_writing = sa.text(f"SELECT CAST(pg_current_xact_id() AS text), {limits}")

        @sa.event.listens_for(self.engine, "do_connect")
        def connect(dialect: object, record: object, given: Any, named: Any) -> Connection:
            connection = Connection.connect(*given, **named)
            # The server's own limits come first, since they keep the connection.
            connection.seconds = seconds + 1
            return connection

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self.engine.connect() as connection:
            connection.execute(self._begin_reading)
            yield connection

    @contextlib.contextmanager
    def writing(self, is_one_statement: bool) -> Iterator[sa.Connection]:
        with self.engine.connect() as connection:
            transaction = connection.scalar(self._begin_writing)
            yield connection
            try:
                connection.commit()
            except sa.exc.DBAPIError:
                if not self._has_committed(transaction):
                    raise

    def lock_schema(self, connection: sa.Connection) -> None:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))

    def encoding(self, connection: sa.Connection) -> str:
        return str(connection.exec_driver_sql("SHOW server_encoding").scalar())

    def elements(self, array: Any) -> Any:
        return sa.func.json_array_elements(sa.cast(array, sa.JSON))

    def _has_committed(self, transaction: str) -> bool:
        """A COMMIT that got no answer may have worked, or may yet. This settles it."""
        with contextlib.suppress(sa.exc.DBAPIError), self.reading() as connection:
            for _ in range(CHECKS):
                if (status := connection.scalar(_STATUS, {"id": transaction})) != "in progress":
                    return bool(status == "committed")
                connection.execute(_TERMINATE, {"id": transaction})
                time.sleep(0.05)
        raise CommitUnknown("the review database stopped answering during a commit")
