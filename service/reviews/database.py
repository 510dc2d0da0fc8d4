"""Opens SQLite or PostgreSQL and brings its tables up to date. All that differs is here."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command, config, util
from sqlalchemy.dialects import postgresql, sqlite

from demur.errors import DemurError
from demur.runtime.environment import require_extra
from demur.service.errors import StoreUnavailable

TIMEOUT_SECONDS = 5
MIGRATION_LOCK = int.from_bytes(b"demur")
_URLS = "give a file's path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"


class Database:
    def __init__(self, address: str, create: bool) -> None:
        url = _url(address)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database)
        opener = functools.partial(_sqlite, create=create) if self.is_sqlite else _postgres
        self._engine = opener(url, pool_pre_ping=not self.is_sqlite)
        # Callers wait for these commits, so they make one round trip and no more.
        self._at_once = opener(url, isolation_level="AUTOCOMMIT", skip_autocommit_rollback=True)
        # SQLite has one writer, and its own waiting is by ever longer sleeps.
        self._write_lock: Any = threading.Lock() if self.is_sqlite else contextlib.nullcontext()
        try:
            self._migrate(create)
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._failures(), self._engine.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction. Start it with a write, which is when SQLite takes its lock."""
        with self._failures(), self._write_lock, self._engine.begin() as connection:
            yield connection

    def commit(self, statement: Any, values: dict[str, Any]) -> None:
        """One statement that is safe to repeat, as it is if the connection has gone stale."""
        with self._failures(), self._write_lock, self._at_once.connect() as connection:
            try:
                connection.execute(statement, values)
            except sa.exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                connection.rollback()
                connection.execute(statement, values)

    def insert_new(self, table: sa.Table) -> Any:
        """Skips a row whose key is there already."""
        return (sqlite if self.is_sqlite else postgresql).insert(table).on_conflict_do_nothing()

    def elements(self, array: Any) -> Any:
        """A JSON array's elements, as a column."""
        if self.is_sqlite:
            return sa.func.json_each(array).table_valued(sa.column("value", sa.JSON)).c.value
        rows = sa.func.json_array_elements(sa.cast(array, sa.JSON))
        return rows.table_valued(sa.column("value", sa.JSON)).c.value

    def close(self) -> None:
        self._engine.dispose()
        self._at_once.dispose()

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            # Later lines can quote a row.
            why = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreUnavailable(f"the review database {self.name} failed: {why}") from None

    def _migrate(self, create: bool) -> None:
        with self.writing() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
            if not (create or sa.inspect(connection).has_table("demur_schema")):
                raise DemurError(f"{self.name} is not a review database")
            settings = config.Config(attributes={"connection": connection})
            folder = Path(__file__).with_name("migrations")
            settings.set_main_option("script_location", str(folder).replace("%", "%%"))
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise DemurError(f"{self.name} is from a newer demur; upgrade demur") from None


def _url(address: str) -> sa.URL:
    """No message quotes the address, which may hold a password."""
    if re.search(r"(^|\s)(host|dbname|user|password)=", address):
        raise DemurError(f"the review database is not given as keywords; {_URLS}")
    if "://" not in address and not address.startswith(("sqlite:", "postgres:", "postgresql:")):
        return sa.URL.create("sqlite", database=address)
    try:
        url = sa.make_url(address)
    except (sa.exc.ArgumentError, ValueError):
        raise DemurError(f"the review database's URL cannot be read; {_URLS}") from None
    if "@" in f"{url.host}{url.database}" and url.get_backend_name() != "sqlite":
        raise DemurError("in the review database's password, write @ as %40 and / as %2F")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        raise DemurError(f"reviews are kept in SQLite or PostgreSQL; {_URLS}")
    return sa.URL.create("sqlite", database=url.database)


def _sqlite(url: sa.URL, create: bool, **options: Any) -> sa.Engine:
    if url.database in (None, "", ":memory:"):
        raise DemurError(f"reviews in memory would be lost; {_URLS}")
    path = Path(str(url.database))
    if not path.is_file():
        if not create or path.exists() or not path.parent.is_dir():
            raise DemurError(f"there is no {'folder for the ' * create}database file {path}")
        # It will hold requests' data.
        path.touch(0o600)
    engine = sa.create_engine(
        url, hide_parameters=True, connect_args={"timeout": TIMEOUT_SECONDS}, **options
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=FAST"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgres(url: sa.URL, **options: Any) -> sa.Engine:
    require_extra("postgres")
    # Without these, a host that vanishes would hold a thread for a quarter of an hour.
    limits = {
        "connect_timeout": TIMEOUT_SECONDS,
        "tcp_user_timeout": 2_000 * TIMEOUT_SECONDS,
        "keepalives_idle": TIMEOUT_SECONDS,
        "keepalives_interval": 1,
    }
    defaults = {name: value for name, value in limits.items() if name not in url.query}
    return sa.create_engine(url, hide_parameters=True, connect_args=defaults, **options)
