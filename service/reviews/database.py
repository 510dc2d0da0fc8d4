"""Opens SQLite or PostgreSQL, brings its tables up to date, and runs transactions on it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec
import sqlalchemy as sa
from alembic import command, config, util

from demur.errors import DemurError
from demur.runtime.environment import require_extra
from demur.service.errors import StoreUnavailable
from demur.service.reviews.sqlite import Sqlite

Row = sa.Row[*tuple[Any, ...]]
Query = sa.Select[*tuple[Any, ...]]
# Bulk work takes this many rows at a time, so that no statement nears its time limit.
CHUNK = 1_000
SERVICE_SECONDS, COMMAND_SECONDS, LOCK_SECONDS = 5, 600, 30
_URLS = "give a file's path, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"


class Backend(Protocol):
    """All that differs between the two databases."""

    engine: sa.Engine
    has_replicas: bool

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]: ...

    def writing(
        self, is_one_statement: bool
    ) -> contextlib.AbstractContextManager[sa.Connection]: ...

    def lock_schema(self, connection: sa.Connection) -> None: ...

    def encoding(self, connection: sa.Connection) -> str: ...

    def insert(self, table: sa.Table) -> Any:
        """A statement that has the `on_conflict` methods."""
        ...

    def elements(self, array: Any) -> Any:
        """A JSON array's elements, as a table-valued function."""
        ...


class Database:
    def __init__(self, address: str, create: bool) -> None:
        """Only the service may `create` it. A command may take longer, since no caller waits."""
        url = _url(address)
        self.name, self.backend = str(url.database), _backend(url, COMMAND_SECONDS, create)
        # A migration of a large database needs the longer limits too.
        with contextlib.closing(self):
            self._migrate(create)
        self.backend = _backend(url, SERVICE_SECONDS if create else COMMAND_SECONDS, create)

    def close(self) -> None:
        self.backend.engine.dispose()

    @contextlib.contextmanager
    def writing(self, is_one_statement: bool = False) -> Iterator[sa.Connection]:
        """A transaction. After `StoreUnavailable` it never commits."""
        with self._failures(), self.backend.writing(is_one_statement) as connection:
            yield connection

    def all(self, query: Query) -> Sequence[Row]:
        with self._failures(), self.backend.reading() as connection:
            return connection.execute(query).all()

    def stream(self, query: Query) -> Iterator[Row]:
        with self._failures(), self.backend.reading() as connection:
            yield from connection.execution_options(yield_per=100).execute(query)

    def bulk_insert(
        self,
        table: sa.Table,
        kind: type[msgspec.Struct],
        *shared: str,
        on_conflict: Callable[[Any], Any] = lambda insert: insert,
    ) -> Callable[..., None]:
        """Gives a function of a connection, rows of that `kind`, and the `shared` columns' values.

        The rows go as a JSON array. One by one, each would wait for the event loop to hand over
        the interpreter. A cell that is itself an array is stored as JSON.
        """
        array = self.backend.elements(sa.bindparam("rows", type_=sa.Text))
        row = array.table_valued(sa.column("value", sa.JSON)).c.value
        readers = {bool: "as_boolean", float: "as_float", str: "as_string", int: "as_string"}
        cells: list[Any] = [sa.bindparam(name, type_=table.c[name].type) for name in shared]
        for at, name in enumerate(kind.__struct_fields__):
            form = table.c[name].type
            cell = getattr(row[at], readers[form.python_type])()
            cells.append(sa.cast(cell, form) if form.python_type is int else cell)
        names, select = [*shared, *kind.__struct_fields__], sa.select(*cells).where(sa.true())
        statement = on_conflict(self.backend.insert(table).from_select(names, select))

        def insert(connection: sa.Connection, rows: Sequence[Any], **values: Any) -> None:
            for at in range(0, len(rows), CHUNK):
                text = msgspec.json.encode(rows[at : at + CHUNK]).decode()
                connection.execute(statement, values | {"rows": text})

        return insert

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError) as error:
            # Later lines can quote a row.
            why = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreUnavailable(f"the review database {self.name} failed: {why}") from None

    def _migrate(self, create: bool) -> None:
        with self.writing() as connection:
            self.backend.lock_schema(connection)
            if (encoding := self.backend.encoding(connection)).replace("-", "") != "UTF8":
                raise DemurError(
                    f"the review database {self.name} has the encoding {encoding}, and must be "
                    "UTF-8 to hold any caller's text; create it with the encoding UTF8"
                )
            if not (create or sa.inspect(connection).has_table("demur_schema")):
                raise DemurError(f"{self.name} is not a review database")
            settings = config.Config(attributes={"connection": connection})
            folder = Path(__file__).with_name("migrations")
            settings.set_main_option("script_location", str(folder).replace("%", "%%"))
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise DemurError(f"{self.name} is from a newer demur; upgrade demur") from None


def _backend(url: sa.URL, seconds: float, create: bool) -> Backend:
    if url.get_backend_name() == "sqlite":
        return Sqlite(url, min(seconds, LOCK_SECONDS), create)
    require_extra("postgres")
    from demur.service.reviews.postgres import Postgres

    return Postgres(url, seconds)


def _url(address: str) -> sa.URL:
    """No message quotes the address, which may hold a password."""
    if re.search(r"(^|\s)(host|dbname|user|password)=", address):
        raise DemurError(f"the review database is not given as keywords; {_URLS}")
    if "://" not in address and not address.startswith(("sqlite:", "postgres:", "postgresql:")):
        return _file(address)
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
    return _file(url.database)


def _file(path: str | None) -> sa.URL:
    if path in (None, "", ":memory:"):
        raise DemurError(f"reviews in memory would be lost; {_URLS}")
    return sa.URL.create("sqlite", database=path)
